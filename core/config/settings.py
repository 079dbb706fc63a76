"""The settings of routers, workers and fleets, with defaults. docs/configuration.md explains them.

Their nested sections are in engine.py and server.py. Three defaults differ on a GPU: see
engine/build.py.
"""

import re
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

from ..utils.network import is_name, split_address
from .engine import (
    CacheTransceiverConfig,
    CudaGraphConfig,
    KvCacheConfig,
    SchedulerConfig,
    SpeculativeConfig,
)
from .fields import Bytes, CacheBytes, Fraction, Port, Seconds, Section, Strings, as_strings
from .parallel import ParallelConfig
from .server import ClusterTls, LoraConfig, MediaConfig, OtlpConfig, RouterTls

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_GRPC_PORT = 8001

Role = Literal["context", "generation", "mixed", "encoder"]
DECODING_ROLES: tuple[Role, ...] = ("context", "generation", "mixed")  # which run the decoder
ROLES: tuple[Role, ...] = (*DECODING_ROLES, "encoder")

KernelPath = Literal["auto", "reference", "triton", "cpu-avx512bf16", "cpu-avx2", "cpu-portable"]
LogLevel = Literal["debug", "info", "warning", "error", "critical"]
Quantization = Literal["int8", "int4"]
ReasoningParser = Literal[
    "deepseek-r1",
    "deepseek_r1",
    "deepseek_v3",
    "qwen3",
    "glm45",
    "glm47",
    "kimi_k2",
    "minimax_m2",
    "nemotron_v3",
    "olmo3",
    "mistral",
    "gemma4",
    "openai_gptoss",
    "hf",
    "none",
]
RoutingPolicy = Literal["round_robin", "load_balancing", "kv_cache_aware"]
ToolParser = Literal[
    "hermes",
    "qwen3",
    "granite4",
    "qwen3_coder",
    "qwen3_xml",
    "glm45",
    "glm47",
    "minimax_m2",
    "llama3_json",
    "llama4_json",
    "llama4_pythonic",
    "pythonic",
    "lfm2",
    "olmo3",
    "gemma4",
    "mistral",
    "mistral_args",
    "granite",
    "nemotron_json",
    "deepseek_v3",
    "deepseek_v31",
    "kimi_k2",
    "openai",
    "hf",
]


def _check_address(address: str) -> str:
    split_address(address)
    return address


def _check_origin(origin: str) -> str:
    """Browsers send an origin in exactly this form, so any other would never match."""
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
        raise ValueError("must be * or an origin with no path, such as https://app.example.com")
    return origin.lower()


def _unless_automatic(size: object) -> object:
    return None if size == -1 else size  # as TensorRT-LLM spells it


def _off_if_null(config: object) -> object:
    return {"max_draft_len": 0} if config is None else config


Address = Annotated[str, AfterValidator(_check_address)]
Origin = Annotated[str, AfterValidator(_check_origin)]
Text = Annotated[str, Field(min_length=1)]
Ranks = Annotated[int, Field(ge=1, le=1024)]
Speculation = Annotated[SpeculativeConfig, BeforeValidator(_off_if_null)]
MoeRanks = Annotated[Ranks | None, BeforeValidator(_unless_automatic)]


class ServerSettings(Section):
    """The settings that routers and workers both have."""

    freeze_timeout_s: Annotated[Seconds, Field(ge=1)] = 5
    drain_timeout_s: Seconds = 120
    max_open_request_bytes: Annotated[Bytes, Field(ge=1)] = ByteSize(384 << 20)
    max_open_reply_bytes: Annotated[Bytes, Field(ge=1)] = ByteSize(256 << 20)
    cluster_tls: ClusterTls = ClusterTls()
    allowed_hosts: Strings = ()
    output_dir: Text = "splitserve-output"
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
    revision: Text | None = None
    tokenizer: Text | None = None
    tokenizer_revision: Text | None = None
    download_dir: Text | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    kernels: KernelPath = "auto"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    quantization: Quantization | None = None
    num_threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    pinned_cores: tuple[Annotated[int, Field(ge=0, lt=1024)], ...] = ()
    lend_cores: bool = True
    weight_cache_size: CacheBytes = ByteSize(128 << 30)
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
    speculative_config: Speculation = SpeculativeConfig()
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
        """The ranks on each of the worker's hosts. The last host may have fewer."""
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
    urls_file: Text | None = None
    router: FleetRouting = FleetRouting()

    @property
    def lists_workers(self) -> bool:
        return bool(self.urls or self.urls_file)

    @property
    def is_fixed(self) -> bool:
        """Whether `urls` lists every worker by IP address, so that the set cannot change."""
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
    cors_origins: Annotated[tuple[Origin, ...], BeforeValidator(as_strings)] = ()
    fleet_name: Text | None = None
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
