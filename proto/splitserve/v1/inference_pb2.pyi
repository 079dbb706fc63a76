from splitserve.v1 import adapters_pb2 as _adapters_pb2
from splitserve.v1 import cache_pb2 as _cache_pb2
from splitserve.v1 import chat_pb2 as _chat_pb2
from splitserve.v1 import media_pb2 as _media_pb2
from splitserve.v1 import stats_pb2 as _stats_pb2
from splitserve.v1 import tensor_pb2 as _tensor_pb2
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
    REQUEST_TYPE_ENCODER_ONLY: _ClassVar[RequestType]

class Pooling(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    POOLING_UNSPECIFIED: _ClassVar[Pooling]
    POOLING_LAST: _ClassVar[Pooling]
    POOLING_MEAN: _ClassVar[Pooling]

class FinishReason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    NOT_FINISHED: _ClassVar[FinishReason]
    END_ID: _ClassVar[FinishReason]
    STOP_WORDS: _ClassVar[FinishReason]
    LENGTH: _ClassVar[FinishReason]
    TIMED_OUT: _ClassVar[FinishReason]
    CANCELLED: _ClassVar[FinishReason]
REQUEST_TYPE_UNSPECIFIED: RequestType
REQUEST_TYPE_CONTEXT_AND_GENERATION: RequestType
REQUEST_TYPE_CONTEXT_ONLY: RequestType
REQUEST_TYPE_GENERATION_ONLY: RequestType
REQUEST_TYPE_ENCODER_ONLY: RequestType
POOLING_UNSPECIFIED: Pooling
POOLING_LAST: Pooling
POOLING_MEAN: Pooling
NOT_FINISHED: FinishReason
END_ID: FinishReason
STOP_WORDS: FinishReason
LENGTH: FinishReason
TIMED_OUT: FinishReason
CANCELLED: FinishReason

class Request(_message.Message):
    __slots__ = ("input_token_ids", "max_tokens", "streaming", "request_type", "context_phase_params", "sampling_config", "output_config", "end_id", "ignore_eos", "stop_words", "bad_words", "logit_bias", "guided_decoding_params", "priority", "allotted_time_ms", "prompt", "stop", "add_special_tokens", "truncate_prompt_tokens", "messages", "chat_options", "tools", "tool_choice", "bad", "best_of", "session_params", "fit_max_tokens", "truncation_side", "client_id", "label", "embedding_bias", "logits_post_processor_name", "position_ids", "pad_id", "return_all_generated_tokens", "resume", "cache_salt", "kv_cache_retention_config", "lora_config", "prompt_tuning_config", "input_embeds", "external_draft_tokens_config", "media", "multimodal_embedding", "multimodal_input", "mrope_config", "encoder_input_token_ids", "encoder_input_features", "encoder_output_length", "cross_attention_mask", "tenant")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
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
    BAD_WORDS_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    GUIDED_DECODING_PARAMS_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    ALLOTTED_TIME_MS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    ADD_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TRUNCATE_PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    CHAT_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    TOOLS_FIELD_NUMBER: _ClassVar[int]
    TOOL_CHOICE_FIELD_NUMBER: _ClassVar[int]
    BAD_FIELD_NUMBER: _ClassVar[int]
    BEST_OF_FIELD_NUMBER: _ClassVar[int]
    SESSION_PARAMS_FIELD_NUMBER: _ClassVar[int]
    FIT_MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TRUNCATION_SIDE_FIELD_NUMBER: _ClassVar[int]
    CLIENT_ID_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    EMBEDDING_BIAS_FIELD_NUMBER: _ClassVar[int]
    LOGITS_POST_PROCESSOR_NAME_FIELD_NUMBER: _ClassVar[int]
    POSITION_IDS_FIELD_NUMBER: _ClassVar[int]
    PAD_ID_FIELD_NUMBER: _ClassVar[int]
    RETURN_ALL_GENERATED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    RESUME_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    KV_CACHE_RETENTION_CONFIG_FIELD_NUMBER: _ClassVar[int]
    LORA_CONFIG_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TUNING_CONFIG_FIELD_NUMBER: _ClassVar[int]
    INPUT_EMBEDS_FIELD_NUMBER: _ClassVar[int]
    EXTERNAL_DRAFT_TOKENS_CONFIG_FIELD_NUMBER: _ClassVar[int]
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    MULTIMODAL_EMBEDDING_FIELD_NUMBER: _ClassVar[int]
    MULTIMODAL_INPUT_FIELD_NUMBER: _ClassVar[int]
    MROPE_CONFIG_FIELD_NUMBER: _ClassVar[int]
    ENCODER_INPUT_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    ENCODER_INPUT_FEATURES_FIELD_NUMBER: _ClassVar[int]
    ENCODER_OUTPUT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    CROSS_ATTENTION_MASK_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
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
    bad_words: _containers.RepeatedCompositeFieldContainer[TokenSequence]
    logit_bias: _containers.ScalarMap[int, float]
    guided_decoding_params: GuidedDecodingParams
    priority: float
    allotted_time_ms: int
    prompt: str
    stop: _containers.RepeatedScalarFieldContainer[str]
    add_special_tokens: bool
    truncate_prompt_tokens: int
    messages: _containers.RepeatedCompositeFieldContainer[_chat_pb2.ChatMessage]
    chat_options: _chat_pb2.ChatOptions
    tools: _containers.RepeatedCompositeFieldContainer[_chat_pb2.Tool]
    tool_choice: _chat_pb2.ToolChoice
    bad: _containers.RepeatedScalarFieldContainer[str]
    best_of: int
    session_params: SessionParams
    fit_max_tokens: bool
    truncation_side: str
    client_id: int
    label: str
    embedding_bias: _tensor_pb2.Tensor
    logits_post_processor_name: str
    position_ids: _containers.RepeatedScalarFieldContainer[int]
    pad_id: int
    return_all_generated_tokens: bool
    resume: _containers.RepeatedCompositeFieldContainer[SequenceSoFar]
    cache_salt: str
    kv_cache_retention_config: _cache_pb2.KvCacheRetentionConfig
    lora_config: _adapters_pb2.LoraConfig
    prompt_tuning_config: _adapters_pb2.PromptTuningConfig
    input_embeds: _tensor_pb2.Tensor
    external_draft_tokens_config: ExternalDraftTokensConfig
    media: _containers.RepeatedCompositeFieldContainer[_media_pb2.Media]
    multimodal_embedding: _containers.RepeatedCompositeFieldContainer[_media_pb2.EncoderOutput]
    multimodal_input: _media_pb2.MultimodalInput
    mrope_config: _media_pb2.MropeConfig
    encoder_input_token_ids: _containers.RepeatedScalarFieldContainer[int]
    encoder_input_features: _tensor_pb2.Tensor
    encoder_output_length: int
    cross_attention_mask: _tensor_pb2.Tensor
    tenant: Tenant
    def __init__(self, input_token_ids: _Optional[_Iterable[int]] = ..., max_tokens: _Optional[int] = ..., streaming: bool = ..., request_type: _Optional[_Union[RequestType, str]] = ..., context_phase_params: _Optional[_Union[ContextPhaseParams, _Mapping]] = ..., sampling_config: _Optional[_Union[SamplingConfig, _Mapping]] = ..., output_config: _Optional[_Union[OutputConfig, _Mapping]] = ..., end_id: _Optional[int] = ..., ignore_eos: bool = ..., stop_words: _Optional[_Iterable[_Union[TokenSequence, _Mapping]]] = ..., bad_words: _Optional[_Iterable[_Union[TokenSequence, _Mapping]]] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., guided_decoding_params: _Optional[_Union[GuidedDecodingParams, _Mapping]] = ..., priority: _Optional[float] = ..., allotted_time_ms: _Optional[int] = ..., prompt: _Optional[str] = ..., stop: _Optional[_Iterable[str]] = ..., add_special_tokens: bool = ..., truncate_prompt_tokens: _Optional[int] = ..., messages: _Optional[_Iterable[_Union[_chat_pb2.ChatMessage, _Mapping]]] = ..., chat_options: _Optional[_Union[_chat_pb2.ChatOptions, _Mapping]] = ..., tools: _Optional[_Iterable[_Union[_chat_pb2.Tool, _Mapping]]] = ..., tool_choice: _Optional[_Union[_chat_pb2.ToolChoice, _Mapping]] = ..., bad: _Optional[_Iterable[str]] = ..., best_of: _Optional[int] = ..., session_params: _Optional[_Union[SessionParams, _Mapping]] = ..., fit_max_tokens: bool = ..., truncation_side: _Optional[str] = ..., client_id: _Optional[int] = ..., label: _Optional[str] = ..., embedding_bias: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., logits_post_processor_name: _Optional[str] = ..., position_ids: _Optional[_Iterable[int]] = ..., pad_id: _Optional[int] = ..., return_all_generated_tokens: bool = ..., resume: _Optional[_Iterable[_Union[SequenceSoFar, _Mapping]]] = ..., cache_salt: _Optional[str] = ..., kv_cache_retention_config: _Optional[_Union[_cache_pb2.KvCacheRetentionConfig, _Mapping]] = ..., lora_config: _Optional[_Union[_adapters_pb2.LoraConfig, _Mapping]] = ..., prompt_tuning_config: _Optional[_Union[_adapters_pb2.PromptTuningConfig, _Mapping]] = ..., input_embeds: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., external_draft_tokens_config: _Optional[_Union[ExternalDraftTokensConfig, _Mapping]] = ..., media: _Optional[_Iterable[_Union[_media_pb2.Media, _Mapping]]] = ..., multimodal_embedding: _Optional[_Iterable[_Union[_media_pb2.EncoderOutput, _Mapping]]] = ..., multimodal_input: _Optional[_Union[_media_pb2.MultimodalInput, _Mapping]] = ..., mrope_config: _Optional[_Union[_media_pb2.MropeConfig, _Mapping]] = ..., encoder_input_token_ids: _Optional[_Iterable[int]] = ..., encoder_input_features: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., encoder_output_length: _Optional[int] = ..., cross_attention_mask: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., tenant: _Optional[_Union[Tenant, _Mapping]] = ...) -> None: ...

class Tenant(_message.Message):
    __slots__ = ("name", "weight")
    NAME_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    name: str
    weight: float
    def __init__(self, name: _Optional[str] = ..., weight: _Optional[float] = ...) -> None: ...

class ExternalDraftTokensConfig(_message.Message):
    __slots__ = ("tokens", "logits", "acceptance_threshold")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOGITS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTANCE_THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    logits: _tensor_pb2.Tensor
    acceptance_threshold: float
    def __init__(self, tokens: _Optional[_Iterable[int]] = ..., logits: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., acceptance_threshold: _Optional[float] = ...) -> None: ...

class SessionParams(_message.Message):
    __slots__ = ("id", "rid", "offset", "replace", "drop_previous_output")
    ID_FIELD_NUMBER: _ClassVar[int]
    RID_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    REPLACE_FIELD_NUMBER: _ClassVar[int]
    DROP_PREVIOUS_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    id: str
    rid: str
    offset: int
    replace: bool
    drop_previous_output: bool
    def __init__(self, id: _Optional[str] = ..., rid: _Optional[str] = ..., offset: _Optional[int] = ..., replace: bool = ..., drop_previous_output: bool = ...) -> None: ...

class OpenSessionRequest(_message.Message):
    __slots__ = ("session_id", "timeout_s")
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    timeout_s: float
    def __init__(self, session_id: _Optional[str] = ..., timeout_s: _Optional[float] = ...) -> None: ...

class OpenSessionResponse(_message.Message):
    __slots__ = ("session_id",)
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    def __init__(self, session_id: _Optional[str] = ...) -> None: ...

class CloseSessionRequest(_message.Message):
    __slots__ = ("session_id",)
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    session_id: str
    def __init__(self, session_id: _Optional[str] = ...) -> None: ...

class CloseSessionResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SequenceSoFar(_message.Message):
    __slots__ = ("output_token_ids", "has_ended", "cum_log_prob")
    OUTPUT_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    HAS_ENDED_FIELD_NUMBER: _ClassVar[int]
    CUM_LOG_PROB_FIELD_NUMBER: _ClassVar[int]
    output_token_ids: _containers.RepeatedScalarFieldContainer[int]
    has_ended: bool
    cum_log_prob: float
    def __init__(self, output_token_ids: _Optional[_Iterable[int]] = ..., has_ended: bool = ..., cum_log_prob: _Optional[float] = ...) -> None: ...

class TokenSequence(_message.Message):
    __slots__ = ("token_ids",)
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class SamplingConfig(_message.Message):
    __slots__ = ("temperature", "top_k", "top_p", "seed", "min_p", "top_p_decay", "top_p_min", "top_p_reset_ids", "min_tokens", "repetition_penalty", "presence_penalty", "frequency_penalty", "prompt_ignore_length", "no_repeat_ngram_size", "num_return_sequences", "beam_width", "beam_width_array", "beam_search_diversity_rate", "length_penalty", "early_stopping")
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    TOP_P_DECAY_FIELD_NUMBER: _ClassVar[int]
    TOP_P_MIN_FIELD_NUMBER: _ClassVar[int]
    TOP_P_RESET_IDS_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PROMPT_IGNORE_LENGTH_FIELD_NUMBER: _ClassVar[int]
    NO_REPEAT_NGRAM_SIZE_FIELD_NUMBER: _ClassVar[int]
    NUM_RETURN_SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    BEAM_WIDTH_FIELD_NUMBER: _ClassVar[int]
    BEAM_WIDTH_ARRAY_FIELD_NUMBER: _ClassVar[int]
    BEAM_SEARCH_DIVERSITY_RATE_FIELD_NUMBER: _ClassVar[int]
    LENGTH_PENALTY_FIELD_NUMBER: _ClassVar[int]
    EARLY_STOPPING_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_k: int
    top_p: float
    seed: int
    min_p: float
    top_p_decay: float
    top_p_min: float
    top_p_reset_ids: _containers.RepeatedScalarFieldContainer[int]
    min_tokens: int
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    prompt_ignore_length: int
    no_repeat_ngram_size: int
    num_return_sequences: int
    beam_width: int
    beam_width_array: _containers.RepeatedScalarFieldContainer[int]
    beam_search_diversity_rate: float
    length_penalty: float
    early_stopping: int
    def __init__(self, temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., seed: _Optional[int] = ..., min_p: _Optional[float] = ..., top_p_decay: _Optional[float] = ..., top_p_min: _Optional[float] = ..., top_p_reset_ids: _Optional[_Iterable[int]] = ..., min_tokens: _Optional[int] = ..., repetition_penalty: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., prompt_ignore_length: _Optional[int] = ..., no_repeat_ngram_size: _Optional[int] = ..., num_return_sequences: _Optional[int] = ..., beam_width: _Optional[int] = ..., beam_width_array: _Optional[_Iterable[int]] = ..., beam_search_diversity_rate: _Optional[float] = ..., length_penalty: _Optional[float] = ..., early_stopping: _Optional[int] = ...) -> None: ...

class GuidedDecodingParams(_message.Message):
    __slots__ = ("json_object", "json_schema", "regex", "ebnf", "lead_in")
    JSON_OBJECT_FIELD_NUMBER: _ClassVar[int]
    JSON_SCHEMA_FIELD_NUMBER: _ClassVar[int]
    REGEX_FIELD_NUMBER: _ClassVar[int]
    EBNF_FIELD_NUMBER: _ClassVar[int]
    LEAD_IN_FIELD_NUMBER: _ClassVar[int]
    json_object: bool
    json_schema: str
    regex: str
    ebnf: str
    lead_in: str
    def __init__(self, json_object: bool = ..., json_schema: _Optional[str] = ..., regex: _Optional[str] = ..., ebnf: _Optional[str] = ..., lead_in: _Optional[str] = ...) -> None: ...

class OutputConfig(_message.Message):
    __slots__ = ("return_log_probs", "return_perf_metrics", "top_log_probs", "prompt_top_log_probs", "prompt_log_probs_start", "log_prob_token_ids", "return_context_logits", "return_generation_logits", "additional_model_outputs", "include_input_in_output", "pooling", "return_encoder_output", "skip_special_tokens", "include_stop_str_in_output", "split_reasoning", "starts_text")
    RETURN_LOG_PROBS_FIELD_NUMBER: _ClassVar[int]
    RETURN_PERF_METRICS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOG_PROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOP_LOG_PROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOG_PROBS_START_FIELD_NUMBER: _ClassVar[int]
    LOG_PROB_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    RETURN_CONTEXT_LOGITS_FIELD_NUMBER: _ClassVar[int]
    RETURN_GENERATION_LOGITS_FIELD_NUMBER: _ClassVar[int]
    ADDITIONAL_MODEL_OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    INCLUDE_INPUT_IN_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    POOLING_FIELD_NUMBER: _ClassVar[int]
    RETURN_ENCODER_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    SKIP_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    INCLUDE_STOP_STR_IN_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    SPLIT_REASONING_FIELD_NUMBER: _ClassVar[int]
    STARTS_TEXT_FIELD_NUMBER: _ClassVar[int]
    return_log_probs: bool
    return_perf_metrics: bool
    top_log_probs: int
    prompt_top_log_probs: int
    prompt_log_probs_start: int
    log_prob_token_ids: _containers.RepeatedScalarFieldContainer[int]
    return_context_logits: bool
    return_generation_logits: bool
    additional_model_outputs: _containers.RepeatedCompositeFieldContainer[AdditionalModelOutput]
    include_input_in_output: bool
    pooling: Pooling
    return_encoder_output: bool
    skip_special_tokens: bool
    include_stop_str_in_output: bool
    split_reasoning: bool
    starts_text: bool
    def __init__(self, return_log_probs: bool = ..., return_perf_metrics: bool = ..., top_log_probs: _Optional[int] = ..., prompt_top_log_probs: _Optional[int] = ..., prompt_log_probs_start: _Optional[int] = ..., log_prob_token_ids: _Optional[_Iterable[int]] = ..., return_context_logits: bool = ..., return_generation_logits: bool = ..., additional_model_outputs: _Optional[_Iterable[_Union[AdditionalModelOutput, _Mapping]]] = ..., include_input_in_output: bool = ..., pooling: _Optional[_Union[Pooling, str]] = ..., return_encoder_output: bool = ..., skip_special_tokens: bool = ..., include_stop_str_in_output: bool = ..., split_reasoning: bool = ..., starts_text: bool = ...) -> None: ...

class AdditionalModelOutput(_message.Message):
    __slots__ = ("name", "gather_context")
    NAME_FIELD_NUMBER: _ClassVar[int]
    GATHER_CONTEXT_FIELD_NUMBER: _ClassVar[int]
    name: str
    gather_context: bool
    def __init__(self, name: _Optional[str] = ..., gather_context: bool = ...) -> None: ...

class ContextPhaseParams(_message.Message):
    __slots__ = ("first_gen_tokens", "first_gen_log_probs", "req_id", "opaque_state", "first_gen_log_prob_details", "first_gen_scores", "first_gen_logits", "first_gen_hidden_state", "disagg_id", "disagg_info_endpoint", "ctx_dp_rank", "draft_tokens", "multimodal_input", "mrope_config")
    FIRST_GEN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FIRST_GEN_LOG_PROBS_FIELD_NUMBER: _ClassVar[int]
    REQ_ID_FIELD_NUMBER: _ClassVar[int]
    OPAQUE_STATE_FIELD_NUMBER: _ClassVar[int]
    FIRST_GEN_LOG_PROB_DETAILS_FIELD_NUMBER: _ClassVar[int]
    FIRST_GEN_SCORES_FIELD_NUMBER: _ClassVar[int]
    FIRST_GEN_LOGITS_FIELD_NUMBER: _ClassVar[int]
    FIRST_GEN_HIDDEN_STATE_FIELD_NUMBER: _ClassVar[int]
    DISAGG_ID_FIELD_NUMBER: _ClassVar[int]
    DISAGG_INFO_ENDPOINT_FIELD_NUMBER: _ClassVar[int]
    CTX_DP_RANK_FIELD_NUMBER: _ClassVar[int]
    DRAFT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MULTIMODAL_INPUT_FIELD_NUMBER: _ClassVar[int]
    MROPE_CONFIG_FIELD_NUMBER: _ClassVar[int]
    first_gen_tokens: _containers.RepeatedScalarFieldContainer[int]
    first_gen_log_probs: _containers.RepeatedScalarFieldContainer[float]
    req_id: int
    opaque_state: bytes
    first_gen_log_prob_details: _containers.RepeatedCompositeFieldContainer[LogProbDetails]
    first_gen_scores: _containers.RepeatedScalarFieldContainer[float]
    first_gen_logits: _tensor_pb2.Tensor
    first_gen_hidden_state: _tensor_pb2.Tensor
    disagg_id: int
    disagg_info_endpoint: str
    ctx_dp_rank: int
    draft_tokens: _containers.RepeatedScalarFieldContainer[int]
    multimodal_input: _media_pb2.MultimodalInput
    mrope_config: _media_pb2.MropeConfig
    def __init__(self, first_gen_tokens: _Optional[_Iterable[int]] = ..., first_gen_log_probs: _Optional[_Iterable[float]] = ..., req_id: _Optional[int] = ..., opaque_state: _Optional[bytes] = ..., first_gen_log_prob_details: _Optional[_Iterable[_Union[LogProbDetails, _Mapping]]] = ..., first_gen_scores: _Optional[_Iterable[float]] = ..., first_gen_logits: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., first_gen_hidden_state: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., disagg_id: _Optional[int] = ..., disagg_info_endpoint: _Optional[str] = ..., ctx_dp_rank: _Optional[int] = ..., draft_tokens: _Optional[_Iterable[int]] = ..., multimodal_input: _Optional[_Union[_media_pb2.MultimodalInput, _Mapping]] = ..., mrope_config: _Optional[_Union[_media_pb2.MropeConfig, _Mapping]] = ...) -> None: ...

class Response(_message.Message):
    __slots__ = ("request_id", "result", "error", "client_id")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    CLIENT_ID_FIELD_NUMBER: _ClassVar[int]
    request_id: int
    result: Result
    error: Error
    client_id: int
    def __init__(self, request_id: _Optional[int] = ..., result: _Optional[_Union[Result, _Mapping]] = ..., error: _Optional[_Union[Error, _Mapping]] = ..., client_id: _Optional[int] = ...) -> None: ...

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
    __slots__ = ("output_token_ids", "output_offset", "text", "sequence_index", "is_sequence_final", "is_final", "finish_reason", "stop_reason", "log_probs", "cum_log_prob", "usage", "cached_tokens", "context_phase_params", "perf_metrics", "log_prob_details", "generation_logits", "generation_hidden_states", "beam_score", "tool_calls", "decoding_iter", "avg_decoded_tokens_per_iter", "num_draft_tokens", "num_accepted_draft_tokens", "reasoning", "tool_call_deltas", "prompt_token_ids", "prompt_log_probs", "prompt_log_prob_details", "context_logits", "context_hidden_states", "pooled_hidden_state", "encoder_output")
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
    LOG_PROB_DETAILS_FIELD_NUMBER: _ClassVar[int]
    GENERATION_LOGITS_FIELD_NUMBER: _ClassVar[int]
    GENERATION_HIDDEN_STATES_FIELD_NUMBER: _ClassVar[int]
    BEAM_SCORE_FIELD_NUMBER: _ClassVar[int]
    TOOL_CALLS_FIELD_NUMBER: _ClassVar[int]
    DECODING_ITER_FIELD_NUMBER: _ClassVar[int]
    AVG_DECODED_TOKENS_PER_ITER_FIELD_NUMBER: _ClassVar[int]
    NUM_DRAFT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    NUM_ACCEPTED_DRAFT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    REASONING_FIELD_NUMBER: _ClassVar[int]
    TOOL_CALL_DELTAS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOG_PROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOG_PROB_DETAILS_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_LOGITS_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_HIDDEN_STATES_FIELD_NUMBER: _ClassVar[int]
    POOLED_HIDDEN_STATE_FIELD_NUMBER: _ClassVar[int]
    ENCODER_OUTPUT_FIELD_NUMBER: _ClassVar[int]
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
    log_prob_details: _containers.RepeatedCompositeFieldContainer[LogProbDetails]
    generation_logits: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Tensor]
    generation_hidden_states: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Tensor]
    beam_score: float
    tool_calls: _containers.RepeatedCompositeFieldContainer[_chat_pb2.ToolCall]
    decoding_iter: int
    avg_decoded_tokens_per_iter: float
    num_draft_tokens: int
    num_accepted_draft_tokens: int
    reasoning: str
    tool_call_deltas: _containers.RepeatedCompositeFieldContainer[_chat_pb2.ToolCallDelta]
    prompt_token_ids: _containers.RepeatedScalarFieldContainer[int]
    prompt_log_probs: _containers.RepeatedScalarFieldContainer[float]
    prompt_log_prob_details: _containers.RepeatedCompositeFieldContainer[LogProbDetails]
    context_logits: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Tensor]
    context_hidden_states: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Tensor]
    pooled_hidden_state: _containers.RepeatedScalarFieldContainer[float]
    encoder_output: _containers.RepeatedCompositeFieldContainer[_media_pb2.EncoderOutput]
    def __init__(self, output_token_ids: _Optional[_Iterable[int]] = ..., output_offset: _Optional[int] = ..., text: _Optional[str] = ..., sequence_index: _Optional[int] = ..., is_sequence_final: bool = ..., is_final: bool = ..., finish_reason: _Optional[_Union[FinishReason, str]] = ..., stop_reason: _Optional[_Union[StopReason, _Mapping]] = ..., log_probs: _Optional[_Iterable[float]] = ..., cum_log_prob: _Optional[float] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ..., cached_tokens: _Optional[int] = ..., context_phase_params: _Optional[_Union[ContextPhaseParams, _Mapping]] = ..., perf_metrics: _Optional[_Union[PerfMetrics, _Mapping]] = ..., log_prob_details: _Optional[_Iterable[_Union[LogProbDetails, _Mapping]]] = ..., generation_logits: _Optional[_Iterable[_Union[_tensor_pb2.Tensor, _Mapping]]] = ..., generation_hidden_states: _Optional[_Iterable[_Union[_tensor_pb2.Tensor, _Mapping]]] = ..., beam_score: _Optional[float] = ..., tool_calls: _Optional[_Iterable[_Union[_chat_pb2.ToolCall, _Mapping]]] = ..., decoding_iter: _Optional[int] = ..., avg_decoded_tokens_per_iter: _Optional[float] = ..., num_draft_tokens: _Optional[int] = ..., num_accepted_draft_tokens: _Optional[int] = ..., reasoning: _Optional[str] = ..., tool_call_deltas: _Optional[_Iterable[_Union[_chat_pb2.ToolCallDelta, _Mapping]]] = ..., prompt_token_ids: _Optional[_Iterable[int]] = ..., prompt_log_probs: _Optional[_Iterable[float]] = ..., prompt_log_prob_details: _Optional[_Iterable[_Union[LogProbDetails, _Mapping]]] = ..., context_logits: _Optional[_Iterable[_Union[_tensor_pb2.Tensor, _Mapping]]] = ..., context_hidden_states: _Optional[_Iterable[_Union[_tensor_pb2.Tensor, _Mapping]]] = ..., pooled_hidden_state: _Optional[_Iterable[float]] = ..., encoder_output: _Optional[_Iterable[_Union[_media_pb2.EncoderOutput, _Mapping]]] = ...) -> None: ...

