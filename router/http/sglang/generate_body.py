"""Translating the body of SGLang's `/generate` into `Request`s."""

import json
from typing import Annotated, Literal

from pydantic import AliasChoices, Field

from splitserve.v1.inference_pb2 import GuidedDecodingParams, Request, SessionParams

from ....core.config.limits import MAX_PROMPTS
from ....core.protocol.requests import HIDDEN_STATES
from ....core.utils.errors import invalid
from ...registry.served_model import ServedModel
from ..common.bodies import Generation, Matrix, RetentionConfig, TensorFields
from ..common.extra_fields import check_extra_fields
from ..common.generation import (
    adapter_named,
    add_tensors,
    base_request,
    generation_names,
    retention_config,
    with_prompts,
)
from ..common.parsing import ClosedModel, Int32, Json, List, T, TokenIds, Uint32, Uint64, required

_PROMPTS = ("text", "input_ids", "input_embeds")
_ALIASES = {
    "min_new_tokens": "min_tokens",
    "sampling_seed": "seed",
    "no_stop_trim": "include_stop_str_in_output",
}

Each = T | Annotated[List[T], Field(max_length=MAX_PROMPTS)]
"""One value for every prompt, or a list with one for each."""


class SamplingParams(Generation):
    max_new_tokens: Int32 | None = Field(
        128, validation_alias=AliasChoices("max_new_tokens", "max_tokens")
    )
    """As in SGLang, null means the rest of the context, and not the default."""
    min_new_tokens: Int32 | None = None
    sampling_seed: Uint64 | None = None
    no_stop_trim: bool | None = None
    json_schema: str | Json | None = None
    regex: str | None = None
    ebnf: str | None = None
    logprobs: Int32 | None = None


class SessionParamsBody(ClosedModel):
    id: str | None = None
    rid: str | None = None
    offset: Int32 | None = None
    replace: bool | None = None
    drop_previous_output: bool | None = None


class GenerateBody(TensorFields):
    model: str | None = None
    text: Each[str] | None = None
    input_ids: Each[TokenIds] | None = None
    input_embeds: Each[Matrix] | None = None
    lora_path: Each[str | None] = None  # a loaded adapter's name, as in SGLang
    sampling_params: Each[SamplingParams] | None = None
    rid: Each[str] | None = None
    user_rid: Each[str] | None = None
    stream: bool | None = None
    return_logprob: Each[bool] | None = None
    logprob_start_len: Each[Int32] | None = None
    top_logprobs_num: Each[Int32] | None = None
    token_ids_logprob: Each[TokenIds] | None = None
    return_text_in_logprobs: bool | None = None
    logprob_format: Literal["vllm", "sglang", "both"] | None = None
    return_hidden_states: Each[bool] | None = None
    custom_logit_processor: Each[str] | None = None
    priority: float | None = None
    allotted_time_ms: Uint32 | None = None
    client_id: Uint64 | None = None
    session_params: Each[SessionParamsBody] | None = None
    cache_salt: Each[str] | None = Field(
        None, validation_alias=AliasChoices("cache_salt", "extra_key")
    )
    kv_cache_retention_config: Each[RetentionConfig] | None = None

    @property
    def is_batch(self) -> bool:
        return any(_is_list(name, getattr(self, name)) for name in _PROMPTS)

    def split(self) -> list["GenerateBody"]:
        """A body for each prompt, with no lists of values left."""
        check_extra_fields(self)
        if len(prompts := self.given(*_PROMPTS)) != 1:
            raise invalid("text", "is required, or else input_ids or input_embeds, but only one")
        lists = {name: value for name, value in vars(self).items() if _is_list(name, value)}
        count = len(*prompts.values()) if self.is_batch else 1
        if count == 0:
            raise invalid("text", "is empty")
        for name, values in lists.items():
            if len(values) != count:
                raise invalid(name, f"has {len(values)} entries, but there are {count} prompts")
        return [self.model_copy(update={n: v[i] for n, v in lists.items()}) for i in range(count)]


