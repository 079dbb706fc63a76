"""The interface of anything that changes logits."""

from dataclasses import dataclass
from typing import Self

from .logits_update import LogitsUpdate


class LogitsProcessor:
    """Its state derives from the tokens alone, so any worker can take a sequence up anywhere."""

    def observe(self, token_ids: list[int], index: int) -> None:
        """Take in the output token at this index. Each comes once, in order."""

    def process(self, token_ids: list[int], update: LogitsUpdate) -> None:
        """Say how the logits after these tokens change. A `RequestError` fails the request."""
        raise NotImplementedError

    def fork(self) -> Self:
        """One that shares no state with this. A processor that observes must override it."""
        return self


@dataclass
class LogitsProcessorList:
    """One sequence's logits processors."""

    processors: list[LogitsProcessor]
    num_seen: int

    def fork(self) -> "LogitsProcessorList":
        return LogitsProcessorList(
            [processor.fork() for processor in self.processors], self.num_seen
        )

    def catch_up(self, token_ids: list[int]) -> None:
        for processor in self.processors:
            for index in range(self.num_seen, len(token_ids)):
                processor.observe(token_ids, index)
        self.num_seen = len(token_ids)

    def process(self, token_ids: list[int], update: LogitsUpdate) -> None:
        self.catch_up(token_ids)
        for processor in self.processors:
            processor.process(token_ids, update)
