"""Every setting that works, with its default. docs/configuration.md explains them.

Three defaults differ on a GPU: see engine/build.py.
"""

import re
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from ..utils.network import collector_url, is_name, split_address
from .parallel import ParallelConfig
from .window import Window

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_GRPC_PORT = 8001
MAX_DRAFT_TOKENS = 64
MAX_MEDIA = 256

Role = Literal["context", "generation", "mixed", "encoder"]
DECODING_ROLES: tuple[Role, ...] = ("context", "generation", "mixed")  # which run the decoder
ROLES: tuple[Role, ...] = (*DECODING_ROLES, "encoder")

CapacityPolicy = Literal["MAX_UTILIZATION", "GUARANTEED_NO_EVICT", "STATIC_BATCH"]
ChunkingPolicy = Literal["FIRST_COME_FIRST_SERVED", "EQUAL_PROGRESS"]
KernelPath = Literal["auto", "reference", "triton", "cpu-avx512bf16", "cpu-avx2", "cpu-portable"]
LogLevel = Literal["debug", "info", "warning", "error", "critical"]
Quantization = Literal["int8"]
ReasoningParser = Literal["deepseek-r1", "qwen3", "mistral", "none"]
RoutingPolicy = Literal["round_robin", "load_balancing", "kv_cache_aware"]
ToolParser = Literal[
    "hermes",
    "qwen3",
    "qwen3_coder",
    "glm45",
    "glm47",
    "llama3_json",
    "mistral",
    "mistral_args",
    "deepseek_v3",
    "deepseek_v31",
]
TransferBackend = Literal["DEFAULT", "UCX", "NIXL", "UCXX", "GRPC"]


def _check_address(address: str) -> str:
    split_address(address)
    return address


def _check_collector(endpoint: str) -> str:
    collector_url(endpoint)
    return endpoint


def _check_origin(origin: str) -> str:
    """A browser sends one in just this form, so any other would never match."""
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
        raise ValueError("must be * or an origin with no path, such as https://app.example.com")
    return origin.lower()


def _check_block_size(size: int) -> int:
    if size < 16 or size > 1024 or size.bit_count() != 1:
        raise ValueError("must be a power of two from 16 to 1024")
    return size


def _as_list(value: object) -> object:
    return [value] if isinstance(value, int) else value


