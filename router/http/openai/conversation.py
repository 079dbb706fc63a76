"""Translating OpenAI's messages and tools into a `Request`."""

import json
from collections.abc import Iterator

from splitserve.v1 import chat_pb2
from splitserve.v1.chat_pb2 import ChatMessage, ChatOptions, ToolCall
from splitserve.v1.inference_pb2 import Request
from splitserve.v1.media_pb2 import Media

from ....core.multimodal.urls import image_at
from ....core.utils.errors import invalid
from ..common.bodies import ChatBody, ContentPart, Conversation, Message, Tool
from ..common.extra_fields import refuse_unsupported
from ..common.parsing import Json
from .custom_tools import as_arguments


def add_conversation(request: Request, messages: list[Message], body: Conversation) -> None:
    request.messages.extend(_message(m, f"messages[{i}].") for i, m in enumerate(messages))
    options = body.given("add_generation_prompt", "continue_final_message", "reasoning_effort")
    kwargs = _as_text(body.chat_template_kwargs)
    request.chat_options.CopyFrom(ChatOptions(chat_template_kwargs=kwargs, **options))
    add_tools(request, body)


def add_tools(request: Request, body: Conversation) -> None:
    for function in (tool.function for tool in body.tools or ()):
        parameters = _as_text(function.parameters)
        request.tools.add(parameters=parameters, **function.given("name", "description", "strict"))


def add_tool_choice(request: Request, body: ChatBody) -> None:
    choice = request.tool_choice
    if isinstance(body.tool_choice, Tool):
        choice.name = body.tool_choice.function.name
    elif body.tool_choice is not None:
        choice.MergeFrom(type(choice)(mode=f"TOOL_MODE_{body.tool_choice.upper()}"))
    if body.parallel_tool_calls is not None:
        choice.parallel_tool_calls = body.parallel_tool_calls


def _message(message: Message, path: str) -> ChatMessage:
    refuse_unsupported(message, path)
    content = message.content
    if content is None and message.role not in ("assistant", "function"):
        raise invalid(f"{path}content", f"is required in a {message.role} message")
    parts = None
    if isinstance(content, list):
        parts = [_part(part, f"{path}content[{index}]") for index, part in enumerate(content)]
        content = None
    others = {name: value for name, value in (message.model_extra or {}).items() if value}
    if (refusal := others.pop("refusal", None)) and refusal != content:
        said = parts or [chat_pb2.ContentPart(text=content)]
        content, parts = None, [*said, _refusal(refusal, f"{path}refusal")]
    return ChatMessage(
        role="tool" if message.role == "function" else message.role,  # its older name
        content=content,
        parts=parts,
        reasoning=message.reasoning or message.reasoning_content,
        tool_call_id=message.tool_call_id,
        tool_calls=_calls(message, path),
        other_fields=_as_text(others),
    )


def _calls(message: Message, path: str) -> Iterator[ToolCall]:
    if old := message.function_call:
        yield ToolCall(name=old.name, arguments=_as_text(old.arguments))
    for index, call in enumerate(message.tool_calls or ()):
        if call.function:
            name, arguments = call.function.name, call.function.arguments
        elif call.custom:
            name, arguments = call.custom.name, as_arguments(call.custom.input)
        else:
            raise invalid(f"{path}tool_calls[{index}].function", "is required")
        yield ToolCall(id=call.id, name=name, arguments=_as_text(arguments))


def _part(part: ContentPart, path: str) -> chat_pb2.ContentPart:
    if part.type == "text" and part.text is not None:
        return chat_pb2.ContentPart(text=part.text)
    if part.type == "refusal":
        return _refusal(getattr(part, "refusal", None), f"{path}.refusal")
    if part.type == "image" and not part.model_extra:  # one of `multimodal_embedding`
        return chat_pb2.ContentPart(image=Media())
    if part.type != "image_url" or (given := part.image_url) is None:
        problem = "must be a text part with its text, or an image_url part with its image_url"
        raise invalid(path, f"{problem}, not {part.type[:64]!r}")
    if isinstance(given, str):
        return chat_pb2.ContentPart(image=image_at(given, None))
    refuse_unsupported(given, f"{path}.image_url.")
    return chat_pb2.ContentPart(image=image_at(given.url, given.detail))


def _refusal(text: object, path: str) -> chat_pb2.ContentPart:
    """A refusal becomes plain text, since no chat template tells the two apart."""
    if not isinstance(text, str):
        raise invalid(path, "must be a string")
    return chat_pb2.ContentPart(text=text)


def add_images(request: Request, messages: list[Message]) -> None:
    """Take only the images from a conversation whose prompt is given as token ids."""
    for index, message in enumerate(messages):
        parts = _message(message, f"messages[{index}].").parts
        request.media.extend(part.image for part in parts if part.image.url)


def image_names(messages: list[Message]) -> dict[str, str]:
    """The JSON path of each entry of `Request.media`, for error messages."""
    paths = [
        f"messages[{index}].content[{number}].image_url"
        for index, message in enumerate(messages)
        for number, part in enumerate(message.content if isinstance(message.content, list) else ())
        if part.type == "image_url"
    ]
    return {f"media[{index}]": path for index, path in enumerate(paths)} | {"media": "messages"}


def _as_text(value: Json | str | None) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value) if value else ""
