"""What the scheduler tells the runner of a step: ids, numbers and arrays, and only what changed.

Other ranks get it serialized, so nothing here may refer to the scheduler's own objects.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

LAST_SAMPLED = -1
"""Stands for the token that the row's previous step sampled, which may still be on the device."""

MAX_STEP_DRAFT_TOKENS = 256
"""In one step, since each takes a line of logits."""


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    min_p: float = 0.0


class VirtualTokens(NamedTuple):
    """A chunk's tokens that are given as embeddings. Its `token_ids` have 0 in their place."""

    offsets: list[int]
    rows: NDArray[np.float32]
    grid: list[list[int]] | None = None  # under M-RoPE, each one's time, row and column
    last_keys: list[int] | None = None  # if an image's tokens see each other, each one's last


class Encoded(NamedTuple):
    """The encoder's positions, which start each sequence of an encoder-decoder."""

    length: int
    mask: NDArray[np.bool_] | None  # as `Request.cross_attention_mask`


class ChunkStates(NamedTuple):
    """The blocks of a chunk's recurrent states."""

    source: int  # or `NO_BLOCK`, at a sequence's start
    destinations: dict[int, int]  # by how many of the sequence's tokens each state is to cover
    is_repeatable: bool = False  # whether the source stays intact until the chunk has succeeded


@dataclass(slots=True)  # one is made for each token, and a NamedTuple takes twice as long
class Chunk:
    """A run of one sequence's tokens."""

    row: int
    position: int
    token_ids: list[int]
    samples: bool  # whether it reaches the sequence's end, and so yields a token
    num_drafted: int = 0  # how many of its last tokens are a draft
    lora_slot: int | None = None
    virtual: VirtualTokens | None = None
    encoded: Encoded | None = None
    position_ids: list[int] | None = None  # if they differ from its positions
    prompt_read: tuple[int, int] | None = None  # the start and end of the prompt outputs to return
    states: ChunkStates | None = None


class NewRow(NamedTuple):
    """A sequence that takes a row. With no `request_id`, it is only sampled."""

    row: int
    sampling: SamplingParams
    sequence_index: int
    request_id: int = 0  # see `Runner.add_request`
    sequence_id: int = 0
    parent_id: int = 0  # the sequence whose logits processors it forks
    is_parent: bool = False
    output_token_ids: tuple[int, ...] = ()
    num_draft_computed: int = 0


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


class LoraLoad(NamedTuple):
    slot: int
    data: bytes  # a serialized `AdapterWeights`


@dataclass
class StepStats:
    """For iteration stats and profiles. The runner does not read it."""

    max_num_tokens: int = 0
    num_copied_tokens: int = 0  # see `Sequence.num_copied`
    num_context_chunks: int = 0
    num_decode_chunks: int = 0  # each has one token, and its draft
    num_drafts: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0  # once the step has finished
    num_preemptions: int = 0
    num_empty_slots: int = 0  # of a static batch
    num_new_requests: int = 0
    queue_s: float = 0.0  # of the new requests together

    @property
    def num_decode_tokens(self) -> int:
        return self.num_decode_chunks + self.num_draft_tokens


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
    stats: StepStats = field(default_factory=StepStats)


def rows_of(dp_rank: int, max_batch_size: int) -> range:
    return range(dp_rank * max_batch_size, (dp_rank + 1) * max_batch_size)