class LogProbDetails(_message.Message):
    __slots__ = ("rank", "top_token_ids", "top_log_probs", "named_log_probs")
    RANK_FIELD_NUMBER: _ClassVar[int]
    TOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOG_PROBS_FIELD_NUMBER: _ClassVar[int]
    NAMED_LOG_PROBS_FIELD_NUMBER: _ClassVar[int]
    rank: int
    top_token_ids: _containers.RepeatedScalarFieldContainer[int]
    top_log_probs: _containers.RepeatedScalarFieldContainer[float]
    named_log_probs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, rank: _Optional[int] = ..., top_token_ids: _Optional[_Iterable[int]] = ..., top_log_probs: _Optional[_Iterable[float]] = ..., named_log_probs: _Optional[_Iterable[float]] = ...) -> None: ...

class StopReason(_message.Message):
    __slots__ = ("tokens", "text")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    tokens: TokenSequence
    text: str
    def __init__(self, tokens: _Optional[_Union[TokenSequence, _Mapping]] = ..., text: _Optional[str] = ...) -> None: ...

class Usage(_message.Message):
    __slots__ = ("prompt_tokens", "completion_tokens", "total_tokens", "reasoning_tokens")
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    COMPLETION_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    REASONING_TOKENS_FIELD_NUMBER: _ClassVar[int]
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    reasoning_tokens: int
    def __init__(self, prompt_tokens: _Optional[int] = ..., completion_tokens: _Optional[int] = ..., total_tokens: _Optional[int] = ..., reasoning_tokens: _Optional[int] = ...) -> None: ...