def _as_texts(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _unless_automatic(size: object) -> object:
    return None if size == -1 else size  # as TensorRT-LLM spells it


def _unit_needed(most_bytes: int) -> AfterValidator:
    """No size up to this can hold anything, so it was meant in a larger unit. But 0 means none."""

    def check(size: int) -> int:
        if 0 < size <= most_bytes:
            raise ValueError(
                f"{size} bytes hold nothing. Give a unit, as in {size}MiB or {size}GiB"
            )
        return size

    return AfterValidator(check)


Address = Annotated[str, AfterValidator(_check_address)]
Origin = Annotated[str, AfterValidator(_check_origin)]
Port = Annotated[int, Field(ge=0, le=65535)]
Seconds = Annotated[float, Field(gt=0, le=4_000_000)]  # fits 32 bits as milliseconds
Fraction = Annotated[float, Field(gt=0, le=1)]
Bytes = Annotated[ByteSize, Field(ge=0), _unit_needed(128)]  # less than any file, or line of one
CacheBytes = Annotated[ByteSize, Field(ge=0), _unit_needed(1024)]  # than any adapter or embedding
TierBytes = Annotated[ByteSize, Field(ge=0)]  # a worker checks that it holds a block
Ranks = Annotated[int, Field(ge=1, le=1024)]
MoeRanks = Annotated[Ranks | None, BeforeValidator(_unless_automatic)]
Windows = Annotated[tuple[Annotated[int, Field(ge=1, lt=1 << 31)], ...], BeforeValidator(_as_list)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    def with_defaults(self, **values: object) -> Self:
        """A copy that has these values wherever the user has set none."""
        unset = {key: value for key, value in values.items() if key not in self.model_fields_set}
        return self.model_copy(update=unset)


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
        """A list of windows repeats over the layers."""
        sizes = self.max_attention_window
        return Window(sizes[layer % len(sizes)], self.sink_token_length) if sizes else Window()

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        if self.sink_token_length and self.sink_token_length >= min(
            self.max_attention_window, default=0
        ):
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
    decoding_type: Literal["NGram", "DraftTarget"] | None = None
    max_draft_len: Annotated[int, Field(ge=1, le=MAX_DRAFT_TOKENS)] = 16
    speculative_model: Annotated[str, Field(min_length=1)] | None = None
    adaptive_draft_len: bool = True

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        if self.decoding_type is None and self.model_fields_set:
            raise ValueError("it needs a decoding_type: NGram or DraftTarget")
        if (self.decoding_type == "DraftTarget") != (self.speculative_model is not None):
            raise ValueError("decoding_type: DraftTarget and speculative_model go together")
        return self


class LoraConfig(Section):
    lora_dir: Annotated[tuple[str, ...], BeforeValidator(_as_texts)] = ()
    max_lora_rank: Annotated[int, Field(ge=1, le=512)] = 64
    max_loras: Annotated[int, Field(ge=1, le=256)] = 8
    max_cpu_loras: Annotated[int, Field(ge=1, le=1024)] = 64
    host_cache_size: Annotated[CacheBytes, Field(ge=1)] = ByteSize(2 << 30)
    allow_other_base: bool = False


class MediaConfig(Section):
    allowed_hosts: Annotated[tuple[str, ...], BeforeValidator(_as_texts)] = ()
    fetch_timeout_s: Seconds = 10
    max_images: Annotated[int, Field(ge=1, le=MAX_MEDIA)] = 16
    max_image_pixels: Annotated[int, Field(ge=1, le=89_000_000)] = 64_000_000  # as Pillow allows
    longest_edge: Annotated[int, Field(ge=1, lt=1 << 31)] | None = None
    max_audio_s: Annotated[Seconds, Field(le=36_000)] = 1800
    cache_size: CacheBytes = ByteSize(256 << 20)


class _Certificate(Section):
    cert_file: str | None = None
    key_file: str | None = None

    @model_validator(mode="after")
    def _check_pair(self) -> Self:
        if (self.cert_file is None) != (self.key_file is None):
            raise ValueError("cert_file and key_file go together")
        return self


class RouterTls(_Certificate):
    """Between clients and the router."""

    client_ca_file: str | None = None

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        if self.client_ca_file is not None and self.cert_file is None:
            raise ValueError("client_ca_file needs cert_file and key_file")
        return self


class ClusterTls(_Certificate):
    """Between the router and the workers, and among the workers."""

    ca_file: str | None = None
    mutual: bool = True
    server_name: str | None = None
    trusted_fabric: bool = False

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        if self.ca_file is None and self.model_fields_set:
            raise ValueError("it needs ca_file, to check workers' certificates against")
        if self.ca_file is not None and self.mutual and self.cert_file is None:
            raise ValueError("it needs cert_file and key_file, unless mutual is false")
        return self


class OtlpConfig(Section):
    otlp_traces_endpoint: Annotated[str, AfterValidator(_check_collector)] | None = None


class ServerSettings(Section):
    """What routers and workers both have."""

    freeze_timeout_s: Annotated[Seconds, Field(ge=1)] = 5
    drain_timeout_s: Seconds = 120
    max_open_request_bytes: Annotated[Bytes, Field(ge=1)] = ByteSize(384 << 20)
    max_open_reply_bytes: Annotated[Bytes, Field(ge=1)] = ByteSize(256 << 20)
    cluster_tls: ClusterTls = ClusterTls()
    allowed_hosts: Annotated[tuple[str, ...], BeforeValidator(_as_texts)] = ()
    output_dir: Annotated[str, Field(min_length=1)] = "splitserve-output"
    max_weights_upload_bytes: Bytes = ByteSize(4 << 30)
    log_format: Literal["plain", "json"] = "plain"
    log_level: Annotated[LogLevel, BeforeValidator(lambda name: str(name).lower())] = "info"
    log_requests: bool = False
    log_requests_level: Annotated[int, Field(ge=0, le=3)] = 0
    dump_requests_folder: str | None = None
    dump_requests_threshold: Annotated[int, Field(ge=1, lt=1 << 31)] = 1000
    dump_requests_max_bytes: Bytes = ByteSize(1 << 30)
    perf_metrics_max_requests: Annotated[int, Field(ge=0, le=1_000_000)] = 1000
    enable_metrics: bool = True
    otlp_config: OtlpConfig = OtlpConfig()
    lora_config: LoraConfig = LoraConfig()
    media_config: MediaConfig = MediaConfig()


class WorkerSettings(ServerSettings):
    model: str = DEFAULT_MODEL
    device: Literal["auto", "cpu", "cuda"] = "auto"
    kernels: KernelPath = "auto"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    quantization: Quantization | None = None
    num_threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    pinned_cores: tuple[Annotated[int, Field(ge=0, lt=1024)], ...] = ()
    max_batch_size: Annotated[int, Field(ge=1, le=65536)] = 256
    metrics_port: Port = 0
    max_open_requests: PositiveInt = 8192
    max_num_tokens: Annotated[int, Field(ge=1, le=1 << 20)] = 512
    max_seq_len: Annotated[int, Field(ge=2)] | None = None
    max_beam_width: Annotated[int, Field(ge=1, le=128)] = 16
    enable_chunked_prefill: bool = True
    disable_overlap_scheduler: bool = True
    deterministic: bool = False
    enable_iter_req_stats: bool = False
    print_iter_log: bool = False
    gpu_memory_share: Fraction = 1.0
    cuda_graph_config: CudaGraphConfig | None = CudaGraphConfig()
    scheduler_config: SchedulerConfig = SchedulerConfig()
    kv_cache_config: KvCacheConfig = KvCacheConfig()
    cache_transceiver_config: CacheTransceiverConfig = CacheTransceiverConfig()
    speculative_config: SpeculativeConfig = SpeculativeConfig()
    enable_lora: bool = True
    tensor_parallel_size: Ranks = 1
    pipeline_parallel_size: Ranks = 1
    pp_partition: tuple[PositiveInt, ...] = ()
    moe_expert_parallel_size: MoeRanks = None
    moe_tensor_parallel_size: MoeRanks = None
    enable_attention_dp: bool = False
    ranks_per_host: Ranks | None = None

    @property
    def may_use_gpu(self) -> bool:
        return self.device != "cpu" and not self.kernels.startswith("cpu-")

    @property
    def num_local_ranks(self) -> int:
        """On each of its hosts but the last, which may have fewer."""
        return min(self.ranks_per_host or self.layout.num_ranks, self.layout.num_ranks)

    @property
    def layout(self) -> ParallelConfig:
        size = self.tensor_parallel_size
        return ParallelConfig(
            tensor_size=size,
            pipeline_size=self.pipeline_parallel_size,
            expert_size=self.moe_expert_parallel_size
            or size // (self.moe_tensor_parallel_size or size),
            has_attention_dp=self.enable_attention_dp and size > 1,
            layers_per_stage=self.pp_partition,
        )

    @model_validator(mode="after")
    def _check_layout(self) -> Self:
        size, num_stages = self.tensor_parallel_size, self.pipeline_parallel_size
        by_expert, within = self.moe_expert_parallel_size, self.moe_tensor_parallel_size
        for name, part in (("expert", by_expert), ("tensor", within)):
            if part and size % part:
                divisors = ", ".join(str(n) for n in range(1, size + 1) if size % n == 0)
                raise ValueError(
                    f"moe_{name}_parallel_size is {part}, but must divide tensor_parallel_size "
                    f"({size}). These do: {divisors}"
                )
        if by_expert and within and by_expert * within != size:
            raise ValueError(
                f"moe_expert_parallel_size ({by_expert}) times moe_tensor_parallel_size ({within}) "
                f"must be tensor_parallel_size ({size})"
            )
        if self.pp_partition and len(self.pp_partition) != num_stages:
            raise ValueError(
                f"pp_partition has {len(self.pp_partition)} stages, but pipeline_parallel_size is "
                f"{num_stages}"
            )
        return self

    @model_validator(mode="after")
    def _check_draft_model(self) -> Self:
        layout = self.layout
        for name, is_set in (
            ("pipeline_parallel_size", layout.pipeline_size > 1),
            ("enable_attention_dp", layout.has_attention_dp),
            ("moe_expert_parallel_size", layout.expert_size > 1),
        ):
            if is_set and self.speculative_config.speculative_model:
                raise ValueError(f"DraftTarget cannot be used with {name}. NGram can")
        return self


class FleetRouting(Section):
    type: RoutingPolicy = "kv_cache_aware"


class FleetSettings(Section):
    num_instances: Annotated[int, Field(ge=0)] | None = None
    urls: tuple[Address, ...] = ()
    urls_file: Annotated[str, Field(min_length=1)] | None = None
    router: FleetRouting = FleetRouting()

    @property
    def lists_workers(self) -> bool:
        return bool(self.urls or self.urls_file)

    @property
    def is_fixed(self) -> bool:
        """Whether `urls` has all of its workers, one by one."""
        return not self.urls_file and not any(is_name(split_address(u)[0]) for u in self.urls)


class AutoBalanceConfig(Section):
    enable: bool = False
    ttft_ms: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 2000
    itl_ms: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 100
    min_context_servers: PositiveInt = 1
    min_generation_servers: PositiveInt = 1
    interval_s: Annotated[Seconds, Field(ge=0.25)] = 1
    hold_s: Seconds = 10


class ConditionalDisaggConfig(Section):
    max_local_prefill_length: NonNegativeInt = 0


class RouterSettings(ServerSettings):
    hostname: str = "127.0.0.1"
    port: Port = 8000
    grpc_port: Port | None = None
    served_model_name: str | None = None
    chat_template: str | None = None
    tool_parser: ToolParser | None = None
    reasoning_parser: ReasoningParser | None = None
    cors_origins: Annotated[tuple[Origin, ...], BeforeValidator(_as_texts)] = ()
    fleet_name: Annotated[str, Field(min_length=1)] | None = None
    store_fleet_state: bool = True
    max_retries: NonNegativeInt = 3
    max_queued_requests: NonNegativeInt = 1024
    request_timeout_s: Seconds | None = None
    health_generate_timeout_s: Seconds = 10
    schedule_style: Literal["context_first", "generation_first"] = "context_first"
    conditional_disagg_config: ConditionalDisaggConfig = ConditionalDisaggConfig()
    auto_balance_config: AutoBalanceConfig = AutoBalanceConfig()
    max_sessions: NonNegativeInt = 1024
    session_timeout_s: Seconds = 1800
    tls: RouterTls = RouterTls()


class Settings(Section):
    """One file describes a whole deployment. Each command takes its own part."""

    router: RouterSettings
    fleets: dict[Role, FleetSettings]
    workers: dict[Role, WorkerSettings]
