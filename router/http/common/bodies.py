"""The JSON bodies of the completion routes. Ranges are checked later, on the `Request`."""

from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from ....core.config.limits import MAX_MESSAGES, MAX_PROMPTS, MAX_RETENTION_RANGES, MAX_WORDS
from .parsing import ApiModel, ClosedModel, Int32, Json, List, TokenIds, Uint32, Uint64

MAX_CONTENT_PARTS = 1_000

Prompts = str | TokenIds | Annotated[List[str | TokenIds], Field(max_length=MAX_PROMPTS)]
TruncationSide = Literal["left", "right"]
Words = Field(max_length=MAX_WORDS)


class StreamOptions(ApiModel):
    include_usage: bool | None = None


class DisaggregatedParams(ApiModel):
    request_type: Literal[
        "context_only", "generation_only", "context_and_generation", "encoder_only"
    ]
    first_gen_tokens: TokenIds | None = None
    draft_tokens: TokenIds | None = None
    ctx_request_id: Uint64 | None = None
    encoded_opaque_state: str | None = None
    encoded_first_gen_outputs: str | None = None
    ctx_dp_rank: Int32 | None = None
    disagg_id: Uint64 | None = None
    disagg_info_endpoint: str | None = None


class TokenRange(ClosedModel):
    token_start: Int32 | None = None
    token_end: Int32 | None = None
    priority: Int32 | None = None
    duration_ms: Uint32 | None = None


class RetentionConfig(ClosedModel):
    token_range_retention_configs: (
        Annotated[List[TokenRange], Field(max_length=MAX_RETENTION_RANGES)] | None
    ) = None
    decode_retention_priority: Int32 | None = None
    decode_duration_ms: Uint32 | None = None


class EncodedTensor(ClosedModel):
    dtype: str = "float32"
    shape: List[Int32]
    data: str  # base64


Matrix = EncodedTensor | List[List[float]]


class LoraBody(ClosedModel):
    task_id: Uint64 | None = None
    name: str | None = None
    weights: Matrix | None = None
    config: EncodedTensor | List[List[Int32]] | None = None


class PromptTuningBody(ClosedModel):
    embedding_table: Matrix


class ExternalDraftBody(ClosedModel):
    tokens: TokenIds
    logits: Matrix | None = None
    acceptance_threshold: float | None = None


class GridBody(ClosedModel):
    rows: Int32
    columns: Int32


class EncoderOutputBody(ClosedModel):
    embedding: Matrix
    grid: GridBody | None = None


class TensorFields(ApiModel):
    lora_config: LoraBody | None = None
    prompt_tuning_config: PromptTuningBody | None = None
    external_draft_tokens_config: ExternalDraftBody | None = None
    multimodal_embedding: List[EncoderOutputBody] | None = None
    encoder_input_token_ids: TokenIds | None = None
    encoder_input_features: Matrix | None = None
    encoder_output_length: Int32 | None = None
    cross_attention_mask: Matrix | None = None

    @property
    def has_encoder_input(self) -> bool:
        given = self.encoder_input_token_ids, self.encoder_input_features
        return any((*given, self.multimodal_embedding))


class JsonSchema(ApiModel):
    definition: Json | None = Field(None, alias="schema")


class ResponseFormat(ApiModel):
    type: Literal["text", "json", "json_object", "json_schema", "regex", "ebnf"]
    json_schema: JsonSchema | None = None
    definition: Json | None = Field(default=None, alias="schema")  # where other servers have it
    regex: str | None = None
    ebnf: str | None = None


