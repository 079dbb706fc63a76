"""A request inside the engine."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from splitserve.v1.inference_pb2 import END_ID, LENGTH, NOT_FINISHED, STOP_WORDS, FinishReason

from ...core.adapters.adapter import Adapter
from ...core.adapters.embeddings import Embeddings
from ...core.tenancy.tenants import EVERYONE, Tenant
from ...core.utils.errors import RequestError
from ...core.utils.stop_words import StopWords
from .kv_connector import BlockTables, KvSource
from .logits_processor import LogitsProcessor, LogitsProcessorList
from .prompt_outputs import PromptOutputs
from .retention import NO_RETENTION, Retention
from .sampler_output import OutputOptions, SamplerOutput

if TYPE_CHECKING:
    from ..scheduler.beam_search import BeamSearch
    from .multimodal import MultimodalInput
    from .sequence import Sequence


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    min_p: float = 0.0


@dataclass
class RequestStats:
    arrival_time: float = field(default_factory=time.time)
    first_scheduled_time: float | None = None
    first_iter: int = 0  # the numbers of steps, which count from 1
    last_iter: int = 0  # of those that have come back
    num_context_tokens: int = 0  # that were computed here, for the prompt or after a preemption
    num_cached_tokens: int = 0
    num_blocks_from_host: int = 0
    num_blocks_from_disk: int = 0
    num_recomputed_prompt_tokens: int = 0
    num_preemptions: int = 0
    num_admissions: int = 0
    num_blocks: int = 0
    tokens_per_block: int = 1

    @property
    def num_tokens_in_cached_blocks(self) -> int:
        """All that a client is told. See `Sequence.num_copied`."""
        return self.num_cached_tokens - self.num_cached_tokens % self.tokens_per_block


@dataclass(eq=False)
class Job:
    prompt: list[int]
    max_tokens: int
    sampling: SamplingParams = field(default_factory=SamplingParams)
    end_ids: frozenset[int] = frozenset()
    stop_words: StopWords | None = None
    min_tokens: int = 0
    position_ids: list[int] = field(default_factory=list)
    priority: float = 0.0
    tenant: Tenant = EVERYONE
    cache_salt: str = ""  # with its tenant's name in it
    retention: Retention = NO_RETENTION
    shapers: list[LogitsProcessor] = field(default_factory=list)
    """As they are before the first token. Each sequence has copies of its own."""
    num_sequences: int = 1
    search: "BeamSearch | None" = None
    request_id: int = 0  # as its client knows it
    client_id: int | None = None

    adapter_digest: bytes = b""
    lora: Adapter | None = None
    """Set before it is ready. So is `embeddings`, if the adapter is a tuned prompt."""
    embeddings: Embeddings | None = None
    brings_embeddings: bool = False  # so that no digest names them
    media: "MultimodalInput | None" = None
    expected: list[int] = field(default_factory=list)
    """A guess at how the output starts: its caller's, or for a hand-off, a context server's."""

    wants_log_probs: bool = False
    wanted: OutputOptions | None = None
    prompt_outputs: PromptOutputs | None = None

    hands_off: bool = False
    """Stop after the first tokens and, if there is more to generate, lease the prompt's blocks."""
    on_progress: Callable[[BlockTables, int, int], object] | None = None
    """Told, on the engine's thread, of a hand-off's blocks as they fill: its tables, the tokens in
    them, and its admissions so far, each of which voids what it was told before."""
    awaits_first_tokens: bool = False
    """Its source sets them before it is done. If that fails, they are sampled here."""
    first_tokens: SamplerOutput | None = None
    """One for each sequence or beam. If they were sampled elsewhere, they are still reported."""
    resumed: dict[int, list[int]] = field(default_factory=dict)
    """By index, the output of sequences that began elsewhere. It is not reported again."""
    caught_up: dict[int, LogitsProcessorList] = field(default_factory=dict)
    """For those whose shapers were too slow to take that output in during a step."""
    source: KvSource | None = None
    """Where the prompt's KV can be had without computing it. It is tried once."""
    inherited_blocks: BlockTables | None = None
    """The prompt's KV, on a lease of this engine's own, which the engine ends."""
    is_ready: bool = True
    """Whoever sets this wakes the engine."""
    is_held_back: bool = False
    """Its outputs are not being taken, so it sits out the steps. Likewise."""

    dp_rank: int = 0
    """Whose pool has its blocks, under attention DP. With `inherited_blocks`, the caller says."""
    sequences: list["Sequence"] = field(default_factory=list)
    dropped_indices: set[int] = field(default_factory=set)  # of sequences that nobody wants
    blocks_with_gaps: set[tuple[int, int]] = field(default_factory=set)  # see `KvSource.has_gaps`
    failure: RequestError | None = None
    stats: RequestStats = field(default_factory=RequestStats)

    @property
    def branches(self) -> bool:
        """Whether its prompt is computed by a stem, which then gives way to its sequences."""
        is_many = self.num_sequences > 1 or self.search is not None
        return is_many or self.hands_off or self.awaits_first_tokens

    @property
    def has_plain_tokens(self) -> bool:
        """Whether its tokens alone say which part of a block is like its own."""
        return not self.position_ids and not self.brings_embeddings and not self.media

    def finish_reason(self, token_ids: list[int], num_output_tokens: int) -> FinishReason:
        """What it means for an output that it ends as these tokens do."""
        if token_ids[-1] in self.end_ids:
            return END_ID
        if (
            self.stop_words is not None
            and num_output_tokens > self.min_tokens
            and self.stop_words.match(token_ids, num_output_tokens)
        ):
            return STOP_WORDS
        return LENGTH if num_output_tokens >= self.max_tokens else NOT_FINISHED

    def is_ended_by_first_tokens(self) -> bool:
        return self.first_tokens is not None and all(
            self.finish_reason([token_id], 1) != NOT_FINISHED
            for token_id in self.first_tokens.token_ids
        )

    def position_ids_of(self, start: int, end: int) -> list[int]:
        """Those of the tokens from `start` to `end`. The output goes on from the prompt's last."""
        given = self.position_ids
        shift = given[-1] + 1 - len(given) if given else 0
        return [*given[start:end], *range(max(start, len(given)) + shift, end + shift)]

    def num_spared_tokens(self, num_cached_tokens: int) -> int:
        """How many of the prompt's cached tokens were not recomputed later either."""
        num_kept = len(self.prompt) - self.stats.num_recomputed_prompt_tokens
        return max(0, min(num_cached_tokens, num_kept))