class PerfMetrics(_message.Message):
    __slots__ = ("context_server", "generation_server", "transport", "kv_cache_size", "arrival_time", "first_scheduled_time", "first_token_time", "kv_cache_transfer_start", "kv_cache_transfer_end", "last_token_time", "num_allocated_blocks", "num_reused_blocks", "num_missed_blocks", "kv_cache_hit_rate", "num_recomputed_prompt_tokens", "num_preemptions", "migrations", "num_blocks_from_host", "num_blocks_from_disk", "total_draft_tokens", "total_accepted_draft_tokens", "first_iter", "last_iter")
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
    MIGRATIONS_FIELD_NUMBER: _ClassVar[int]
    NUM_BLOCKS_FROM_HOST_FIELD_NUMBER: _ClassVar[int]
    NUM_BLOCKS_FROM_DISK_FIELD_NUMBER: _ClassVar[int]
    TOTAL_DRAFT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_ACCEPTED_DRAFT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FIRST_ITER_FIELD_NUMBER: _ClassVar[int]
    LAST_ITER_FIELD_NUMBER: _ClassVar[int]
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
    migrations: int
    num_blocks_from_host: int
    num_blocks_from_disk: int
    total_draft_tokens: int
    total_accepted_draft_tokens: int
    first_iter: int
    last_iter: int
    def __init__(self, context_server: _Optional[str] = ..., generation_server: _Optional[str] = ..., transport: _Optional[str] = ..., kv_cache_size: _Optional[int] = ..., arrival_time: _Optional[float] = ..., first_scheduled_time: _Optional[float] = ..., first_token_time: _Optional[float] = ..., kv_cache_transfer_start: _Optional[float] = ..., kv_cache_transfer_end: _Optional[float] = ..., last_token_time: _Optional[float] = ..., num_allocated_blocks: _Optional[int] = ..., num_reused_blocks: _Optional[int] = ..., num_missed_blocks: _Optional[int] = ..., kv_cache_hit_rate: _Optional[float] = ..., num_recomputed_prompt_tokens: _Optional[int] = ..., num_preemptions: _Optional[int] = ..., migrations: _Optional[int] = ..., num_blocks_from_host: _Optional[int] = ..., num_blocks_from_disk: _Optional[int] = ..., total_draft_tokens: _Optional[int] = ..., total_accepted_draft_tokens: _Optional[int] = ..., first_iter: _Optional[int] = ..., last_iter: _Optional[int] = ...) -> None: ...

