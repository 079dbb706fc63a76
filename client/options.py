"""Builds a `Request` from a prompt, keyword arguments, and images or sound in any usual form."""

import difflib
import io
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from splitserve.v1.chat_pb2 import ChatMessage, ChatOptions, ContentPart, ToolCall, ToolChoice
from splitserve.v1.inference_pb2 import GuidedDecodingParams, OutputConfig, Request, SamplingConfig
from splitserve.v1.media_pb2 import Grid, Media

from ..core.multimodal.urls import image_at
from ..core.protocol.requests import HIDDEN_STATES
from ..core.utils.tensors import as_tensor, from_tensor, to_tensor

Prompt = str | Iterable[int] | Sequence[Mapping[str, Any]]
"""Text, token ids, or messages in OpenAI's shape."""

_PARTS = {
    "sampling_config": SamplingConfig,
    "output_config": OutputConfig,
    "guided_decoding_params": GuidedDecodingParams,
    "chat_options": ChatOptions,
}
_PART_OF = {
    **{field.name: part for part, kind in _PARTS.items() for field in kind.DESCRIPTOR.fields},
    **{field.name: "" for field in Request.DESCRIPTOR.fields},
}
_WITH_TENSORS = ("lora_config", "prompt_tuning_config", "external_draft_tokens_config")
_ALIASES = {
    "n": "num_return_sequences",
    "logprobs": "top_log_probs",
    "prompt_logprobs": "prompt_top_log_probs",
    "logprob_token_ids": "log_prob_token_ids",
    "echo": "include_input_in_output",
    "disaggregated_params": "context_phase_params",
}


def make_request(prompt: Prompt, options: Mapping[str, Any]) -> Request:
    """Every field of `Request` and of its configs goes by its own name. None is unset."""
    request = Request(**prompt_fields(prompt))
    for given, value in options.items():
        if value is not None:
            name, value = _to_field(_ALIASES.get(given, given), value)
            if name not in _PART_OF:
                nearest = difflib.get_close_matches(given, [*_PART_OF, *_ALIASES], n=1)
                hint = f" Did you mean {nearest[0]}?" if nearest else ""
                raise TypeError(f"There is no option {given}.{hint}")
            part = _PART_OF[name]
            fields: dict[str, Any] = {part: {name: value}} if part else {name: value}
            try:
                request.MergeFrom(Request(**fields))
            except (TypeError, ValueError) as error:
                raise TypeError(f"{given} cannot be {value!r:.100}: {error}") from None
    guides = [
        f.name for f in GuidedDecodingParams.DESCRIPTOR.oneofs[0].fields if options.get(f.name)
    ]
    if len(guides) > 1:
        raise TypeError(f"{guides[0]} cannot be used with {guides[1]}.")
    if request.HasField("context_phase_params") and not request.request_type:
        request.MergeFrom(Request(request_type="REQUEST_TYPE_GENERATION_ONLY"))
    return request


def prompt_fields(prompt: Prompt) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    entries: list[Any] = list(prompt)
    if entries and isinstance(entries[0], Mapping):
        return {"messages": [_message(entry) for entry in entries]}
    if entries and isinstance(entries[0], str | list | tuple):
        raise TypeError("That is a list of prompts. Make one call for each: they run together.")
    return {"input_token_ids": [int(entry) for entry in entries]}


