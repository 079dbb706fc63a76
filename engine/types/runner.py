"""The runner's interface, and what it keeps of requests that need more than plain sampling."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ...core.utils.errors import RequestError
from .heartbeat import Heartbeat
from .logits_processor import LogitsProcessorList
from .request import EngineRequest
from .runner_output import RunnerOutput
from .scheduler_output import SchedulerOutput

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(eq=False)
class RunnerRequest:
    request: EngineRequest
    failure: RequestError | None = None
    sequences: dict[int, "RunnerSequence"] = field(default_factory=dict)  # by id, the oldest first


@dataclass(eq=False, slots=True)
class RunnerSequence:
    """The runner's own copy of a sequence, which it extends with the tokens that it samples."""

    owner: RunnerRequest
    request: EngineRequest
    row: int
    index: int
    token_ids: list[int]
    is_parent: bool = False
    num_draft_computed: int = 0
    has_ended: bool = False
    processors: LogitsProcessorList | None = None  # made when it first samples
    drafter_state: Any = None

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - len(self.request.prompt)

    def append(self, token_ids: list[int]) -> None:
        """Up to the token that ends it, as the scheduler does."""
        for token_id in token_ids:
            if not self.has_ended:
                self.token_ids.append(token_id)
                reason = self.request.finish_reason(self.token_ids, self.num_output_tokens)
                self.has_ended = bool(reason)


class Forward(NamedTuple):
    """The model's outputs, with a line for each chunk that samples and each draft token."""

    logits: "Tensor"
    hidden_states: "Tensor"


class Runner(Protocol):
    heartbeat: Heartbeat

    def add_request(self, request_id: int, request: EngineRequest) -> None:
        """A request is given in full once. Steps then name it by this id."""
        ...

    def remove_request(self, request_id: int) -> None: ...

    def announce(self, step: SchedulerOutput) -> None:
        """Let earlier pipeline stages start on it. Steps are then run in that order."""
        ...

    def prepare(self, step: SchedulerOutput) -> None:
        """Start its rows, update their tables, copy its blocks and load its LoRAs.

        `forward` does this too.
        """
        ...

    def forward(self, step: SchedulerOutput) -> Any: ...

    def sample(self, step: SchedulerOutput, forward: Any) -> Callable[[], RunnerOutput]:
        """Start sampling. The result waits for the device."""
        ...

    @property
    def has_drafter(self) -> bool:
        return False

    def draft(self, step: SchedulerOutput, is_running: Callable[[int], bool]) -> RunnerOutput:
        """Drafts for those rows of the last step that still run."""
        return RunnerOutput([])

    def capture_graphs(self) -> list[tuple[int, int | None]]:
        """Capture each of a GPU's graphs that it lacks. Returns their sizes and LoRA slots.

        It changes no KV. CPU graphs are cheap, so there a step captures the one that it needs.
        """
        ...

    def forget_graphs(self) -> None: ...

    def check_device(self) -> None:
        """Raise if it can compute nothing more."""
        ...
