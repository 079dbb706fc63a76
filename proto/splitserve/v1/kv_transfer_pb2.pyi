from splitserve.v1 import inference_pb2 as _inference_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class CacheKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    CACHE_KIND_UNSPECIFIED: _ClassVar[CacheKind]
    CACHE_KIND_FULL_ATTENTION: _ClassVar[CacheKind]
    CACHE_KIND_SLIDING_WINDOW: _ClassVar[CacheKind]
    CACHE_KIND_RECURRENT: _ClassVar[CacheKind]
    CACHE_KIND_CHUNKED_ATTENTION: _ClassVar[CacheKind]

class AttentionType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ATTENTION_TYPE_UNSPECIFIED: _ClassVar[AttentionType]
    ATTENTION_TYPE_DEFAULT: _ClassVar[AttentionType]
    ATTENTION_TYPE_MLA: _ClassVar[AttentionType]

class KvLayout(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    KV_LAYOUT_UNSPECIFIED: _ClassVar[KvLayout]
    KV_LAYOUT_PACKED: _ClassVar[KvLayout]
    KV_LAYOUT_TOKEN_MAJOR: _ClassVar[KvLayout]

class NixlProbeStep(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    NIXL_PROBE_STEP_UNSPECIFIED: _ClassVar[NixlProbeStep]
    NIXL_PROBE_STEP_START: _ClassVar[NixlProbeStep]
    NIXL_PROBE_STEP_WIRED: _ClassVar[NixlProbeStep]
    NIXL_PROBE_STEP_VERIFIED: _ClassVar[NixlProbeStep]
CACHE_KIND_UNSPECIFIED: CacheKind
CACHE_KIND_FULL_ATTENTION: CacheKind
CACHE_KIND_SLIDING_WINDOW: CacheKind
CACHE_KIND_RECURRENT: CacheKind
CACHE_KIND_CHUNKED_ATTENTION: CacheKind
ATTENTION_TYPE_UNSPECIFIED: AttentionType
ATTENTION_TYPE_DEFAULT: AttentionType
ATTENTION_TYPE_MLA: AttentionType
KV_LAYOUT_UNSPECIFIED: KvLayout
KV_LAYOUT_PACKED: KvLayout
KV_LAYOUT_TOKEN_MAJOR: KvLayout
NIXL_PROBE_STEP_UNSPECIFIED: NixlProbeStep
NIXL_PROBE_STEP_START: NixlProbeStep
NIXL_PROBE_STEP_WIRED: NixlProbeStep
NIXL_PROBE_STEP_VERIFIED: NixlProbeStep

class DataTransceiverState(_message.Message):
    __slots__ = ("comm_state", "cache_state", "lease_id", "prompt_hash", "seed", "cached_tokens")
    COMM_STATE_FIELD_NUMBER: _ClassVar[int]
    CACHE_STATE_FIELD_NUMBER: _ClassVar[int]
    LEASE_ID_FIELD_NUMBER: _ClassVar[int]
    PROMPT_HASH_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    comm_state: CommState
    cache_state: CacheState
    lease_id: bytes
    prompt_hash: bytes
    seed: int
    cached_tokens: int
    def __init__(self, comm_state: _Optional[_Union[CommState, _Mapping]] = ..., cache_state: _Optional[_Union[CacheState, _Mapping]] = ..., lease_id: _Optional[bytes] = ..., prompt_hash: _Optional[bytes] = ..., seed: _Optional[int] = ..., cached_tokens: _Optional[int] = ...) -> None: ...

class CommState(_message.Message):
    __slots__ = ("self_idx", "ranks")
    SELF_IDX_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    self_idx: int
    ranks: _containers.RepeatedCompositeFieldContainer[RankState]
    def __init__(self, self_idx: _Optional[int] = ..., ranks: _Optional[_Iterable[_Union[RankState, _Mapping]]] = ...) -> None: ...

class RankState(_message.Message):
    __slots__ = ("agent_state",)
    AGENT_STATE_FIELD_NUMBER: _ClassVar[int]
    agent_state: AgentState
    def __init__(self, agent_state: _Optional[_Union[AgentState, _Mapping]] = ...) -> None: ...

class AgentState(_message.Message):
    __slots__ = ("name", "connection_info", "incarnation")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CONNECTION_INFO_FIELD_NUMBER: _ClassVar[int]
    INCARNATION_FIELD_NUMBER: _ClassVar[int]
    name: str
    connection_info: str
    incarnation: int
    def __init__(self, name: _Optional[str] = ..., connection_info: _Optional[str] = ..., incarnation: _Optional[int] = ...) -> None: ...

class SocketState(_message.Message):
    __slots__ = ("ip", "port")
    IP_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    ip: str
    port: int
    def __init__(self, ip: _Optional[str] = ..., port: _Optional[int] = ...) -> None: ...

class CacheState(_message.Message):
    __slots__ = ("weights_digest", "groups", "config_digest", "is_updated", "tensor_parallel_size", "pipeline_parallel_size", "layers_per_stage", "attention_dp_size", "attention_dp_rank", "draft_digest", "kept_digests")
    WEIGHTS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    CONFIG_DIGEST_FIELD_NUMBER: _ClassVar[int]
    IS_UPDATED_FIELD_NUMBER: _ClassVar[int]
    TENSOR_PARALLEL_SIZE_FIELD_NUMBER: _ClassVar[int]
    PIPELINE_PARALLEL_SIZE_FIELD_NUMBER: _ClassVar[int]
    LAYERS_PER_STAGE_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_DP_SIZE_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_DP_RANK_FIELD_NUMBER: _ClassVar[int]
    DRAFT_DIGEST_FIELD_NUMBER: _ClassVar[int]
    KEPT_DIGESTS_FIELD_NUMBER: _ClassVar[int]
    weights_digest: bytes
    groups: _containers.RepeatedCompositeFieldContainer[CacheGroupState]
    config_digest: bytes
    is_updated: bool
    tensor_parallel_size: int
    pipeline_parallel_size: int
    layers_per_stage: _containers.RepeatedScalarFieldContainer[int]
    attention_dp_size: int
    attention_dp_rank: int
    draft_digest: bytes
    kept_digests: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, weights_digest: _Optional[bytes] = ..., groups: _Optional[_Iterable[_Union[CacheGroupState, _Mapping]]] = ..., config_digest: _Optional[bytes] = ..., is_updated: bool = ..., tensor_parallel_size: _Optional[int] = ..., pipeline_parallel_size: _Optional[int] = ..., layers_per_stage: _Optional[_Iterable[int]] = ..., attention_dp_size: _Optional[int] = ..., attention_dp_rank: _Optional[int] = ..., draft_digest: _Optional[bytes] = ..., kept_digests: _Optional[_Iterable[bytes]] = ...) -> None: ...

class CacheGroupState(_message.Message):
    __slots__ = ("num_kv_heads_per_layer", "size_per_head", "tokens_per_block", "dtype", "layout", "kv_factor", "window", "num_sink_tokens", "layers", "attention_type", "is_draft", "kind")
    NUM_KV_HEADS_PER_LAYER_FIELD_NUMBER: _ClassVar[int]
    SIZE_PER_HEAD_FIELD_NUMBER: _ClassVar[int]
    TOKENS_PER_BLOCK_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    KV_FACTOR_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    NUM_SINK_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    ATTENTION_TYPE_FIELD_NUMBER: _ClassVar[int]
    IS_DRAFT_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    num_kv_heads_per_layer: _containers.RepeatedScalarFieldContainer[int]
    size_per_head: int
    tokens_per_block: int
    dtype: str
    layout: KvLayout
    kv_factor: int
    window: int
    num_sink_tokens: int
    layers: _containers.RepeatedScalarFieldContainer[int]
    attention_type: AttentionType
    is_draft: bool
    kind: CacheKind
    def __init__(self, num_kv_heads_per_layer: _Optional[_Iterable[int]] = ..., size_per_head: _Optional[int] = ..., tokens_per_block: _Optional[int] = ..., dtype: _Optional[str] = ..., layout: _Optional[_Union[KvLayout, str]] = ..., kv_factor: _Optional[int] = ..., window: _Optional[int] = ..., num_sink_tokens: _Optional[int] = ..., layers: _Optional[_Iterable[int]] = ..., attention_type: _Optional[_Union[AttentionType, str]] = ..., is_draft: bool = ..., kind: _Optional[_Union[CacheKind, str]] = ...) -> None: ...

class ConnectRequest(_message.Message):
    __slots__ = ("nixl_step",)
    NIXL_STEP_FIELD_NUMBER: _ClassVar[int]
    nixl_step: NixlProbeStep
    def __init__(self, nixl_step: _Optional[_Union[NixlProbeStep, str]] = ...) -> None: ...

class ConnectResponse(_message.Message):
    __slots__ = ("nixl_memory",)
    NIXL_MEMORY_FIELD_NUMBER: _ClassVar[int]
    nixl_memory: NixlMemory
    def __init__(self, nixl_memory: _Optional[_Union[NixlMemory, _Mapping]] = ...) -> None: ...

class NixlMemory(_message.Message):
    __slots__ = ("agent_metadata", "regions")
    AGENT_METADATA_FIELD_NUMBER: _ClassVar[int]
    REGIONS_FIELD_NUMBER: _ClassVar[int]
    agent_metadata: bytes
    regions: _containers.RepeatedCompositeFieldContainer[MemoryRegion]
    def __init__(self, agent_metadata: _Optional[bytes] = ..., regions: _Optional[_Iterable[_Union[MemoryRegion, _Mapping]]] = ...) -> None: ...

class MemoryRegion(_message.Message):
    __slots__ = ("address", "num_blocks", "block_size_bytes", "gpu_index")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    NUM_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    GPU_INDEX_FIELD_NUMBER: _ClassVar[int]
    address: int
    num_blocks: int
    block_size_bytes: int
    gpu_index: int
    def __init__(self, address: _Optional[int] = ..., num_blocks: _Optional[int] = ..., block_size_bytes: _Optional[int] = ..., gpu_index: _Optional[int] = ...) -> None: ...

class ClaimRequest(_message.Message):
    __slots__ = ("open", "heartbeat", "done", "more")
    OPEN_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    open: ClaimOpen
    heartbeat: ClaimHeartbeat
    done: ClaimDone
    more: ClaimMore
    def __init__(self, open: _Optional[_Union[ClaimOpen, _Mapping]] = ..., heartbeat: _Optional[_Union[ClaimHeartbeat, _Mapping]] = ..., done: _Optional[_Union[ClaimDone, _Mapping]] = ..., more: _Optional[_Union[ClaimMore, _Mapping]] = ...) -> None: ...

class ClaimOpen(_message.Message):
    __slots__ = ("lease_id", "prompt_hash", "cache_state", "wait_ms")
    LEASE_ID_FIELD_NUMBER: _ClassVar[int]
    PROMPT_HASH_FIELD_NUMBER: _ClassVar[int]
    CACHE_STATE_FIELD_NUMBER: _ClassVar[int]
    WAIT_MS_FIELD_NUMBER: _ClassVar[int]
    lease_id: bytes
    prompt_hash: bytes
    cache_state: CacheState
    wait_ms: int
    def __init__(self, lease_id: _Optional[bytes] = ..., prompt_hash: _Optional[bytes] = ..., cache_state: _Optional[_Union[CacheState, _Mapping]] = ..., wait_ms: _Optional[int] = ...) -> None: ...

class ClaimMore(_message.Message):
    __slots__ = ("wait_ms",)
    WAIT_MS_FIELD_NUMBER: _ClassVar[int]
    wait_ms: int
    def __init__(self, wait_ms: _Optional[int] = ...) -> None: ...

class ClaimHeartbeat(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ClaimDone(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ClaimResponse(_message.Message):
    __slots__ = ("blocks", "confirmation", "heartbeat")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    CONFIRMATION_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    blocks: BlockRange
    confirmation: ClaimConfirmation
    heartbeat: ClaimHeartbeat
    def __init__(self, blocks: _Optional[_Union[BlockRange, _Mapping]] = ..., confirmation: _Optional[_Union[ClaimConfirmation, _Mapping]] = ..., heartbeat: _Optional[_Union[ClaimHeartbeat, _Mapping]] = ...) -> None: ...

class BlockRange(_message.Message):
    __slots__ = ("groups", "num_tokens", "lease_timeout_ms", "num_prompt_tokens", "attempt", "params", "cache_state", "comm_state", "gpu_state")
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    NUM_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LEASE_TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    NUM_PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    PARAMS_FIELD_NUMBER: _ClassVar[int]
    CACHE_STATE_FIELD_NUMBER: _ClassVar[int]
    COMM_STATE_FIELD_NUMBER: _ClassVar[int]
    GPU_STATE_FIELD_NUMBER: _ClassVar[int]
    groups: _containers.RepeatedCompositeFieldContainer[BlockList]
    num_tokens: int
    lease_timeout_ms: int
    num_prompt_tokens: int
    attempt: int
    params: _inference_pb2.ContextPhaseParams
    cache_state: CacheState
    comm_state: CommState
    gpu_state: GpuState
    def __init__(self, groups: _Optional[_Iterable[_Union[BlockList, _Mapping]]] = ..., num_tokens: _Optional[int] = ..., lease_timeout_ms: _Optional[int] = ..., num_prompt_tokens: _Optional[int] = ..., attempt: _Optional[int] = ..., params: _Optional[_Union[_inference_pb2.ContextPhaseParams, _Mapping]] = ..., cache_state: _Optional[_Union[CacheState, _Mapping]] = ..., comm_state: _Optional[_Union[CommState, _Mapping]] = ..., gpu_state: _Optional[_Union[GpuState, _Mapping]] = ...) -> None: ...

class GpuState(_message.Message):
    __slots__ = ("host_id", "no_nixl", "to_exporting", "on_one_host", "across_hosts")
    HOST_ID_FIELD_NUMBER: _ClassVar[int]
    NO_NIXL_FIELD_NUMBER: _ClassVar[int]
    TO_EXPORTING_FIELD_NUMBER: _ClassVar[int]
    ON_ONE_HOST_FIELD_NUMBER: _ClassVar[int]
    ACROSS_HOSTS_FIELD_NUMBER: _ClassVar[int]
    host_id: str
    no_nixl: Obstacle
    to_exporting: _containers.RepeatedCompositeFieldContainer[Obstacle]
    on_one_host: _containers.RepeatedCompositeFieldContainer[Obstacle]
    across_hosts: _containers.RepeatedCompositeFieldContainer[Obstacle]
    def __init__(self, host_id: _Optional[str] = ..., no_nixl: _Optional[_Union[Obstacle, _Mapping]] = ..., to_exporting: _Optional[_Iterable[_Union[Obstacle, _Mapping]]] = ..., on_one_host: _Optional[_Iterable[_Union[Obstacle, _Mapping]]] = ..., across_hosts: _Optional[_Iterable[_Union[Obstacle, _Mapping]]] = ...) -> None: ...

class Obstacle(_message.Message):
    __slots__ = ("cause", "mend")
    CAUSE_FIELD_NUMBER: _ClassVar[int]
    MEND_FIELD_NUMBER: _ClassVar[int]
    cause: str
    mend: str
    def __init__(self, cause: _Optional[str] = ..., mend: _Optional[str] = ...) -> None: ...

class BlockList(_message.Message):
    __slots__ = ("block_ids", "layout", "tokens_per_block")
    BLOCK_IDS_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_PER_BLOCK_FIELD_NUMBER: _ClassVar[int]
    block_ids: _containers.RepeatedScalarFieldContainer[int]
    layout: KvLayout
    tokens_per_block: int
    def __init__(self, block_ids: _Optional[_Iterable[int]] = ..., layout: _Optional[_Union[KvLayout, str]] = ..., tokens_per_block: _Optional[int] = ...) -> None: ...

class ClaimConfirmation(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReadRequest(_message.Message):
    __slots__ = ("lease_id", "pieces")
    LEASE_ID_FIELD_NUMBER: _ClassVar[int]
    PIECES_FIELD_NUMBER: _ClassVar[int]
    lease_id: bytes
    pieces: _containers.RepeatedCompositeFieldContainer[BlockPiece]
    def __init__(self, lease_id: _Optional[bytes] = ..., pieces: _Optional[_Iterable[_Union[BlockPiece, _Mapping]]] = ...) -> None: ...

class BlockPiece(_message.Message):
    __slots__ = ("group", "block_id", "offset_bytes", "size_bytes")
    GROUP_FIELD_NUMBER: _ClassVar[int]
    BLOCK_ID_FIELD_NUMBER: _ClassVar[int]
    OFFSET_BYTES_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    group: int
    block_id: int
    offset_bytes: int
    size_bytes: int
    def __init__(self, group: _Optional[int] = ..., block_id: _Optional[int] = ..., offset_bytes: _Optional[int] = ..., size_bytes: _Optional[int] = ...) -> None: ...

class ReadResponse(_message.Message):
    __slots__ = ("data",)
    DATA_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    def __init__(self, data: _Optional[bytes] = ...) -> None: ...

class UcxxRequest(_message.Message):
    __slots__ = ("end", "read")
    END_FIELD_NUMBER: _ClassVar[int]
    READ_FIELD_NUMBER: _ClassVar[int]
    end: UcxxEnd
    read: ReadRequest
    def __init__(self, end: _Optional[_Union[UcxxEnd, _Mapping]] = ..., read: _Optional[_Union[ReadRequest, _Mapping]] = ...) -> None: ...

class UcxxResponse(_message.Message):
    __slots__ = ("end",)
    END_FIELD_NUMBER: _ClassVar[int]
    end: UcxxEnd
    def __init__(self, end: _Optional[_Union[UcxxEnd, _Mapping]] = ...) -> None: ...

class UcxxEnd(_message.Message):
    __slots__ = ("socket", "address")
    SOCKET_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    socket: SocketState
    address: bytes
    def __init__(self, socket: _Optional[_Union[SocketState, _Mapping]] = ..., address: _Optional[bytes] = ...) -> None: ...

class KvPath(_message.Message):
    __slots__ = ("owner", "address", "transport", "reason", "num_failed_pulls", "last_failure", "host_staging")
    OWNER_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    NUM_FAILED_PULLS_FIELD_NUMBER: _ClassVar[int]
    LAST_FAILURE_FIELD_NUMBER: _ClassVar[int]
    HOST_STAGING_FIELD_NUMBER: _ClassVar[int]
    owner: str
    address: str
    transport: str
    reason: str
    num_failed_pulls: int
    last_failure: str
    host_staging: Obstacle
    def __init__(self, owner: _Optional[str] = ..., address: _Optional[str] = ..., transport: _Optional[str] = ..., reason: _Optional[str] = ..., num_failed_pulls: _Optional[int] = ..., last_failure: _Optional[str] = ..., host_staging: _Optional[_Union[Obstacle, _Mapping]] = ...) -> None: ...
