"""Request bodies for OpenAI-compatible servers. Trial requests find the fields that one accepts."""

import contextlib
import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from google.protobuf.json_format import MessageToDict

from splitserve.v1.inference_pb2 import Request

from ...core.protocol.requests import grammar_kind
from ...core.utils.messages import fields_of
from ..load.prompts import Prompt
from ..load.records import RequestFailed

# Fields that we can do without: each one's value, and what is lost with it.
_OPTIONAL_FIELDS: dict[str, tuple[Any, str | None]] = {
    "temperature": (0, "it samples as it likes"),
    "ignore_eos": (True, "outputs may end early"),
    "stream_options": ({"include_usage": True}, "token counts may be those of chunks"),
    "return_token_ids": (True, None),
    "return_perf_metrics": (True, None),
}
WORDING_STATUSES = (400, 422, 500, 501)  # those that may be about the body's fields
# What unset means in a `Request`. Left out of a body, these would be the model's defaults.
_NEUTRAL = {"top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "no_repeat_ngram_size": 0}
_RANDOM = {"temperature", "top_k", "top_p", "min_p"}


@dataclass(frozen=True)
class Dialect:
    is_chat: bool
    needs_text: bool
    fields: Mapping[str, Any]  # override all others. One that is None is left out.
    length_field: str = "max_tokens"
    optional_fields: tuple[str, ...] = tuple(_OPTIONAL_FIELDS)

    def body(
        self, prompt: Prompt, max_tokens: int, own: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Builds a request's body. `own` has the settings of this request alone."""
        if self.is_chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        body = {"messages" if self.is_chat else "prompt": prompt, self.length_field: max_tokens}
        body |= {name: _OPTIONAL_FIELDS[name][0] for name in self.optional_fields}
        if own:
            body |= {**own, "ignore_eos": None} if "response_format" in own else own
        body |= {"stream": True, **self.fields}
        return {name: value for name, value in body.items() if value is not None}

    def losses(self) -> list[str]:
        return [
            f"The server refuses {name}, so {loss}."
            for name, (_, loss) in _OPTIONAL_FIELDS.items()
            if loss and name not in self.optional_fields
        ]


async def negotiate(wanted: Dialect, attempt: Callable[[Dialect], Awaitable[None]]) -> Dialect:
    """Finds the dialect nearest to `wanted` for which `attempt` raises no `RequestFailed`."""
    refusals: list[RequestFailed] = []

    async def is_accepted(dialect: Dialect) -> bool:
        try:
            await attempt(dialect)
        except RequestFailed as refusal:
            if refusal.status not in (*WORDING_STATUSES, None):
                raise
            refusals.append(refusal)
            return False
        return True

    fallback = replace(wanted, needs_text=True)
    if wanted.is_chat:
        fallback = replace(wanted, length_field="max_completion_tokens")
    for full in (wanted, fallback):
        if await is_accepted(full):
            return full
        dialect = replace(full, optional_fields=())
        if await is_accepted(dialect):
            for name in _OPTIONAL_FIELDS:
                richer = replace(dialect, optional_fields=(*dialect.optional_fields, name))
                dialect = richer if await is_accepted(richer) else dialect
            return dialect
    raise refusals[1]  # of the plainest request in the form that was asked for


def body_fields(settings: Request) -> dict[str, Any]:
    sampling = MessageToDict(settings.sampling_config, preserving_proto_field_name=True)
    body = _NEUTRAL | {"temperature": int(not _RANDOM.isdisjoint(sampling))} | sampling
    if "seed" in body:  # signed, as OpenAI's is
        body["seed"] = (settings.sampling_config.seed + 2**63) % 2**64 - 2**63
    body |= fields_of(settings, ("logits_post_processor_name", "priority", "cache_salt"))
    if settings.logit_bias:
        body["logit_bias"] = {str(token_id): bias for token_id, bias in settings.logit_bias.items()}
    if settings.bad_words:
        body["bad_words"] = [word.token_ids[:] for word in settings.bad_words]
    if kind := grammar_kind(settings):
        body["response_format"] = _response_format(kind, settings)
    return body


def _response_format(kind: str, settings: Request) -> dict[str, Any]:
    guide = getattr(settings.guided_decoding_params, kind)
    if kind == "json_schema":
        with contextlib.suppress(ValueError):  # or else the server says what is wrong with it
            guide = json.loads(guide)
        guide = {"name": "replay", "schema": guide}
    return {"type": kind} if kind == "json_object" else {"type": kind, kind: guide}
