"""HTTP bodies into the `Request` that every front end shares."""

import base64
from typing import Any

from grpc import StatusCode

from splitserve.v1.inference_pb2 import OutputConfig, Request, SamplingConfig, TokenSequence

from ...core.errors import RequestError, invalid
from ...core.requests import PARAMS
from ..membership import ServedModel
from .bodies import Body, ChatBody, CompletionBody, DisaggregatedParams, Message
from .extra_fields import log_ignored, refuse_unsupported

_COMPLETION_MAX_TOKENS = 16  # OpenAI's default


def completion_request(body: CompletionBody, model: ServedModel) -> Request:
    request = _common_request(body, model)
    if not request.HasField("max_tokens"):
        request.max_tokens = _COMPLETION_MAX_TOKENS
    prompt: Any = body.prompt
    if prompt and not isinstance(prompt, str) and not isinstance(prompt[0], int):
        if len(prompt) > 1:
            raise invalid("prompt", f"is a list of {len(prompt)} prompts, and the limit is 1")
        prompt = prompt[0]
    if isinstance(prompt, str):
        request.prompt = prompt
    else:
        request.input_token_ids.extend(prompt)
    return request


def chat_request(body: ChatBody, model: ServedModel) -> Request:
    request = _common_request(body, model)
    if body.prompt_token_ids is not None:
        request.input_token_ids.extend(body.prompt_token_ids)
        return request
    continues = bool(body.continue_final_message)
    if continues and body.add_generation_prompt:
        raise invalid("continue_final_message", "cannot be used with add_generation_prompt")
    request.prompt = model.tokenizer.render_chat(
        [_plain_message(m, f"messages[{i}].") for i, m in enumerate(body.messages)],
        add_generation_prompt=not continues and body.add_generation_prompt is not False,
        continue_final_message=continues,
        variables=body.chat_template_kwargs or {},
    )
    request.add_special_tokens = bool(body.add_special_tokens)  # the template has put them in
    return request


def http_names(body: Body) -> dict[str, str]:
    """What this body calls the `Request` fields that errors name."""
    prompt = "prompt"
    if isinstance(body, ChatBody):
        prompt = "messages" if body.prompt_token_ids is None else "prompt_token_ids"
    names = {
        "input_token_ids": prompt,
        "prompt": prompt,
        "stop_words": "stop_token_ids",
        PARAMS: "disaggregated_params",
        f"{PARAMS}.first_gen_tokens": "disaggregated_params.first_gen_tokens",
        f"{PARAMS}.opaque_state": "disaggregated_params.encoded_opaque_state",
    }
    if body.max_completion_tokens is not None:
        names["max_tokens"] = "max_completion_tokens"
    return names


def check_model_name(name: str, model: ServedModel) -> None:
    if name != model.name:
        message = f"The model {name[:200]!r} is not served here. Served models: {model.name}"
        raise RequestError(StatusCode.NOT_FOUND, message, "model", "model_not_found")


def _common_request(body: Body, model: ServedModel) -> Request:
    check_model_name(body.model or model.name, model)
    refuse_unsupported(body)
    log_ignored(body)
    limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    request = Request(
        max_tokens=limit,
        streaming=bool(body.stream),
        sampling_config=_sampling(body, model),
        output_config=OutputConfig(
            return_perf_metrics=bool(body.return_perf_metrics),
            skip_special_tokens=body.skip_special_tokens is not False,
            include_stop_str_in_output=bool(body.include_stop_str_in_output),
        ),
        end_id=body.end_id,
        ignore_eos=bool(body.ignore_eos),
        stop_words=[TokenSequence(token_ids=[token_id]) for token_id in body.stop_token_ids or ()],
        stop=[body.stop] if body.stop and isinstance(body.stop, str) else body.stop or [],
        add_special_tokens=body.add_special_tokens is not False,
        truncate_prompt_tokens=body.truncate_prompt_tokens,
    )
    if body.disaggregated_params is not None:
        refuse_unsupported(body.disaggregated_params, "disaggregated_params.")
        log_ignored(body.disaggregated_params)
        _set_phase(request, body.disaggregated_params)
    return request


def _sampling(body: Body, model: ServedModel) -> SamplingConfig:
    """The request's own settings, over the model's defaults, over OpenAI's."""
    config = SamplingConfig(temperature=1.0)
    config.MergeFrom(model.first_worker.model.default_sampling_config)
    own = SamplingConfig(
        temperature=body.temperature,
        top_k=0 if body.top_k == -1 else body.top_k,  # vLLM's way to turn it off
        top_p=body.top_p,
        seed=None if body.seed is None else body.seed % 2**64,
    )
    config.MergeFrom(own)
    return config


def _set_phase(request: Request, params: DisaggregatedParams) -> None:
    request.MergeFrom(Request(request_type=f"REQUEST_TYPE_{params.request_type.upper()}"))
    if params.request_type != "generation_only":
        return
    request.context_phase_params.first_gen_tokens.extend(params.first_gen_tokens or ())
    request.context_phase_params.req_id = params.ctx_request_id or 0
    try:
        state = base64.b64decode(params.encoded_opaque_state or "", validate=True)
    except ValueError:
        raise invalid("disaggregated_params.encoded_opaque_state", "is not base64") from None
    request.context_phase_params.opaque_state = state


def _plain_message(message: Message, path: str) -> dict[str, Any]:
    """With its content as one string, which every template takes."""
    refuse_unsupported(message, path)
    content = message.content
    if content is None and message.role != "assistant":
        raise invalid(f"{path}content", f"is required in a {message.role} message")
    if isinstance(content, list):
        for index, part in enumerate(content):
            if part.type != "text" or part.text is None:
                problem = f"must be a text part with its text, not {part.type[:64]!r}"
                raise invalid(f"{path}content[{index}]", problem)
        content = "".join(part.text or "" for part in content)
    others = {name: value for name, value in (message.model_extra or {}).items() if value}
    return others | {"role": message.role, "content": content or ""}