class Generation(ApiModel):
    """The fields that every generating route takes."""

    temperature: float | None = None
    top_k: Int32 | None = None
    top_p: float | None = None
    min_p: float | None = None
    top_p_decay: float | None = None
    top_p_min: float | None = None
    top_p_reset_ids: Int32 | TokenIds | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    min_tokens: Int32 | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    prompt_ignore_length: Int32 | None = None
    no_repeat_ngram_size: Int32 | None = None

    n: Int32 | None = None
    num_return_sequences: Int32 | None = None
    best_of: Int32 | None = None
    use_beam_search: bool | None = None
    beam_width: Int32 | None = None
    beam_width_array: List[Int32] | None = None
    beam_search_diversity_rate: float | None = None
    length_penalty: float | None = None
    early_stopping: bool | Int32 | Literal["never"] | None = None

    stop: str | List[str] | None = None
    stop_token_ids: Annotated[TokenIds, Words] | None = None
    stop_words: Annotated[List[TokenIds], Words] | None = None
    bad_words: Annotated[List[str | TokenIds], Words] | None = None
    bad_token_ids: Annotated[TokenIds, Words] | None = None
    end_id: Int32 | None = None
    pad_id: Int32 | None = None
    ignore_eos: bool | None = None
    logit_bias: dict[str, float] | None = None
    embedding_bias: List[float] | None = None
    logits_post_processor_name: str | None = None
    position_ids: List[Int32] | None = None

    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Int32 | None = None
    truncation_side: TruncationSide | None = None
    prompt_logprobs: Int32 | None = None
    logprob_token_ids: TokenIds | None = None
    priority: float | None = None
    allotted_time_ms: Uint32 | None = None


class Body(Generation, TensorFields):
    """The fields that completions and chat completions share."""

    model: str | None = None
    max_tokens: Int32 | None = None
    max_completion_tokens: Int32 | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    client_id: Uint64 | None = None
    rid: str | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    detokenize: bool | None = None
    return_perf_metrics: bool | None = None
    return_context_logits: bool | None = None
    return_generation_logits: bool | None = None
    return_hidden_states: bool | None = None
    return_encoder_output: bool | None = None
    return_all_generated_tokens: bool | None = None
    disaggregated_params: DisaggregatedParams | None = None
    cache_salt: str | None = None
    kv_cache_retention_config: RetentionConfig | None = None


class CompletionBody(Body):
    prompt: Prompts | None = None
    input_embeds: Matrix | None = None
    logprobs: Int32 | Literal[False] | None = None
    echo: bool | None = None


class ImageUrl(ApiModel):
    url: str
    detail: Literal["auto", "low", "high", "original"] | None = None


class ContentPart(ApiModel):
    type: str
    text: str | None = None
    image_url: ImageUrl | str | None = None


class FunctionCall(ApiModel):
    name: str
    arguments: str | Json | None = None


class CustomCall(ApiModel):
    name: str
    input: str


class ToolCall(ApiModel):
    id: str | None = None
    function: FunctionCall | None = None
    custom: CustomCall | None = None


class Message(ApiModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Annotated[List[ContentPart], Field(max_length=MAX_CONTENT_PARTS)] | None = None
    tool_calls: List[ToolCall] | None = None
    function_call: FunctionCall | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class Function(ApiModel):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(ApiModel):
    type: Literal["function"]
    function: Function


Messages = Annotated[List[Message], Field(min_length=1, max_length=MAX_MESSAGES)]


class ReasoningOptions(ApiModel):
    effort: str | None = Field(None, validation_alias=AliasChoices("effort", "reasoning_effort"))
    enabled: bool | None = Field(None, validation_alias=AliasChoices("enabled", "enable"))
    exclude: bool | None = None


class ThinkingOptions(ApiModel):
    type: Literal["enabled", "adaptive", "disabled"] | None = None
    effort: str | None = None


class Conversation(ApiModel):
    """The fields that shape a chat's prompt, besides its messages."""

    tools: List[Tool] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    reasoning: ReasoningOptions | None = None
    thinking: ThinkingOptions | None = None


class ChatBody(Body, Conversation):
    messages: Messages
    prompt_token_ids: TokenIds | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool | None = None
    top_logprobs: Int32 | None = None
    include_reasoning: bool | None = None
    separate_reasoning: bool | None = None
