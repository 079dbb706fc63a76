"""Translating the bodies of OpenAI's completion routes into `Request`s."""

import json

from splitserve.v1.inference_pb2 import GuidedDecodingParams, OutputConfig, Request

from ....core.protocol.checks import refuse_beside
from ....core.protocol.requests import (
    HIDDEN_STATES,
    is_encoder_only,
    is_generation_only,
    reads_prompt,
)
from ....core.utils.errors import invalid
from ...registry.served_model import ServedModel
from ...text.chat import thinking_switches
from ..common.bodies import Body, ChatBody, CompletionBody, Conversation, JsonSchema, ResponseFormat
from ..common.extra_fields import check_extra_fields, log_ignored, refuse_if_set, refuse_unsupported
from ..common.generation import (
    adapter_named,
    add_tensors,
    base_request,
    generation_names,
    retention_config,
    with_prompts,
)
from ..common.parsing import required
from ..handoff.tensorrt_llm import PHASE_NAMES, set_phase
from .conversation import add_conversation, add_images, add_tool_choice, add_tools, image_names

_COMPLETION_MAX_TOKENS = 16  # OpenAI's default
_OUTPUT_FIELDS = (
    "return_perf_metrics",
    "return_context_logits",
    "return_generation_logits",
    "return_encoder_output",
)


def completion_requests(body: CompletionBody, model: ServedModel) -> list[Request]:
    request = _common_request(body, model)
    if not request.HasField("max_tokens"):
        request.max_tokens = _COMPLETION_MAX_TOKENS
    config = request.output_config
    if body.logprobs is not None and body.logprobs is not False:
        config.top_log_probs = body.logprobs
    if body.echo:
        config.include_input_in_output = True
        if config.HasField("top_log_probs") or config.log_prob_token_ids:
            config.prompt_top_log_probs = max(config.prompt_top_log_probs, config.top_log_probs)
        if is_generation_only(request) and reads_prompt(config):
            other = "logprobs in a generation-only request, which scores no prompt"
            raise invalid("echo", f"cannot be used with {other}")
    needs_none = body.input_embeds or body.has_encoder_input
    if body.prompt is None and body.input_embeds is None and not needs_none:
        raise invalid("prompt", "is required")
    requests = with_prompts(request, (body.prompt or None) if needs_none else body.prompt)
    if len(requests) > 1:
        refuse_beside(
            "a list of prompts",
            disaggregated_params=body.disaggregated_params,
            position_ids=body.position_ids,
        )
    return requests


def chat_request(body: ChatBody, model: ServedModel) -> Request:
    request = _common_request(body, model)
    if body.logprobs:
        request.output_config.top_log_probs = body.top_logprobs or 0
    elif body.top_logprobs:
        raise invalid("top_logprobs", "needs logprobs: true")
    if body.prompt_token_ids is None:
        add_conversation(request, body.messages, body)
    else:
        request.input_token_ids.extend(body.prompt_token_ids)
        add_tools(request, body)
        add_images(request, body.messages)
        request.output_config.split_reasoning = True
        request.output_config.starts_text = not body.continue_final_message
    if body.separate_reasoning is False:
        request.output_config.split_reasoning = False
    add_tool_choice(request, body)
    return request


def http_names(body: Body) -> dict[str, str]:
    """What this body calls the `Request` fields that errors name."""
    prompt, top = "prompt", "logprobs"
    if isinstance(body, ChatBody):
        prompt = "messages" if body.prompt_token_ids is None else "prompt_token_ids"
        top = "top_logprobs"
    names = generation_names(body) | PHASE_NAMES
    names |= {"input_token_ids": prompt, "prompt": prompt, "top_log_probs": top, "label": "rid"}
    names |= {field.name: "response_format" for field in GuidedDecodingParams.DESCRIPTOR.fields}
    names["include_input_in_output"] = "echo"
    if body.prompt_logprobs is None:  # they come from `echo`
        names["prompt_top_log_probs"] = top
    if isinstance(body, ChatBody):
        names |= image_names(body.messages)
    if body.max_completion_tokens is not None:
        names["max_tokens"] = "max_completion_tokens"
    return names


def _common_request(body: Body, model: ServedModel) -> Request:
    adapter = adapter_named(body.model, model)
    check_extra_fields(body)
    if body.stream_options is not None:
        log_ignored(body.stream_options)
    request = base_request(body, model)
    limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    request.MergeFrom(
        Request(
            max_tokens=limit,
            streaming=bool(body.stream),
            label=body.rid,
            lora_config=adapter,
            output_config=OutputConfig(**body.given(*_OUTPUT_FIELDS)),
            guided_decoding_params=body.response_format and _guided_decoding(body.response_format),
            kv_cache_retention_config=retention_config(body.kv_cache_retention_config),
            **body.given("client_id", "return_all_generated_tokens", "cache_salt"),
        )
    )
    add_tensors(request, body, body.input_embeds if isinstance(body, CompletionBody) else None)
    if body.return_hidden_states:
        request.output_config.additional_model_outputs.add(name=HIDDEN_STATES, gather_context=True)
    if body.disaggregated_params is not None:
        set_phase(request, body.disaggregated_params)
    if request.streaming and (body.return_encoder_output or is_encoder_only(request)):
        raise invalid("stream", "cannot be used when the encoder's output is returned")
    return request


def _guided_decoding(form: ResponseFormat) -> GuidedDecodingParams | None:
    if form.type == "text":
        return None
    if form.type == "json_object":
        return GuidedDecodingParams(json_object=True)
    if form.type == "json_schema":
        schema = form.json_schema and form.json_schema.definition
        required("response_format.json_schema.schema", schema)
        return GuidedDecodingParams(json_schema=json.dumps(schema))
    required(f"response_format.{form.type}", getattr(form, form.type, None))
    return GuidedDecodingParams(**form.given(form.type))


def fold_aliases(body: Body) -> None:
    if body.detokenize is False:  # TensorRT-LLM's way to ask for them
        body.return_token_ids = True
    if (form := body.response_format) and form.type.startswith("json"):
        if form.definition is not None and form.json_schema is None:
            form.type, form.json_schema = "json_schema", JsonSchema(schema=form.definition)
        elif form.type == "json":
            form.type = "json_schema"
    if isinstance(body, ChatBody):
        fold_reasoning_options(body)
        if body.reasoning and body.reasoning.exclude:
            body.include_reasoning = False


def fold_reasoning_options(body: Conversation) -> None:
    """Map other servers' reasoning options onto `reasoning_effort`. Template kwargs win."""
    refuse_if_set(body, "task")  # SGLang's, which asks for a label in place of any reasoning
    effort = is_on = None
    if (reasoning := body.reasoning) is not None:  # SGLang's and OpenRouter's
        refuse_unsupported(reasoning, "reasoning.")
        effort, is_on = reasoning.effort, reasoning.enabled
    if (thinking := body.thinking) is not None:  # TensorRT-LLM's, Kimi's and DeepSeek's
        refuse_if_set(thinking, "budget_tokens", path="thinking.")
        effort, is_on = thinking.effort or effort, thinking.type != "disabled"
    if effort is not None:
        body.reasoning_effort = effort
    if is_on is not None and effort != "none":
        body.chat_template_kwargs = thinking_switches(is_on) | (body.chat_template_kwargs or {})
