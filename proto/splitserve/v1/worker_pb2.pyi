from google.protobuf import struct_pb2 as _struct_pb2
from splitserve.v1 import adapters_pb2 as _adapters_pb2
from splitserve.v1 import cache_pb2 as _cache_pb2
from splitserve.v1 import inference_pb2 as _inference_pb2
from splitserve.v1 import kv_transfer_pb2 as _kv_transfer_pb2
from splitserve.v1 import metrics_pb2 as _metrics_pb2
from splitserve.v1 import stats_pb2 as _stats_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class WorkerRole(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    WORKER_ROLE_UNSPECIFIED: _ClassVar[WorkerRole]
    WORKER_ROLE_CONTEXT: _ClassVar[WorkerRole]
    WORKER_ROLE_GENERATION: _ClassVar[WorkerRole]
    WORKER_ROLE_MIXED: _ClassVar[WorkerRole]
    WORKER_ROLE_ENCODER: _ClassVar[WorkerRole]

class WorkerState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    WORKER_STATE_UNSPECIFIED: _ClassVar[WorkerState]
    WORKER_STATE_READY: _ClassVar[WorkerState]
    WORKER_STATE_DRAINING: _ClassVar[WorkerState]
    WORKER_STATE_STALLED: _ClassVar[WorkerState]
    WORKER_STATE_PAUSED: _ClassVar[WorkerState]
    WORKER_STATE_SLEEPING: _ClassVar[WorkerState]
WORKER_ROLE_UNSPECIFIED: WorkerRole
WORKER_ROLE_CONTEXT: WorkerRole
WORKER_ROLE_GENERATION: WorkerRole
WORKER_ROLE_MIXED: WorkerRole
WORKER_ROLE_ENCODER: WorkerRole
WORKER_STATE_UNSPECIFIED: WorkerState
WORKER_STATE_READY: WorkerState
WORKER_STATE_DRAINING: WorkerState
WORKER_STATE_STALLED: WorkerState
WORKER_STATE_PAUSED: WorkerState
WORKER_STATE_SLEEPING: WorkerState

class GetInfoRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WorkerInfo(_message.Message):
    __slots__ = ("id", "pid", "kernels", "model", "comm_state", "cache_state", "max_prompt_len", "max_decode_len", "reserves_output", "cache_root_hash", "max_window_blocks", "weights_version", "rank_pids", "role", "is_lent", "adapter_entries", "adapter_digests", "checkpoint_digest", "tokenizer_digest", "metrics_url", "fleet_state", "accepted_s")
    ID_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    COMM_STATE_FIELD_NUMBER: _ClassVar[int]
    CACHE_STATE_FIELD_NUMBER: _ClassVar[int]
    MAX_PROMPT_LEN_FIELD_NUMBER: _ClassVar[int]
    MAX_DECODE_LEN_FIELD_NUMBER: _ClassVar[int]
    RESERVES_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    CACHE_ROOT_HASH_FIELD_NUMBER: _ClassVar[int]
    MAX_WINDOW_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_VERSION_FIELD_NUMBER: _ClassVar[int]
    RANK_PIDS_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    IS_LENT_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_ENTRIES_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_DIGESTS_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_DIGEST_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_DIGEST_FIELD_NUMBER: _ClassVar[int]
    METRICS_URL_FIELD_NUMBER: _ClassVar[int]
    FLEET_STATE_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_S_FIELD_NUMBER: _ClassVar[int]
    id: str
    pid: int
    kernels: str
    model: _inference_pb2.ModelInfo
    comm_state: _kv_transfer_pb2.CommState
    cache_state: _kv_transfer_pb2.CacheState
    max_prompt_len: int
    max_decode_len: int
    reserves_output: bool
    cache_root_hash: bytes
    max_window_blocks: int
    weights_version: WeightsVersion
    rank_pids: _containers.RepeatedScalarFieldContainer[int]
    role: WorkerRole
    is_lent: bool
    adapter_entries: _containers.RepeatedCompositeFieldContainer[_adapters_pb2.AdapterEntry]
    adapter_digests: _containers.RepeatedScalarFieldContainer[bytes]
    checkpoint_digest: bytes
    tokenizer_digest: bytes
    metrics_url: str
    fleet_state: FleetState
    accepted_s: float
    def __init__(self, id: _Optional[str] = ..., pid: _Optional[int] = ..., kernels: _Optional[str] = ..., model: _Optional[_Union[_inference_pb2.ModelInfo, _Mapping]] = ..., comm_state: _Optional[_Union[_kv_transfer_pb2.CommState, _Mapping]] = ..., cache_state: _Optional[_Union[_kv_transfer_pb2.CacheState, _Mapping]] = ..., max_prompt_len: _Optional[int] = ..., max_decode_len: _Optional[int] = ..., reserves_output: bool = ..., cache_root_hash: _Optional[bytes] = ..., max_window_blocks: _Optional[int] = ..., weights_version: _Optional[_Union[WeightsVersion, _Mapping]] = ..., rank_pids: _Optional[_Iterable[int]] = ..., role: _Optional[_Union[WorkerRole, str]] = ..., is_lent: bool = ..., adapter_entries: _Optional[_Iterable[_Union[_adapters_pb2.AdapterEntry, _Mapping]]] = ..., adapter_digests: _Optional[_Iterable[bytes]] = ..., checkpoint_digest: _Optional[bytes] = ..., tokenizer_digest: _Optional[bytes] = ..., metrics_url: _Optional[str] = ..., fleet_state: _Optional[_Union[FleetState, _Mapping]] = ..., accepted_s: _Optional[float] = ...) -> None: ...

class FleetState(_message.Message):
    __slots__ = ("weights", "adapters", "changes")
    class ChangesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Change
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Change, _Mapping]] = ...) -> None: ...
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    weights: WeightsVersion
    adapters: _containers.RepeatedCompositeFieldContainer[LoadedAdapter]
    changes: _containers.MessageMap[str, Change]
    def __init__(self, weights: _Optional[_Union[WeightsVersion, _Mapping]] = ..., adapters: _Optional[_Iterable[_Union[LoadedAdapter, _Mapping]]] = ..., changes: _Optional[_Mapping[str, Change]] = ...) -> None: ...

