"""The sections that configure a worker's engine: scheduler, KV cache, graphs and drafting."""

from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from .fields import Fraction, Section, TierBytes
from .window import Window

MAX_DRAFT_TOKENS = 64

CapacityPolicy = Literal["MAX_UTILIZATION", "GUARANTEED_NO_EVICT", "STATIC_BATCH"]
ChunkingPolicy = Literal["FIRST_COME_FIRST_SERVED", "EQUAL_PROGRESS"]
TransferBackend = Literal["DEFAULT", "UCX", "NIXL", "UCXX", "GRPC"]


MIN_STATES = 3  # a snapshot, the sequence that goes on from it, and a spare


def _check_block_size(size: int) -> int:
    if size < 16 or size > 1024 or size.bit_count() != 1:
        raise ValueError("must be a power of two from 16 to 1024")
    return size


def _as_list(value: object) -> object:
    return [value] if isinstance(value, int) else value


Windows = Annotated[tuple[Annotated[int, Field(ge=1, lt=1 << 31)], ...], BeforeValidator(_as_list)]


class DynamicBatchConfig(Section):
    enable_batch_size_tuning: bool = False
    enable_max_num_tokens_tuning: bool = False
    dynamic_batch_moving_average_window: Annotated[int, Field(ge=1, le=65536)] = 128


class SchedulerConfig(Section):
    capacity_scheduler_policy: CapacityPolicy = "MAX_UTILIZATION"
    context_chunking_policy: ChunkingPolicy = "FIRST_COME_FIRST_SERVED"
    dynamic_batch_config: DynamicBatchConfig = DynamicBatchConfig()


class KvCacheConfig(Section):
    tokens_per_block: Annotated[int, AfterValidator(_check_block_size)] = 32
    dtype: Literal["auto", "int8", "fp8"] = "auto"
    max_tokens: PositiveInt | None = None
    max_states: Annotated[int, Field(ge=MIN_STATES)] | None = None
    cpu_memory_fraction: Fraction = 0.3
    free_gpu_memory_fraction: Fraction = 0.9
    enable_block_reuse: bool = True
    enable_partial_reuse: bool = True
    max_attention_window: Windows = ()
    sink_token_length: NonNegativeInt = 0
    host_cache_size: TierBytes = ByteSize(0)
    disk_cache_dir: Annotated[str, Field(min_length=1)] | None = None
    disk_cache_size: TierBytes | None = None
    secondary_offload_min_priority: Annotated[int, Field(ge=0, le=100)] = 30
    event_buffer_max_size: Annotated[int, Field(ge=0, le=1 << 24)] = 0

    def window_of(self, layer: int) -> Window:
        """The layer's attention window. `max_attention_window` repeats over the layers."""
        sizes = self.max_attention_window
        return Window(sizes[layer % len(sizes)], self.sink_token_length) if sizes else Window()

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        smallest_window = min(self.max_attention_window, default=0)
        if self.sink_token_length and self.sink_token_length >= smallest_window:
            raise ValueError("sink_token_length needs a larger max_attention_window")
        if self.disk_cache_size and self.disk_cache_dir is None:
            raise ValueError("disk_cache_size needs disk_cache_dir")
        return self


class CacheTransceiverConfig(Section):
    backend: TransferBackend = "DEFAULT"
    kv_transfer_timeout_ms: PositiveInt = 60_000
    max_tokens_in_buffer: Annotated[int, Field(ge=1, le=1 << 20)] = 2048
    max_unclaimed_leases: PositiveInt = 1024


class CudaGraphConfig(Section):
    batch_sizes: tuple[PositiveInt, ...] = ()
    max_batch_size: Annotated[int, Field(ge=0)] = 0
    enable_padding: bool = True


class SpeculativeConfig(Section):
    decoding_type: Literal["NGram", "SelfDraft", "DraftTarget"] | None = None
    """If it is unset, the worker chooses whatever pays."""
    max_draft_len: Annotated[int, Field(ge=0, le=MAX_DRAFT_TOKENS)] = 16
    speculative_model: Annotated[str, Field(min_length=1)] | None = None
    revision: Annotated[str, Field(min_length=1)] | None = None  # of that model
    adaptive_draft_len: bool = True

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        if (self.decoding_type == "DraftTarget") != (self.speculative_model is not None):
            raise ValueError("decoding_type: DraftTarget and speculative_model go together")
        if self.revision and not self.speculative_model:
            raise ValueError("revision is that of speculative_model, which is not set")
        if self.speculative_model and not self.max_draft_len:
            raise ValueError("with max_draft_len: 0, speculative_model would be loaded for nothing")
        return self