class ModelInfo(_message.Message):
    __slots__ = ("name", "vocab_size", "max_seq_len", "eos_token_ids", "default_sampling_config", "hidden_size", "max_beam_width", "logits_post_processor_names", "adapter_limits", "adapter_names", "media", "default_pooling", "why_no_default_pooling", "lacks_head", "why_no_images", "suppressed_ids")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_SEQ_LEN_FIELD_NUMBER: _ClassVar[int]
    EOS_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_SAMPLING_CONFIG_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_BEAM_WIDTH_FIELD_NUMBER: _ClassVar[int]
    LOGITS_POST_PROCESSOR_NAMES_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_LIMITS_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_NAMES_FIELD_NUMBER: _ClassVar[int]
    MEDIA_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_POOLING_FIELD_NUMBER: _ClassVar[int]
    WHY_NO_DEFAULT_POOLING_FIELD_NUMBER: _ClassVar[int]
    LACKS_HEAD_FIELD_NUMBER: _ClassVar[int]
    WHY_NO_IMAGES_FIELD_NUMBER: _ClassVar[int]
    SUPPRESSED_IDS_FIELD_NUMBER: _ClassVar[int]
    name: str
    vocab_size: int
    max_seq_len: int
    eos_token_ids: _containers.RepeatedScalarFieldContainer[int]
    default_sampling_config: SamplingConfig
    hidden_size: int
    max_beam_width: int
    logits_post_processor_names: _containers.RepeatedScalarFieldContainer[str]
    adapter_limits: _adapters_pb2.AdapterLimits
    adapter_names: _containers.RepeatedScalarFieldContainer[str]
    media: _media_pb2.MediaInfo
    default_pooling: Pooling
    why_no_default_pooling: str
    lacks_head: bool
    why_no_images: str
    suppressed_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., vocab_size: _Optional[int] = ..., max_seq_len: _Optional[int] = ..., eos_token_ids: _Optional[_Iterable[int]] = ..., default_sampling_config: _Optional[_Union[SamplingConfig, _Mapping]] = ..., hidden_size: _Optional[int] = ..., max_beam_width: _Optional[int] = ..., logits_post_processor_names: _Optional[_Iterable[str]] = ..., adapter_limits: _Optional[_Union[_adapters_pb2.AdapterLimits, _Mapping]] = ..., adapter_names: _Optional[_Iterable[str]] = ..., media: _Optional[_Union[_media_pb2.MediaInfo, _Mapping]] = ..., default_pooling: _Optional[_Union[Pooling, str]] = ..., why_no_default_pooling: _Optional[str] = ..., lacks_head: bool = ..., why_no_images: _Optional[str] = ..., suppressed_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class GetModelInfoRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class EmbedRequest(_message.Message):
    __slots__ = ("inputs", "pooling", "normalize", "dimensions", "add_special_tokens", "truncate_prompt_tokens", "priority", "cache_salt", "lora_config", "truncation_side")
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    POOLING_FIELD_NUMBER: _ClassVar[int]
    NORMALIZE_FIELD_NUMBER: _ClassVar[int]
    DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
    ADD_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TRUNCATE_PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    LORA_CONFIG_FIELD_NUMBER: _ClassVar[int]
    TRUNCATION_SIDE_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[EmbedInput]
    pooling: Pooling
    normalize: bool
    dimensions: int
    add_special_tokens: bool
    truncate_prompt_tokens: int
    priority: float
    cache_salt: str
    lora_config: _adapters_pb2.LoraConfig
    truncation_side: str
    def __init__(self, inputs: _Optional[_Iterable[_Union[EmbedInput, _Mapping]]] = ..., pooling: _Optional[_Union[Pooling, str]] = ..., normalize: bool = ..., dimensions: _Optional[int] = ..., add_special_tokens: bool = ..., truncate_prompt_tokens: _Optional[int] = ..., priority: _Optional[float] = ..., cache_salt: _Optional[str] = ..., lora_config: _Optional[_Union[_adapters_pb2.LoraConfig, _Mapping]] = ..., truncation_side: _Optional[str] = ...) -> None: ...