def _to_field(name: str, value: Any) -> tuple[str, Any]:
    match name:
        case "stop" | "bad" | "bad_words" if isinstance(value, str):
            return _to_field(name, [value])
        case "top_k" if value == -1:
            return name, 0
        case "early_stopping":
            return name, {"never": 2, True: 1, False: 0}.get(value, value)
        case "stop_token_ids":
            return "stop_words", [{"token_ids": [token_id]} for token_id in value]
        case "bad_words" if all(isinstance(word, str) for word in value):
            return "bad", value
        case "stop_words" | "bad_words":
            return name, [{"token_ids": word} for word in value]
        case "top_p_reset_ids" if isinstance(value, int):
            return name, [value]
        case "adapter":
            return "lora_config", {"name": value}
        case "input_embeds" | "encoder_input_features" | "cross_attention_mask":
            return name, as_tensor(value)
        case "media" | "multimodal_embedding":
            return "media", [as_media(each) for each in value]
        case _ if name in _WITH_TENSORS and isinstance(value, Mapping):
            return name, {key: _part_of_config(key, each) for key, each in value.items()}
        case "embedding_bias":
            return name, to_tensor(value)
        case "json_schema" if hasattr(value, "model_json_schema"):  # a pydantic model
            return name, json.dumps(value.model_json_schema())
        case "json_schema" | "chat_template_kwargs":
            return name, _as_text(value)
        case "return_hidden_states":
            outputs = [{"name": HIDDEN_STATES, "gather_context": True}] if value else []
            return "additional_model_outputs", outputs
        case "request_type" if isinstance(value, str):
            return name, f"REQUEST_TYPE_{value.upper()}"
        case "tools":
            return name, [_tool(tool.get("function", tool)) for tool in value]
        case "tool_choice" if value in ("none", "auto", "required"):
            return name, ToolChoice(mode=f"TOOL_MODE_{value.upper()}")
        case "tool_choice" if isinstance(value, str | Mapping):
            return name, {"name": value if isinstance(value, str) else value["function"]["name"]}
        case "parallel_tool_calls":
            return "tool_choice", {name: value}
    return name, value


def _part_of_config(name: str, value: Any) -> Any:
    if value is None or name not in ("weights", "config", "embedding_table", "logits"):
        return value
    return as_tensor(value, "int32" if name == "config" else None)


def _tool(function: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "name": function["name"],
        "description": function.get("description") or "",
        "strict": bool(function.get("strict")),
        "parameters": _as_text(function.get("parameters") or ""),
    }


def _message(message: Mapping[str, Any]) -> ChatMessage:
    others = dict(message)
    own = {name: others.pop(name, None) for name in ("role", "content", "tool_call_id")}
    if isinstance(own["content"], list):
        own["parts"] = [as_part(part) for part in own.pop("content")]
    calls = [_call(call) for call in others.pop("tool_calls", None) or ()]
    return ChatMessage(**own, tool_calls=calls, other_fields=_as_text(others or ""))


def _call(call: ToolCall | Mapping[str, Any]) -> ToolCall:
    if isinstance(call, ToolCall):
        return call
    function = call["function"]
    arguments = _as_text(function.get("arguments", ""))
    return ToolCall(id=call.get("id"), name=function["name"], arguments=arguments)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


class Encoded(NamedTuple):
    embedding: NDArray[np.float32]
    """`[position, hidden size]`"""
    grid: tuple[int, int] | None = None
    """An image's rows and columns, of tiles or of tokens."""

    @classmethod
    def of(cls, media: Media) -> Self:
        grid = (media.grid.rows, media.grid.columns) if media.HasField("grid") else None
        return cls(from_tensor(media.embedding), grid)


def as_media(value: Any) -> Media:
    """A file's bytes or `Path`, a URL, one of Pillow's images, an array of samples or `Encoded`."""
    match value:
        case Media():
            return value
        case bytes() | bytearray():
            return Media(data=bytes(value))
        case str():
            return Media(url=value)
        case os.PathLike():
            return Media(data=Path(value).read_bytes())
        case Encoded(embedding, grid):
            own = grid and Grid(rows=grid[0], columns=grid[1])
            return Media(embedding=as_tensor(embedding), grid=own)
        case np.ndarray():
            return Media(samples=as_tensor(value))
        case _ if hasattr(value, "getexif"):
            image = value.convert("RGB") if value.mode == "CMYK" else value
            image.save(file := io.BytesIO(), "PNG", exif=value.getexif())
            return Media(data=file.getvalue())
    raise TypeError(f"Media cannot be a {type(value).__name__}. Give bytes, a Path or a URL.")


def as_part(part: Mapping[str, Any]) -> ContentPart:
    match part:
        case {"type": "text", "text": text}:
            return ContentPart(text=text)
        case {"type": "image_url", "image_url": {"url": url} as given}:
            return ContentPart(image=image_at(url, given.get("detail")))
        case {"type": "image_url", "image_url": image} | {"type": "image", "image": image}:
            return ContentPart(image=as_media(image))
        case {"type": "image"} if len(part) == 1:  # the next of `media`
            return ContentPart(image=Media())
    raise TypeError("A message's content may have only text parts, image_url parts and images.")