class Prompt:
    """One prompt of a body: its request, and the options that shape its replies."""

    def __init__(self, body: GenerateBody, model: ServedModel) -> None:
        values = body.given(*GenerateBody.model_fields)
        params: SamplingParams = values.get("sampling_params") or SamplingParams()  # pyright: ignore[reportCallIssue]
        adapter = adapter_named(body.model, model)
        adapter = adapter_named(values.get("lora_path"), model, "lora_path") or adapter
        check_extra_fields(params, "sampling_params.")
        aliased = {_ALIASES[name]: value for name, value in params.given(*_ALIASES).items()}
        params = params.model_copy(update=aliased | body.given("priority", "allotted_time_ms"))

        self.with_text = bool(body.return_text_in_logprobs)
        self.num_top: int = values.get("top_logprobs_num") or params.logprobs or 0
        self.num_prompt_top = params.prompt_logprobs
        self.start: int = values.get("logprob_start_len", -1)
        asked = {
            "sglang": values.get("return_logprob"),
            "vllm": params.given("logprobs", "logprob_token_ids"),
        }
        self.forms = {form for form, is_asked in asked.items() if is_asked}
        if self.forms and body.logprob_format:
            self.forms = set(asked) if body.logprob_format == "both" else {body.logprob_format}

        request = base_request(params, model)
        request.MergeFrom(
            Request(
                max_tokens=params.max_new_tokens,
                streaming=bool(body.stream),
                label=values.get("user_rid") or values.get("rid"),
                client_id=body.client_id,
                lora_config=adapter,
                logits_post_processor_name=values.get("custom_logit_processor"),
                guided_decoding_params=_guided_decoding(params),
                session_params=_session(values.get("session_params")),
                cache_salt=values.get("cache_salt"),
                kv_cache_retention_config=retention_config(values.get("kv_cache_retention_config")),
            )
        )
        self._ask_for_outputs(request, values)
        add_tensors(request, body, values.get("input_embeds"))
        (self.request,) = with_prompts(request, values.get("text", values.get("input_ids")))

    def _ask_for_outputs(self, request: Request, values: Json) -> None:
        config = request.output_config
        if values.get("return_hidden_states"):
            config.additional_model_outputs.add(name=HIDDEN_STATES, gather_context=True)
        if not self.forms:
            for name in ("top_logprobs_num", "token_ids_logprob"):
                if values.get(name):
                    raise invalid(name, "needs return_logprob: true")
            return
        config.top_log_probs = self.num_top
        config.log_prob_token_ids.extend(values.get("token_ids_logprob", ()))
        if self.start < -1:
            raise invalid("logprob_start_len", f"must be at least -1, not {self.start}")
        if self.start >= 0:
            config.prompt_top_log_probs = max(self.num_top, self.num_prompt_top or 0)
            if self.num_prompt_top is None:
                config.prompt_log_probs_start = max(1, self.start)


def generate_names(body: GenerateBody) -> dict[str, str]:
    prompt = next(iter(body.given(*_PROMPTS)), "text")
    params = body.sampling_params
    first = next(iter(params), None) if isinstance(params, list) else params
    names = generation_names(first or Generation())
    if body.logprob_start_len is not None:
        names["prompt_top_log_probs"] = "logprob_start_len"
    return names | {
        "input_token_ids": prompt,
        "prompt": prompt,
        "max_tokens": "max_new_tokens",
        "min_tokens": "min_new_tokens",
        "top_log_probs": "top_logprobs_num" if body.top_logprobs_num else "logprobs",
        "log_prob_token_ids": "token_ids_logprob",
        "prompt_log_probs_start": "logprob_start_len",
        "logits_post_processor_name": "custom_logit_processor",
        "label": "rid",
    }


def _is_list(name: str, value: object) -> bool:
    if name == "input_embeds" and isinstance(value, list):  # of matrices, and not of rows
        first = value[0] if value else []
        return not isinstance(first, list) or _is_list("input_ids", first)
    if name in ("input_ids", "token_ids_logprob"):
        return isinstance(value, list) and bool(value) and isinstance(value[0], list)
    return isinstance(value, list)


def _session(body: SessionParamsBody | None) -> SessionParams | None:
    """As in SGLang, params with no id ask for no session."""
    if body is None or (body.id is None and body.rid is None):
        return None
    required("session_params.id", body.id)
    return SessionParams(**body.model_dump(exclude_none=True))


def _guided_decoding(params: SamplingParams) -> GuidedDecodingParams | None:
    guides = params.given("json_schema", "regex", "ebnf")
    if len(guides) > 1:
        first, second, *_ = guides
        raise invalid(first, f"cannot be used with {second}")
    if isinstance(params.json_schema, dict):
        guides["json_schema"] = json.dumps(params.json_schema)
    return GuidedDecodingParams(**guides) if guides else None
