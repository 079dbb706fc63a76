"""The seam for anything that changes logits."""

from dataclasses import dataclass
from typing import Self

from .logits_update import LogitsUpdate


class LogitsProcessor:
    """Its state derives from the tokens alone, so any worker can take a sequence up anywhere."""

    def observe(self, token_ids: list[int], index: int) -> None:
        """Take in the output token at this index. Each comes once, in order."""

    def edit(self, token_ids: list[int], edits: LogitsUpdate) -> None:
        """Say how the logits after these tokens change. A `RequestError` fails the request."""
        raise NotImplementedError

    def fork(self) -> Self:
        """One that shares no state with this. A shaper that observes must override it."""
        return self


@dataclass
class LogitsProcessorList:
    """One sequence's shapers."""

    shapers: list[LogitsProcessor]
    num_seen: int

    def fork(self) -> "LogitsProcessorList":
        return LogitsProcessorList([shaper.fork() for shaper in self.shapers], self.num_seen)

    def catch_up(self, token_ids: list[int]) -> None:
        for shaper in self.shapers:
            for index in range(self.num_seen, len(token_ids)):
                shaper.observe(token_ids, index)
        self.num_seen = len(token_ids)

    def edit(self, token_ids: list[int], edits: LogitsUpdate) -> None:
        self.catch_up(token_ids)
        for shaper in self.shapers:
            shaper.edit(token_ids, edits)
