"""The plain data that passes between scheduler and runner. A step sends only what changed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from .heartbeat import Heartbeat
from .request import Job, SamplingParams
from .sampler_output import SamplerOutput
from .sequence import Sequence

if TYPE_CHECKING:
    from torch import Tensor

LAST_SAMPLED = -1
"""Stands for the token that the row's previous step sampled, which may still be on the device."""

MOST_DRAFT_TOKENS = 256
"""In one step, since each takes a line of logits."""


class VirtualTokens(NamedTuple):
    """Those of a chunk, whose `token_ids` have 0 in their place."""

    offsets: list[int]
    rows: NDArray[np.float32]
    grid: list[list[int]] | None = None  # under M-RoPE, each one's time, row and column


class Encoded(NamedTuple):
    """The encoder's positions, which start each sequence of an encoder-decoder."""

    length: int
    mask: NDArray[np.bool_] | None  # as `Request.cross_attention_mask`


@dataclass(slots=True)  # one is made for each token, and a NamedTuple takes twice as long
class Chunk:
    """A run of one sequence's tokens."""

    row: int
    position: int
    token_ids: list[int]
    samples: bool  # whether it reaches the sequence's end, and so yields a token
    num_drafted: int = 0  # of its tokens, the last are guesses. Each that is right yields another.
    lora_slot: int | None = None
    virtual: VirtualTokens | None = None
    encoded: Encoded | None = None


class NewRow(NamedTuple):
    row: int
    sampling: SamplingParams
    sequence_index: int


class TableUpdate(NamedTuple):
    group: int
    row: int
    first_index: int
    block_ids: list[int]


class BlockCopy(NamedTuple):
    group: int
    source: int
    destination: int
    dp_rank: int = 0


class PromptRead(NamedTuple):
    """Positions in one chunk whose hidden states a job wants, or else whoever has `take`."""

    chunk_index: int
    job: Job
    positions: range
    take: "Callable[[Tensor], None] | None" = None


class LoraLoad(NamedTuple):
    slot: int
    data: bytes  # a serialized `AdapterWeights`


def rows_of(dp_rank: int, max_batch_size: int) -> range:
    return range(dp_rank * max_batch_size, (dp_rank + 1) * max_batch_size)


@dataclass
class SchedulerOutput:
    chunks: list[Chunk] = field(default_factory=list)
    new_rows: list[NewRow] = field(default_factory=list)
    table_updates: list[TableUpdate] = field(default_factory=list)
    block_copies: list[BlockCopy] = field(default_factory=list)
    lora_loads: list[LoraLoad] = field(default_factory=list)
    wants_log_probs: bool = False
    num_tokens: int = 0
    is_eager: bool = False  # even if it has a graph

    # For stats and profiles.
    max_num_tokens: int = 0
    num_copied_tokens: int = 0  # see `Sequence.num_copied`
    num_context_chunks: int = 0  # any other is a sequence that decodes: one token, and its draft
    num_drafts: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0  # once it has come back
    num_preemptions: int = 0
    num_empty_slots: int = 0  # of a static batch
    num_new_jobs: int = 0
    queue_s: float = 0.0  # of the new jobs together

    # What few steps have. The keys are indices of chunks.
    special: dict[int, Sequence] = field(default_factory=dict)  # those that sample
    position_ids: dict[int, list[int]] = field(default_factory=dict)
    prompt_reads: list[PromptRead] = field(default_factory=list)

    @property
    def num_decode_tokens(self) -> int:
        return len(self.chunks) - self.num_context_chunks + self.num_draft_tokens


class Forward(NamedTuple):
    """The model's outputs, with a line for each chunk that samples and each draft token."""

    logits: "Tensor"
    hidden_states: "Tensor"


class Pending(Protocol):
    def wait(self) -> list[SamplerOutput]: ...


class StepRunner(Protocol):
    pulse: Heartbeat

    def announce(self, plan: SchedulerOutput) -> None:
        """Let earlier pipeline stages start on it. Plans are then run in that order."""
        ...

    def prepare(self, plan: SchedulerOutput) -> None:
        """Start its rows, update their tables, copy its blocks and load its LoRAs.

        `forward` does this too.
        """
        ...

    def forward(self, plan: SchedulerOutput) -> Any: ...

    def sample(self, plan: SchedulerOutput, forward: Any) -> Pending: ...

    def capture_graphs(self) -> list[tuple[int, int | None]]:
        """Record each of a GPU's graphs that it lacks. Returns their sizes and LoRA slots.

        It changes no KV. A CPU's tapes are cheap, so there a step records the one that it needs.
        """
        ...

    def forget_graphs(self) -> None: ...

    def check_device(self) -> None:
        """Raise if it can compute nothing more."""
        ...