class EmbedInput(_message.Message):
    __slots__ = ("input_token_ids", "prompt")
    INPUT_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    input_token_ids: _containers.RepeatedScalarFieldContainer[int]
    prompt: str
    def __init__(self, input_token_ids: _Optional[_Iterable[int]] = ..., prompt: _Optional[str] = ...) -> None: ...

class EmbedResponse(_message.Message):
    __slots__ = ("embeddings", "usage")
    EMBEDDINGS_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    embeddings: _containers.RepeatedCompositeFieldContainer[Embedding]
    usage: Usage
    def __init__(self, embeddings: _Optional[_Iterable[_Union[Embedding, _Mapping]]] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ...) -> None: ...

class Embedding(_message.Message):
    __slots__ = ("values",)
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, values: _Optional[_Iterable[float]] = ...) -> None: ...

class AbortRequest(_message.Message):
    __slots__ = ("request_id", "client_id", "label")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    CLIENT_ID_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    request_id: int
    client_id: int
    label: str
    def __init__(self, request_id: _Optional[int] = ..., client_id: _Optional[int] = ..., label: _Optional[str] = ...) -> None: ...

class AbortResponse(_message.Message):
    __slots__ = ("num_aborted",)
    NUM_ABORTED_FIELD_NUMBER: _ClassVar[int]
    num_aborted: int
    def __init__(self, num_aborted: _Optional[int] = ...) -> None: ...

