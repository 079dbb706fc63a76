"""Building a chat completion's body, which the Responses and Messages APIs both do."""

import itertools
import json
from collections.abc import Iterable
from typing import Any

from pydantic import PrivateAttr

from splitserve.v1.inference_pb2 import GuidedDecodingParams, Request

from ....core.config.limits import MAX_MESSAGES
from ....core.protocol.checks import check_count
from ....core.protocol.requests import num_running
from ....core.utils.errors import invalid
from ...registry.served_model import ServedModel
from ...text.image_parts import check_takes_images
from ..common.bodies import (
    ChatBody,
    ContentPart,
    Function,
    FunctionCall,
    Generation,
    ImageUrl,
    Message,
    ToolCall,
)
from ..common.extra_fields import check_extra_fields
from ..common.generation import generation_names
from ..common.parsing import Json, required
from .translation import chat_request

_SHARED_FIELDS = (*Generation.model_fields, "model", "stream", "cache_salt", "rid")


class AgentBody(Generation):
    """The base of both APIs' bodies, with the sampling fields that every route takes."""

    model: str | None = None
    stream: bool | None = None
    cache_salt: str | None = None
    rid: str | None = None
    chat_template_kwargs: Json | None = None
    _paths: dict[str, str] = PrivateAttr(default_factory=dict)

    def names(self, conversation: str, guide: str) -> dict[str, str]:
        """What this body calls the `Request` fields that errors name."""
        names = generation_names(self) | {"label": "rid"}
        names |= dict.fromkeys(("messages", "prompt", "input_token_ids", "media"), conversation)
        names |= {field.name: guide for field in GuidedDecodingParams.DESCRIPTOR.fields}
        return names | self._paths


class Transcript:
    def __init__(self, body: AgentBody, model: ServedModel) -> None:
        self.messages: list[Message] = []
        self.deferred: dict[str, Function] = {}
        """Tools by name that are described only where a message first mentions them."""
        self._described: set[str] = set()
        self._body = body
        self._model = model
        self._image_numbers = itertools.count()
        self._reasoning: dict[int, list[str]] = {}  # by the index of their message

    def text(self, text: str | None, path: str) -> ContentPart:
        return ContentPart(type="text", text=required(f"{path}.text", text))

    def image(self, url: str, detail: str | None, path: str) -> ContentPart:
        check_takes_images(self._model.first_worker.model, path)
        self._body._paths[f"media[{next(self._image_numbers)}]"] = path
        own = ImageUrl(url=url, detail="low" if detail == "low" else None)
        return ContentPart(type="image_url", image_url=own)

    def tool_reference(self, name: str, path: str) -> ContentPart:
        """Describe a tool in place. Adding it to the tool list would spoil the prefix cache."""
        text = f"The tool {name} is available."
        if function := self.deferred.pop(name, None):
            self._described.add(name)
            definition = function.given("name", "description", "parameters")
            text += f"\n{json.dumps(definition, ensure_ascii=False)}"
        return self.text(text, path)

    def add_message(self, role: Any, parts: list[ContentPart]) -> None:
        if role == "assistant":
            content = self._turn().content
            assert isinstance(content, list)
            content.extend(parts)
        else:
            self.messages.append(Message.model_construct(role=role, content=parts))

    def add_reasoning(self, text: str) -> None:
        self._turn()
        self._reasoning.setdefault(len(self.messages) - 1, []).append(text)

    def clear_reasoning(self) -> None:
        self._reasoning.clear()

    def add_call(self, call_id: str | None, name: str, arguments: Json | str | None) -> None:
        turn, function = self._turn(), FunctionCall(name=name, arguments=arguments)
        turn.tool_calls = turn.tool_calls or []
        turn.tool_calls.append(ToolCall(id=call_id, function=function))

    def add_result(self, call_id: str | None, parts: list[ContentPart]) -> None:
        self.add_message("tool", parts)
        self.messages[-1].tool_call_id = call_id

    def add_foreign_result(self, call_id: str | None, result: object) -> None:
        """Add the result of a tool that another provider ran, whose format only its models know."""
        text = result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
        self.add_result(call_id, [ContentPart(type="text", text=text)])

    def record_tool_paths(self, paths: Iterable[str], schema_key: str) -> None:
        """Record each offered tool's JSON path, for error messages."""
        for index, path in enumerate(paths):
            self._body._paths[f"tools[{index}].name"] = f"{path}.name"
            self._body._paths[f"tools[{index}].parameters"] = f"{path}.{schema_key}"

    def request(self, variables: Json | None = None, **fields: Any) -> Request:
        """`variables` are for the chat template, and `fields` are those of a chat's body."""
        body = self._body
        check_extra_fields(body)
        check_count("messages", self.messages, MAX_MESSAGES)
        if not self.messages:
            raise invalid("messages", "is empty")
        for index, reasoning in self._reasoning.items():
            self.messages[index].reasoning = "".join(reasoning)
        fields = body.given(*_SHARED_FIELDS) | {k: v for k, v in fields.items() if v is not None}
        fields["chat_template_kwargs"] = (variables or {}) | (body.chat_template_kwargs or {})
        request = chat_request(
            ChatBody.model_construct(messages=self.messages, **fields), self._model
        )
        if request.sampling_config.num_return_sequences != 1 or num_running(request) > 1:
            raise invalid("n", "must be 1 in this API, with no best_of and no beams")
        for tool in request.tools:
            tool.is_described_in_messages = tool.name in self._described
        request.fit_max_tokens = True  # agents ask for far more than a small model has room for
        return request

    def _turn(self) -> Message:
        """An assistant's reasoning, text and calls are one message in a chat."""
        if not self.messages or self.messages[-1].role != "assistant":
            self.messages.append(Message(role="assistant", content=[]))
        return self.messages[-1]