class LoadedAdapter(_message.Message):
    __slots__ = ("entry", "path")
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    entry: _adapters_pb2.AdapterEntry
    path: str
    def __init__(self, entry: _Optional[_Union[_adapters_pb2.AdapterEntry, _Mapping]] = ..., path: _Optional[str] = ...) -> None: ...

class Change(_message.Message):
    __slots__ = ("stamp", "value")
    STAMP_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    stamp: int
    value: _struct_pb2.Value
    def __init__(self, stamp: _Optional[int] = ..., value: _Optional[_Union[_struct_pb2.Value, _Mapping]] = ...) -> None: ...

class WeightsVersion(_message.Message):
    __slots__ = ("number", "weights_digest", "model_path", "left_digests")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    MODEL_PATH_FIELD_NUMBER: _ClassVar[int]
    LEFT_DIGESTS_FIELD_NUMBER: _ClassVar[int]
    number: int
    weights_digest: bytes
    model_path: str
    left_digests: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, number: _Optional[int] = ..., weights_digest: _Optional[bytes] = ..., model_path: _Optional[str] = ..., left_digests: _Optional[_Iterable[bytes]] = ...) -> None: ...

class ReadWeightsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReadWeightsResponse(_message.Message):
    __slots__ = ("data", "name", "digest")
    DATA_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    name: str
    digest: bytes
    def __init__(self, data: _Optional[bytes] = ..., name: _Optional[str] = ..., digest: _Optional[bytes] = ...) -> None: ...

class GetAdapterRequest(_message.Message):
    __slots__ = ("digest",)
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    digest: bytes
    def __init__(self, digest: _Optional[bytes] = ...) -> None: ...

class PutAdapterResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetTokenizerRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class FileChunk(_message.Message):
    __slots__ = ("name", "data")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    name: str
    data: bytes
    def __init__(self, name: _Optional[str] = ..., data: _Optional[bytes] = ...) -> None: ...

class GetLoadRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class WatchLoadRequest(_message.Message):
    __slots__ = ("interval_ms",)
    INTERVAL_MS_FIELD_NUMBER: _ClassVar[int]
    interval_ms: int
    def __init__(self, interval_ms: _Optional[int] = ...) -> None: ...

