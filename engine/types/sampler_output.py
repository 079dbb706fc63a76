"""Tokens as a step returns them, and all that a request may want to know about them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from splitserve.v1.inference_pb2 import LogProbDetails
from splitserve.v1.tensor_pb2 import Tensor


class OutputOptions(NamedTuple):
    """What to return for each token, beyond its log-prob."""

    num_top: int | None = None  # None for no `LogProbDetails`
    named_ids: tuple[int, ...] = ()
    logits: bool = False
    hidden_state: bool = False


class TokenLogprobs(NamedTuple):
    log_probs: LogProbDetails | None
    logits: Tensor | None
    hidden_state: Tensor | None


@dataclass(slots=True)
class SamplerOutput:
    """What a step gave one chunk: its next tokens, or a parent's candidates for the next one."""

    token_ids: list[int]
    log_probs: Sequence[float] = ()  # this and the rest are empty unless they are wanted
    details: Sequence[TokenLogprobs] = ()
    scores: Sequence[float] = ()  # for a beam: log-probs after the logits processors

    @classmethod
    def join(cls, parts: Sequence["SamplerOutput"]) -> "SamplerOutput":
        """One sequence's tokens, in order."""
        if len(parts) == 1:
            return parts[0]
        return cls(
            [token_id for part in parts for token_id in part.token_ids],
            [log_prob for part in parts for log_prob in part.log_probs],
            [details for part in parts for details in part.details],
        )

    def pick(self, *indices: int) -> "SamplerOutput":
        fields = (self.token_ids, self.log_probs, self.details, self.scores)
        token_ids, log_probs, details, scores = (
            [f[i] for i in indices if i < len(f)] for f in fields
        )
        return SamplerOutput(token_ids, log_probs, details, scores)  # pyright: ignore[reportArgumentType]
