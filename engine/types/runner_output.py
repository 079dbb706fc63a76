"""What the runner returns for a step. Like `SchedulerOutput`, it is plain data."""

from dataclasses import dataclass, field
from typing import NamedTuple

from splitserve.v1.inference_pb2 import Result

from ...core.utils.errors import RequestError
from .sampler_output import SamplerOutput


class Draft(NamedTuple):
    """A chain of tokens that may follow a sequence."""

    token_ids: list[int]
    chances: list[float]  # that each is accepted, if those before it are


@dataclass(slots=True)
class RowOutput:
    """What a step gave a row besides tokens."""

    failure: RequestError | None = None
    prompt_result: Result | None = None  # once the prompt's last position has been read
    draft: Draft | None = None
    num_draft_computed: int = 0


@dataclass
class RunnerOutput:
    samples: list[SamplerOutput]  # one for each chunk that samples
    rows: dict[int, RowOutput] = field(default_factory=dict)  # plain requests have no entry
    drafting_s: float = 0.0  # an estimate of what the next step takes even if it verifies nothing