class Load(_message.Message):
    __slots__ = ("num_running", "num_waiting", "blocks", "num_spare_sequences", "num_spare_blocks", "num_computed_prompt_tokens", "num_recomputes", "state", "host_cache", "disk_cache", "kv_paths", "num_encoded", "states")
    NUM_RUNNING_FIELD_NUMBER: _ClassVar[int]
    NUM_WAITING_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    NUM_SPARE_SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    NUM_SPARE_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    NUM_COMPUTED_PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    NUM_RECOMPUTES_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    HOST_CACHE_FIELD_NUMBER: _ClassVar[int]
    DISK_CACHE_FIELD_NUMBER: _ClassVar[int]
    KV_PATHS_FIELD_NUMBER: _ClassVar[int]
    NUM_ENCODED_FIELD_NUMBER: _ClassVar[int]
    STATES_FIELD_NUMBER: _ClassVar[int]
    num_running: int
    num_waiting: int
    blocks: BlockCounts
    num_spare_sequences: int
    num_spare_blocks: int
    num_computed_prompt_tokens: int
    num_recomputes: int
    state: WorkerState
    host_cache: TierLoad
    disk_cache: TierLoad
    kv_paths: _containers.RepeatedCompositeFieldContainer[_kv_transfer_pb2.KvPath]
    num_encoded: int
    states: BlockCounts
    def __init__(self, num_running: _Optional[int] = ..., num_waiting: _Optional[int] = ..., blocks: _Optional[_Union[BlockCounts, _Mapping]] = ..., num_spare_sequences: _Optional[int] = ..., num_spare_blocks: _Optional[int] = ..., num_computed_prompt_tokens: _Optional[int] = ..., num_recomputes: _Optional[int] = ..., state: _Optional[_Union[WorkerState, str]] = ..., host_cache: _Optional[_Union[TierLoad, _Mapping]] = ..., disk_cache: _Optional[_Union[TierLoad, _Mapping]] = ..., kv_paths: _Optional[_Iterable[_Union[_kv_transfer_pb2.KvPath, _Mapping]]] = ..., num_encoded: _Optional[int] = ..., states: _Optional[_Union[BlockCounts, _Mapping]] = ...) -> None: ...

class TierLoad(_message.Message):
    __slots__ = ("num_blocks", "size_bytes", "num_hits", "problem")
    NUM_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    NUM_HITS_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    num_blocks: int
    size_bytes: int
    num_hits: int
    problem: str
    def __init__(self, num_blocks: _Optional[int] = ..., size_bytes: _Optional[int] = ..., num_hits: _Optional[int] = ..., problem: _Optional[str] = ...) -> None: ...

class BlockCounts(_message.Message):
    __slots__ = ("total", "free", "cached", "in_use", "leased")
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    FREE_FIELD_NUMBER: _ClassVar[int]
    CACHED_FIELD_NUMBER: _ClassVar[int]
    IN_USE_FIELD_NUMBER: _ClassVar[int]
    LEASED_FIELD_NUMBER: _ClassVar[int]
    total: int
    free: int
    cached: int
    in_use: int
    leased: int
    def __init__(self, total: _Optional[int] = ..., free: _Optional[int] = ..., cached: _Optional[int] = ..., in_use: _Optional[int] = ..., leased: _Optional[int] = ...) -> None: ...

class ExchangeRequest(_message.Message):
    __slots__ = ("submissions", "abort_request_ids", "round_ms", "cancellations", "watches_cache", "balancer_id", "media_pieces", "lease_releases", "is_accepted", "heartbeat_ms")
    SUBMISSIONS_FIELD_NUMBER: _ClassVar[int]
    ABORT_REQUEST_IDS_FIELD_NUMBER: _ClassVar[int]
    ROUND_MS_FIELD_NUMBER: _ClassVar[int]
    CANCELLATIONS_FIELD_NUMBER: _ClassVar[int]
    WATCHES_CACHE_FIELD_NUMBER: _ClassVar[int]
    BALANCER_ID_FIELD_NUMBER: _ClassVar[int]
    MEDIA_PIECES_FIELD_NUMBER: _ClassVar[int]
    LEASE_RELEASES_FIELD_NUMBER: _ClassVar[int]
    IS_ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_MS_FIELD_NUMBER: _ClassVar[int]
    submissions: _containers.RepeatedCompositeFieldContainer[Submission]
    abort_request_ids: _containers.RepeatedScalarFieldContainer[int]
    round_ms: int
    cancellations: _containers.RepeatedCompositeFieldContainer[Cancellation]
    watches_cache: bool
    balancer_id: int
    media_pieces: _containers.RepeatedCompositeFieldContainer[MediaPiece]
    lease_releases: _containers.RepeatedCompositeFieldContainer[LeaseRelease]
    is_accepted: bool
    heartbeat_ms: int
    def __init__(self, submissions: _Optional[_Iterable[_Union[Submission, _Mapping]]] = ..., abort_request_ids: _Optional[_Iterable[int]] = ..., round_ms: _Optional[int] = ..., cancellations: _Optional[_Iterable[_Union[Cancellation, _Mapping]]] = ..., watches_cache: bool = ..., balancer_id: _Optional[int] = ..., media_pieces: _Optional[_Iterable[_Union[MediaPiece, _Mapping]]] = ..., lease_releases: _Optional[_Iterable[_Union[LeaseRelease, _Mapping]]] = ..., is_accepted: bool = ..., heartbeat_ms: _Optional[int] = ...) -> None: ...

class LeaseRelease(_message.Message):
    __slots__ = ("request_id", "tenant")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    request_id: int
    tenant: str
    def __init__(self, request_id: _Optional[int] = ..., tenant: _Optional[str] = ...) -> None: ...