class TokenizeRequest(_message.Message):
    __slots__ = ("prompt", "messages", "chat_options", "tools", "add_special_tokens")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    CHAT_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    TOOLS_FIELD_NUMBER: _ClassVar[int]
    ADD_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    prompt: str
    messages: _containers.RepeatedCompositeFieldContainer[_chat_pb2.ChatMessage]
    chat_options: _chat_pb2.ChatOptions
    tools: _containers.RepeatedCompositeFieldContainer[_chat_pb2.Tool]
    add_special_tokens: bool
    def __init__(self, prompt: _Optional[str] = ..., messages: _Optional[_Iterable[_Union[_chat_pb2.ChatMessage, _Mapping]]] = ..., chat_options: _Optional[_Union[_chat_pb2.ChatOptions, _Mapping]] = ..., tools: _Optional[_Iterable[_Union[_chat_pb2.Tool, _Mapping]]] = ..., add_special_tokens: bool = ...) -> None: ...

class TokenizeResponse(_message.Message):
    __slots__ = ("token_ids",)
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class DetokenizeRequest(_message.Message):
    __slots__ = ("token_ids",)
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class DetokenizeResponse(_message.Message):
    __slots__ = ("text",)
    TEXT_FIELD_NUMBER: _ClassVar[int]
    text: str
    def __init__(self, text: _Optional[str] = ...) -> None: ...
