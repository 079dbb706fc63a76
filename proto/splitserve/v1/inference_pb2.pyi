from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RequestType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    REQUEST_TYPE_UNSPECIFIED: _ClassVar[RequestType]
    REQUEST_TYPE_CONTEXT_AND_GENERATION: _ClassVar[RequestType]
    REQUEST_TYPE_CONTEXT_ONLY: _ClassVar[RequestType]
    REQUEST_TYPE_GENERATION_ONLY: _ClassVar[RequestType]

class FinishReason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    NOT_FINISHED: _ClassVar[FinishReason]
    END_ID: _ClassVar[FinishReason]
    STOP_WORDS: _ClassVar[FinishReason]
    LENGTH: _ClassVar[FinishReason]
REQUEST_TYPE_UNSPECIFIED: RequestType
REQUEST_TYPE_CONTEXT_AND_GENERATION: RequestType
REQUEST_TYPE_CONTEXT_ONLY: RequestType
REQUEST_TYPE_GENERATION_ONLY: RequestType
NOT_FINISHED: FinishReason
END_ID: FinishReason
STOP_WORDS: FinishReason
LENGTH: FinishReason

class Request(_message.Message):
    __slots__ = ("input_token_ids", "max_tokens", "streaming", "request_type", "context_phase_params", "sampling_config", "output_config", "end_id", "ignore_eos", "stop_words", "prompt", "stop", "add_special_tokens", "truncate_prompt_tokens")
    INPUT_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STREAMING_FIELD_NUMBER: _ClassVar[int]
    REQUEST_TYPE_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_PHASE_PARAMS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_CONFIG_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_CONFIG_FIELD_NUMBER: _ClassVar[int]
    END_ID_FIELD_NUMBER: _ClassVar[int]
    IGNORE_EOS_FIELD_NUMBER: _ClassVar[int]
    STOP_WORDS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    ADD_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TRUNCATE_PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    input_token_ids: _containers.RepeatedScalarFieldContainer[int]
    max_tokens: int
    streaming: bool
    request_type: RequestType
    context_phase_params: ContextPhaseParams
    sampling_config: SamplingConfig
    output_config: OutputConfig
    end_id: int
    ignore_eos: bool
    stop_words: _containers.RepeatedCompositeFieldContainer[TokenSequence]
    prompt: str
    stop: _containers.RepeatedScalarFieldContainer[str]
    add_special_tokens: bool
    truncate_prompt_tokens: int
    def __init__(self, input_token_ids: _Optional[_Iterable[int]] = ..., max_tokens: _Optional[int] = ..., streaming: bool = ..., request_type: _Optional[_Union[RequestType, str]] = ..., context_phase_params: _Optional[_Union[ContextPhaseParams, _Mapping]] = ..., sampling_config: _Optional[_Union[SamplingConfig, _Mapping]] = ..., output_config: _Optional[_Union[OutputConfig, _Mapping]] = ..., end_id: _Optional[int] = ..., ignore_eos: bool = ..., stop_words: _Optional[_Iterable[_Union[TokenSequence, _Mapping]]] = ..., prompt: _Optional[str] = ..., stop: _Optional[_Iterable[str]] = ..., add_special_tokens: bool = ..., truncate_prompt_tokens: _Optional[int] = ...) -> None: ...

class TokenSequence(_message.Message):
    __slots__ = ("token_ids",)
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class SamplingConfig(_message.Message):
    __slots__ = ("temperature", "top_k", "top_p", "seed")
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_k: int
    top_p: float
    seed: int
    def __init__(self, temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., seed: _Optional[int] = ...) -> None: ...

class OutputConfig(_message.Message):
    __slots__ = ("return_log_probs", "return_perf_metrics", "skip_special_tokens", "include_stop_str_in_output")
    RETURN_LOG_PROBS_FIELD_NUMBER: _ClassVar[int]
    RETURN_PERF_METRICS_FIELD_NUMBER: _ClassVar[int]
    SKIP_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    INCLUDE_STOP_STR_IN_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    return_log_probs: bool
    return_perf_metrics: bool
    skip_special_tokens: bool
    include_stop_str_in_output: bool
    def __init__(self, return_log_probs: bool = ..., return_perf_metrics: bool = ..., skip_special_tokens: bool = ..., include_stop_str_in_output: bool = ...) -> None: ...

