"""A dumped request's settings, as the fields of a completion's body."""

import contextlib
import json
from typing import Any

from google.protobuf.json_format import MessageToDict

from splitserve.v1.inference_pb2 import Request

from ...core.protocol.requests import grammar_kind
from ...core.utils.messages import fields_of

# What unset means in a `Request`. Left out of a body, these would be the model's defaults.
_NEUTRAL = {"top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1, "no_repeat_ngram_size": 0}
_RANDOM = {"temperature", "top_k", "top_p", "min_p"}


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
