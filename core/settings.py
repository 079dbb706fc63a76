"""Every setting that works, with its default. docs/configuration.md explains them.

Two defaults differ on a GPU: see engine/assembly.py.
"""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PositiveInt

from .network import split_address

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Role = Literal["context", "generation", "mixed"]
ROLES: tuple[Role, ...] = ("context", "generation", "mixed")

CapacityPolicy = Literal["MAX_UTILIZATION", "GUARANTEED_NO_EVICT", "STATIC_BATCH"]
ChunkingPolicy = Literal["FIRST_COME_FIRST_SERVED", "EQUAL_PROGRESS"]
KernelPath = Literal["auto", "reference", "triton", "cpu-avx512bf16", "cpu-avx2", "cpu-portable"]
Quantization = Literal["int8"]
RoutingPolicy = Literal["round_robin", "load_balancing"]
TransferBackend = Literal["DEFAULT", "UCX", "NIXL", "GRPC"]


def _check_address(address: str) -> str:
    split_address(address)
    return address


def _check_block_size(size: int) -> int:
    if size < 16 or size > 1024 or size.bit_count() != 1:
        raise ValueError("must be a power of two from 16 to 1024")
    return size


Address = Annotated[str, AfterValidator(_check_address)]
Port = Annotated[int, Field(ge=0, le=65535)]
Fraction = Annotated[float, Field(gt=0, le=1)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    def with_defaults(self, **values: object) -> Self:
        """A copy that has these values wherever the user has set none."""
        unset = {key: value for key, value in values.items() if key not in self.model_fields_set}
        return self.model_copy(update=unset)


class SchedulerConfig(Section):
    capacity_scheduler_policy: CapacityPolicy = "MAX_UTILIZATION"
    context_chunking_policy: ChunkingPolicy = "FIRST_COME_FIRST_SERVED"


class KvCacheConfig(Section):
    tokens_per_block: Annotated[int, AfterValidator(_check_block_size)] = 32
    dtype: Literal["auto", "int8", "fp8"] = "auto"
    max_tokens: PositiveInt | None = None
    cpu_memory_fraction: Fraction = 0.3
    free_gpu_memory_fraction: Fraction = 0.9
    enable_block_reuse: bool = True


class CacheTransceiverConfig(Section):
    backend: TransferBackend = "DEFAULT"
    kv_transfer_timeout_ms: PositiveInt = 60_000
    max_tokens_in_buffer: Annotated[int, Field(ge=1, le=1 << 20)] = 2048


class CudaGraphConfig(Section):
    batch_sizes: tuple[PositiveInt, ...] = ()
    max_batch_size: Annotated[int, Field(ge=0)] = 0
    enable_padding: bool = True


class WorkerSettings(Section):
    model: str = DEFAULT_MODEL
    device: Literal["auto", "cpu", "cuda"] = "auto"
    kernels: KernelPath = "auto"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    quantization: Quantization | None = None
    num_threads: Annotated[int, Field(ge=1, le=1024)] | None = None
    pinned_cores: tuple[Annotated[int, Field(ge=0, lt=1024)], ...] = ()
    max_batch_size: Annotated[int, Field(ge=1, le=65536)] = 256
    max_num_tokens: Annotated[int, Field(ge=1, le=1 << 20)] = 512
    max_seq_len: Annotated[int, Field(ge=2)] | None = None
    max_beam_width: Annotated[int, Field(ge=1, le=128)] = 16
    enable_chunked_prefill: bool = True
    disable_overlap_scheduler: bool = True
    deterministic: bool = False
    gpu_memory_share: Fraction = 1.0
    cuda_graph_config: CudaGraphConfig | None = CudaGraphConfig()
    scheduler_config: SchedulerConfig = SchedulerConfig()
    kv_cache_config: KvCacheConfig = KvCacheConfig()
    cache_transceiver_config: CacheTransceiverConfig = CacheTransceiverConfig()


class FleetRouting(Section):
    type: RoutingPolicy = "load_balancing"


class FleetSettings(Section):
    num_instances: Annotated[int, Field(ge=0)] | None = None
    urls: tuple[Address, ...] = ()
    router: FleetRouting = FleetRouting()


class RouterSettings(Section):
    hostname: str = "127.0.0.1"
    port: Port = 8000
    grpc_port: Port | None = None
    served_model_name: str | None = None
    chat_template: str | None = None


class Settings(Section):
    """One file describes a whole deployment. Each command takes its own part."""

    router: RouterSettings
    fleets: dict[Role, FleetSettings]
    workers: dict[Role, WorkerSettings]
