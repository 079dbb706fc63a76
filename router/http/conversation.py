"""OpenAI's messages and tools, into a `Request`."""

import json

from splitserve.v1.chat_pb2 import ChatMessage, ChatOptions, ToolCall
from splitserve.v1.inference_pb2 import Request

from ...core.errors import invalid
from .bodies import ChatBody, Conversation, Message, Tool
from .extra_fields import refuse_unsupported
from .parsing import Json


def add_conversation(request: Request, messages: list[Message], body: Conversation) -> None:
    request.messages.extend(_message(m, f"messages[{i}].") for i, m in enumerate(messages))
    options = body.given("add_generation_prompt", "continue_final_message")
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
    return ChatMessage(
        role=message.role,
        content=content,
        tool_call_id=message.tool_call_id,
        tool_calls=[
            ToolCall(id=c.id, name=c.function.name, arguments=_as_text(c.function.arguments))
            for c in message.tool_calls or ()
        ],
        other_fields=_as_text(others),
    )


def _as_text(value: Json | str | None) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value) if value else ""
