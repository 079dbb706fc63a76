"""A request as the engine takes it in. It is frozen: its progress is in `RequestState`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from splitserve.v1.inference_pb2 import (
    END_ID,
    LENGTH,
    NOT_FINISHED,
    POOLING_MEAN,
    STOP_WORDS,
    FinishReason,
    Result,
)

from ...core.adapters.adapter import Adapter
from ...core.adapters.embeddings import Embeddings
from ...core.tenancy.tenants import EVERYONE, Tenant
from ...core.utils.stop_words import StopWords
from .kv_connector import KvConnector
from .logits_processor import LogitsProcessor, LogitsProcessorList
from .multimodal import MultimodalInput
from .retention import NO_RETENTION, Retention
from .sampler_output import OutputOptions, SamplerOutput
from .scheduler_output import Chunk, SamplingParams


class BeamParams(NamedTuple):
    widths: list[int]  # for each output token. The last one holds from there on.
    num_returned: int
    diversity_rate: float = 0.0
    length_penalty: float = 1.0
    early_stopping: int = 0

    def width_at(self, num_output_tokens: int) -> int:
        return self.widths[min(num_output_tokens, len(self.widths) - 1)]


class AdapterInput(NamedTuple):
    """A LoRA, a table of embeddings for virtual tokens, or both."""

    digest: bytes = b""
    lora: Adapter | None = None
    embeddings: Embeddings | None = None
    has_inline_embeddings: bool = False  # the digest then does not cover them


class PromptOutputOptions(NamedTuple):
    """What to return for the prompt's positions."""

    log_probs: OutputOptions | None = None
    first_scored: int = 1  # the index of the first token that gets a log-prob
    logits: bool = False
    hidden_states: bool = False
    pooling: int | None = None
    on_part: Callable[[Result], object] | None = None
    """Takes large outputs in parts as they are computed, on the engine's thread."""

    def first_position(self, prompt_len: int) -> int:
        """Positions from here on must be computed, even if their KV is cached."""
        if self.logits or self.hidden_states or self.pooling == POOLING_MEAN:
            return 0
        return self.first_scored - 1 if self.log_probs else prompt_len - 1


class Resumed(NamedTuple):
    """The output of a sequence that began on another worker. It is not reported again."""

    token_ids: list[int]
    processors: LogitsProcessorList | None = None  # if they have already consumed those tokens


@dataclass(frozen=True, eq=False)
class EngineRequest:
    prompt: list[int]
    max_tokens: int
    sampling: SamplingParams = field(default_factory=SamplingParams)
    num_sequences: int = 1
    beams: BeamParams | None = None
    logits_processors: Sequence[LogitsProcessor] = ()  # each sequence forks its own from these

    end_ids: frozenset[int] = frozenset()
    stop_words: StopWords | None = None
    min_tokens: int = 0

    request_id: int = 0  # as its client knows it
    client_id: int | None = None
    tenant: Tenant = EVERYONE
    priority: float = 0.0
    cache_salt: str = ""  # includes the tenant's name
    retention: Retention = NO_RETENTION

    position_ids: Sequence[int] = ()
    adapter: AdapterInput = field(default_factory=AdapterInput)
    media: MultimodalInput | None = None
    draft_token_ids: Sequence[int] = ()  # the caller's draft of how the output starts
    resumed: Mapping[int, Resumed] = field(default_factory=dict)  # by sequence index
    connector: KvConnector = field(default_factory=KvConnector)

    wants_log_probs: bool = False
    token_outputs: OutputOptions | None = None
    prompt_outputs: PromptOutputOptions | None = None

    @property
    def has_many_sequences(self) -> bool:
        return self.num_sequences > 1 or self.beams is not None

    @property
    def has_plain_tokens(self) -> bool:
        """Whether its token ids alone decide its KV, so that part of a block can be matched."""
        return not (self.position_ids or self.adapter.has_inline_embeddings or self.media)

    def finish_reason(self, token_ids: list[int], num_output_tokens: int) -> FinishReason:
        """Of a sequence that ends with these tokens."""
        if token_ids[-1] in self.end_ids:
            return END_ID
        if (
            self.stop_words is not None
            and num_output_tokens > self.min_tokens
            and self.stop_words.match(token_ids, num_output_tokens)
        ):
            return STOP_WORDS
        return LENGTH if num_output_tokens >= self.max_tokens else NOT_FINISHED

    def is_ended_by(self, first_tokens: SamplerOutput | None) -> bool:
        return first_tokens is not None and all(
            self.finish_reason([token_id], 1) != NOT_FINISHED for token_id in first_tokens.token_ids
        )

    def add_inputs_to(self, chunk: Chunk) -> None:
        """Give one of its chunks the media and the position ids that go with those tokens."""
        if self.media:
            self.media.add_to(chunk)
        if self.position_ids:
            end = chunk.position + len(chunk.token_ids)
            chunk.position_ids = self.position_ids_of(chunk.position, end)

    def position_ids_of(self, start: int, end: int) -> list[int]:
        """Those of the tokens from `start` to `end`. The output goes on from the prompt's last."""
        given = self.position_ids
        shift = given[-1] + 1 - len(given) if given else 0
        return [*given[start:end], *range(max(start, len(given)) + shift, end + shift)]