class MediaKey(_message.Message):
    __slots__ = ("request_id", "index")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    request_id: int
    index: int
    def __init__(self, request_id: _Optional[int] = ..., index: _Optional[int] = ...) -> None: ...

class MediaPiece(_message.Message):
    __slots__ = ("key", "data", "is_last", "error")
    KEY_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    IS_LAST_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    key: MediaKey
    data: bytes
    is_last: bool
    error: _inference_pb2.Error
    def __init__(self, key: _Optional[_Union[MediaKey, _Mapping]] = ..., data: _Optional[bytes] = ..., is_last: bool = ..., error: _Optional[_Union[_inference_pb2.Error, _Mapping]] = ...) -> None: ...

class Cancellation(_message.Message):
    __slots__ = ("request_id", "sequence_index")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_INDEX_FIELD_NUMBER: _ClassVar[int]
    request_id: int
    sequence_index: int
    def __init__(self, request_id: _Optional[int] = ..., sequence_index: _Optional[int] = ...) -> None: ...

class Submission(_message.Message):
    __slots__ = ("request_id", "request", "is_accepted", "origin", "round_ms")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    IS_ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    ROUND_MS_FIELD_NUMBER: _ClassVar[int]
    request_id: int
    request: _inference_pb2.Request
    is_accepted: bool
    origin: _metrics_pb2.Origin
    round_ms: int
    def __init__(self, request_id: _Optional[int] = ..., request: _Optional[_Union[_inference_pb2.Request, _Mapping]] = ..., is_accepted: bool = ..., origin: _Optional[_Union[_metrics_pb2.Origin, _Mapping]] = ..., round_ms: _Optional[int] = ...) -> None: ...

class ExchangeResponse(_message.Message):
    __slots__ = ("responses", "load", "num_submissions_seen", "cache_events", "info", "returned_request_ids", "work", "balancer_id", "wanted_adapters", "wanted_media")
    RESPONSES_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    NUM_SUBMISSIONS_SEEN_FIELD_NUMBER: _ClassVar[int]
    CACHE_EVENTS_FIELD_NUMBER: _ClassVar[int]
    INFO_FIELD_NUMBER: _ClassVar[int]
    RETURNED_REQUEST_IDS_FIELD_NUMBER: _ClassVar[int]
    WORK_FIELD_NUMBER: _ClassVar[int]
    BALANCER_ID_FIELD_NUMBER: _ClassVar[int]
    WANTED_ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    WANTED_MEDIA_FIELD_NUMBER: _ClassVar[int]
    responses: _containers.RepeatedCompositeFieldContainer[_inference_pb2.Response]
    load: Load
    num_submissions_seen: int
    cache_events: _containers.RepeatedCompositeFieldContainer[_cache_pb2.CacheEvent]
    info: WorkerInfo
    returned_request_ids: _containers.RepeatedScalarFieldContainer[int]
    work: Work
    balancer_id: int
    wanted_adapters: _containers.RepeatedScalarFieldContainer[bytes]
    wanted_media: _containers.RepeatedCompositeFieldContainer[MediaKey]
    def __init__(self, responses: _Optional[_Iterable[_Union[_inference_pb2.Response, _Mapping]]] = ..., load: _Optional[_Union[Load, _Mapping]] = ..., num_submissions_seen: _Optional[int] = ..., cache_events: _Optional[_Iterable[_Union[_cache_pb2.CacheEvent, _Mapping]]] = ..., info: _Optional[_Union[WorkerInfo, _Mapping]] = ..., returned_request_ids: _Optional[_Iterable[int]] = ..., work: _Optional[_Union[Work, _Mapping]] = ..., balancer_id: _Optional[int] = ..., wanted_adapters: _Optional[_Iterable[bytes]] = ..., wanted_media: _Optional[_Iterable[_Union[MediaKey, _Mapping]]] = ...) -> None: ...

class Work(_message.Message):
    __slots__ = ("prefill_s", "num_prompts", "decode_s", "num_decode_steps", "shortest_decode_s")
    PREFILL_S_FIELD_NUMBER: _ClassVar[int]
    NUM_PROMPTS_FIELD_NUMBER: _ClassVar[int]
    DECODE_S_FIELD_NUMBER: _ClassVar[int]
    NUM_DECODE_STEPS_FIELD_NUMBER: _ClassVar[int]
    SHORTEST_DECODE_S_FIELD_NUMBER: _ClassVar[int]
    prefill_s: float
    num_prompts: int
    decode_s: float
    num_decode_steps: int
    shortest_decode_s: float
    def __init__(self, prefill_s: _Optional[float] = ..., num_prompts: _Optional[int] = ..., decode_s: _Optional[float] = ..., num_decode_steps: _Optional[int] = ..., shortest_decode_s: _Optional[float] = ...) -> None: ...