class ContextPhaseParams(_message.Message):
    __slots__ = ("first_gen_tokens", "first_gen_log_probs", "req_id", "opaque_state")
    FIRST_GEN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FIRST_GEN_LOG_PROBS_FIELD_NUMBER: _ClassVar[int]
    REQ_ID_FIELD_NUMBER: _ClassVar[int]
    OPAQUE_STATE_FIELD_NUMBER: _ClassVar[int]
    first_gen_tokens: _containers.RepeatedScalarFieldContainer[int]
    first_gen_log_probs: _containers.RepeatedScalarFieldContainer[float]
    req_id: int
    opaque_state: bytes
    def __init__(self, first_gen_tokens: _Optional[_Iterable[int]] = ..., first_gen_log_probs: _Optional[_Iterable[float]] = ..., req_id: _Optional[int] = ..., opaque_state: _Optional[bytes] = ...) -> None: ...

class Response(_message.Message):
    __slots__ = ("request_id", "result", "error")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    request_id: int
    result: Result
    error: Error
    def __init__(self, request_id: _Optional[int] = ..., result: _Optional[_Union[Result, _Mapping]] = ..., error: _Optional[_Union[Error, _Mapping]] = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("code", "message", "param", "reason")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    PARAM_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    code: int
    message: str
    param: str
    reason: str
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ..., param: _Optional[str] = ..., reason: _Optional[str] = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("output_token_ids", "output_offset", "text", "sequence_index", "is_sequence_final", "is_final", "finish_reason", "stop_reason", "log_probs", "cum_log_prob", "usage", "cached_tokens", "context_phase_params", "perf_metrics")
    OUTPUT_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_OFFSET_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_INDEX_FIELD_NUMBER: _ClassVar[int]
    IS_SEQUENCE_FINAL_FIELD_NUMBER: _ClassVar[int]
    IS_FINAL_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    STOP_REASON_FIELD_NUMBER: _ClassVar[int]
    LOG_PROBS_FIELD_NUMBER: _ClassVar[int]
    CUM_LOG_PROB_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_PHASE_PARAMS_FIELD_NUMBER: _ClassVar[int]
    PERF_METRICS_FIELD_NUMBER: _ClassVar[int]
    output_token_ids: _containers.RepeatedScalarFieldContainer[int]
    output_offset: int
    text: str
    sequence_index: int
    is_sequence_final: bool
    is_final: bool
    finish_reason: FinishReason
    stop_reason: StopReason
    log_probs: _containers.RepeatedScalarFieldContainer[float]
    cum_log_prob: float
    usage: Usage
    cached_tokens: int
    context_phase_params: ContextPhaseParams
    perf_metrics: PerfMetrics
    def __init__(self, output_token_ids: _Optional[_Iterable[int]] = ..., output_offset: _Optional[int] = ..., text: _Optional[str] = ..., sequence_index: _Optional[int] = ..., is_sequence_final: bool = ..., is_final: bool = ..., finish_reason: _Optional[_Union[FinishReason, str]] = ..., stop_reason: _Optional[_Union[StopReason, _Mapping]] = ..., log_probs: _Optional[_Iterable[float]] = ..., cum_log_prob: _Optional[float] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ..., cached_tokens: _Optional[int] = ..., context_phase_params: _Optional[_Union[ContextPhaseParams, _Mapping]] = ..., perf_metrics: _Optional[_Union[PerfMetrics, _Mapping]] = ...) -> None: ...

class StopReason(_message.Message):
    __slots__ = ("tokens", "text")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    tokens: TokenSequence
    text: str
    def __init__(self, tokens: _Optional[_Union[TokenSequence, _Mapping]] = ..., text: _Optional[str] = ...) -> None: ...

class Usage(_message.Message):
    __slots__ = ("prompt_tokens", "completion_tokens", "total_tokens")
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    COMPLETION_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    def __init__(self, prompt_tokens: _Optional[int] = ..., completion_tokens: _Optional[int] = ..., total_tokens: _Optional[int] = ...) -> None: ...

class PerfMetrics(_message.Message):
    __slots__ = ("context_server", "generation_server", "transport", "kv_cache_size", "arrival_time", "first_scheduled_time", "first_token_time", "kv_cache_transfer_start", "kv_cache_transfer_end", "last_token_time", "num_allocated_blocks", "num_reused_blocks", "num_missed_blocks", "kv_cache_hit_rate", "num_recomputed_prompt_tokens", "num_preemptions")
    CONTEXT_SERVER_FIELD_NUMBER: _ClassVar[int]
    GENERATION_SERVER_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    KV_CACHE_SIZE_FIELD_NUMBER: _ClassVar[int]
    ARRIVAL_TIME_FIELD_NUMBER: _ClassVar[int]
    FIRST_SCHEDULED_TIME_FIELD_NUMBER: _ClassVar[int]
    FIRST_TOKEN_TIME_FIELD_NUMBER: _ClassVar[int]
    KV_CACHE_TRANSFER_START_FIELD_NUMBER: _ClassVar[int]
    KV_CACHE_TRANSFER_END_FIELD_NUMBER: _ClassVar[int]
    LAST_TOKEN_TIME_FIELD_NUMBER: _ClassVar[int]
    NUM_ALLOCATED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    NUM_REUSED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    NUM_MISSED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    KV_CACHE_HIT_RATE_FIELD_NUMBER: _ClassVar[int]
    NUM_RECOMPUTED_PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    NUM_PREEMPTIONS_FIELD_NUMBER: _ClassVar[int]
    context_server: str
    generation_server: str
    transport: str
    kv_cache_size: int
    arrival_time: float
    first_scheduled_time: float
    first_token_time: float
    kv_cache_transfer_start: float
    kv_cache_transfer_end: float
    last_token_time: float
    num_allocated_blocks: int
    num_reused_blocks: int
    num_missed_blocks: int
    kv_cache_hit_rate: float
    num_recomputed_prompt_tokens: int
    num_preemptions: int
    def __init__(self, context_server: _Optional[str] = ..., generation_server: _Optional[str] = ..., transport: _Optional[str] = ..., kv_cache_size: _Optional[int] = ..., arrival_time: _Optional[float] = ..., first_scheduled_time: _Optional[float] = ..., first_token_time: _Optional[float] = ..., kv_cache_transfer_start: _Optional[float] = ..., kv_cache_transfer_end: _Optional[float] = ..., last_token_time: _Optional[float] = ..., num_allocated_blocks: _Optional[int] = ..., num_reused_blocks: _Optional[int] = ..., num_missed_blocks: _Optional[int] = ..., kv_cache_hit_rate: _Optional[float] = ..., num_recomputed_prompt_tokens: _Optional[int] = ..., num_preemptions: _Optional[int] = ...) -> None: ...

class ModelInfo(_message.Message):
    __slots__ = ("name", "vocab_size", "max_seq_len", "eos_token_ids", "default_sampling_config")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_SEQ_LEN_FIELD_NUMBER: _ClassVar[int]
    EOS_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_SAMPLING_CONFIG_FIELD_NUMBER: _ClassVar[int]
    name: str
    vocab_size: int
    max_seq_len: int
    eos_token_ids: _containers.RepeatedScalarFieldContainer[int]
    default_sampling_config: SamplingConfig
    def __init__(self, name: _Optional[str] = ..., vocab_size: _Optional[int] = ..., max_seq_len: _Optional[int] = ..., eos_token_ids: _Optional[_Iterable[int]] = ..., default_sampling_config: _Optional[_Union[SamplingConfig, _Mapping]] = ...) -> None: ...
