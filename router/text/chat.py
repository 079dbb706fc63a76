"""Rendering a conversation into a prompt with the model's chat template."""

from collections.abc import Iterator
from typing import NamedTuple

from splitserve.v1.chat_pb2 import ChatMessage
from splitserve.v1.inference_pb2 import Request

from ...core.config.limits import MAX_MESSAGES
from ...core.protocol.checks import check_count
from ...core.utils.errors import RequestError, invalid
from ...core.utils.json_text import encodable, parse_object
from .chat_template import SYSTEM_ROLES, ChatTemplate, shape_of, template_of
from .image_parts import marked_text
from .markers import BREAK
from .message_fitting import as_one_message, fit
from .reasoning import MISTRAL_TAGS
from .schemas.parts import Json
from .tokenizer import Tokenizer
from .tool_parsers.history import REASONING_KEYS, fit_calls, tools_as_text
from .tool_parsers.regions.harmony import HARMONY
from .tools import offered_tools

ROLES = ("system", "developer", "user", "assistant", "tool")
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_HARMONY_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}
_ESCAPED_BREAK = ascii(BREAK).strip("'")  # as some of a template's filters write it


class ChatPrompt(NamedTuple):
    text: str
    has_breaks: bool
    """Whether markers that are to be plain text are broken in it: see `markers`."""


def render_messages(request: Request, tokenizer: Tokenizer) -> ChatPrompt:
    options = request.chat_options
    continues = options.continue_final_message
    if continues and options.add_generation_prompt:
        raise invalid("continue_final_message", "cannot be used with add_generation_prompt")
    opens = options.add_generation_prompt or not options.HasField("add_generation_prompt")
    check_count("messages", request.messages, MAX_MESSAGES)
    messages = [_for_template(m, f"messages[{i}]") for i, m in enumerate(request.messages)]
    has_breaks = not _has_own_placeholders(request) and _break_markers(messages, tokenizer)
    _place_reasoning(messages, tokenizer)
    variables = _effort_variables(options.reasoning_effort, tokenizer)
    variables |= parse_object("chat_template_kwargs", options.chat_template_kwargs)
    messages = fit_calls(messages, tokenizer.call_format)
    described = {tool.name for tool in request.tools if tool.is_described_in_messages}
    listed = [tool for tool in offered_tools(request) if tool["function"]["name"] not in described]
    for tool in listed if tokenizer.call_format is HARMONY else ():
        tool["function"].setdefault("description", "")  # without which its template fails
    refusal = None
    for template, fitted, tools in _versions(messages, listed, tokenizer, continues):
        shape = shape_of(fitted)
        shape = f"{shape[:-1]}a" if continues and shape.endswith("e") else shape
        # A template that raises nothing may still lose text. Some cannot be tried at all.
        if template.takes("u") and not template.takes(shape):
            continue
        try:
            prompt = template.render(fitted, tools, variables, opens and not continues, continues)
        except RequestError as error:
            refusal = refusal or error
            continue
        prompt = prompt.replace(_ESCAPED_BREAK, BREAK) if has_breaks else prompt
        return ChatPrompt(encodable(prompt), has_breaks)
    raise refusal or invalid("messages", "do not fit the chat template, which would drop text")


def _has_own_placeholders(request: Request) -> bool:
    """Whether it has images, but no parts that say where they go."""
    parts = (part for message in request.messages for part in message.parts)
    has_images = request.media or request.multimodal_embedding
    return bool(has_images) and not any(part.HasField("image") for part in parts)


def _break_markers(messages: list[Json], tokenizer: Tokenizer) -> bool:
    """Returns whether there were any.

    A client may keep tags in an assistant's content, but Harmony's template has no place for any.
    """
    broken, given = tokenizer.control_markers.broken, messages[:]
    for index, message in enumerate(given):
        try:
            if message["role"] == "assistant" and tokenizer.call_format is not HARMONY:
                messages[index] = broken(message) | {"content": message["content"]}
            elif message["role"] not in SYSTEM_ROLES:
                messages[index] = broken(message)
        except RecursionError:
            raise invalid(f"messages[{index}]", "is nested too deeply") from None
    return messages != given


def _place_reasoning(messages: list[Json], tokenizer: Tokenizer) -> None:
    """Put it under each key that a template may read. Mistral's take it only in the content."""
    is_mistral = tokenizer.reasoning_tags is MISTRAL_TAGS
    is_inline = is_mistral and "reasoning" not in tokenizer.chat_template(False)
    for message in messages:
        if reasoning := message.get("reasoning"):
            message |= dict.fromkeys(REASONING_KEYS, reasoning)
            if is_inline and message["role"] == "assistant":
                message["content"] = str(reasoning).join(MISTRAL_TAGS) + message["content"]


def _versions(
    messages: list[Json], tools: list[Json], tokenizer: Tokenizer, continues: bool
) -> Iterator[tuple[ChatTemplate, list[Json], list[Json]]]:
    """Ever simpler versions of a conversation and its tools. The first nearly always works."""
    form, with_tools = tokenizer.call_format, template_of(tokenizer, True)

    def fitted(messages: list[Json], template: ChatTemplate, has_tools: bool) -> list[Json]:
        if not template.knows_developer:
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        if not template.takes("u"):
            return messages
        return fit(messages, template.takes, form, has_tools, continues)

    if with_tools.lists_tools:
        template = template_of(tokenizer, bool(tools))
        yield template, fitted(messages, template, bool(tools)), tools
    template = template_of(tokenizer, False)
    messages = tools_as_text(messages, tools, form, template.source)
    yield template, fitted(messages, template, False), []
    messages = fit(messages, lambda shape: False, form, False, continues)
    yield template, messages, []
    if len(messages) > (num_open := int(continues)):
        cut = len(messages) - num_open
        yield template, [as_one_message(messages[:cut]), *messages[cut:]], []


def thinking_switches(is_on: bool) -> Json:
    """Most templates take no effort level, only an on/off switch by one of two names."""
    return dict.fromkeys(("enable_thinking", "thinking"), is_on)


def _effort_variables(effort: str, tokenizer: Tokenizer) -> Json:
    if not effort:
        return {}
    if effort not in EFFORTS:
        raise invalid("reasoning_effort", f"must be one of {', '.join(EFFORTS)}")
    if tokenizer.call_format is HARMONY:
        if effort == "none":
            raise invalid("reasoning_effort", "cannot be none, because this model always reasons")
        effort = _HARMONY_EFFORTS.get(effort, effort)
    return {"reasoning_effort": effort} | thinking_switches(effort != "none")


def _for_template(message: ChatMessage, path: str) -> Json:
    if message.role not in ROLES:
        raise invalid(f"{path}.role", f"must be one of {', '.join(ROLES)}")
    plain = parse_object(f"{path}.other_fields", message.other_fields)
    plain.pop("tool_calls", None)
    plain |= {"role": message.role, "content": marked_text(message)}
    if reasoning := message.reasoning or plain.get("reasoning") or plain.get("reasoning_content"):
        plain["reasoning"] = reasoning
    if message.tool_call_id:
        plain["tool_call_id"] = message.tool_call_id
    for call in message.tool_calls:
        function = {"name": call.name, "arguments": _arguments(call.arguments)}
        plain.setdefault("tool_calls", []).append(
            {"id": call.id, "type": "function", "function": function}
        )
    return plain


def _arguments(text: str) -> Json:
    """Templates need an object, even for a truncated call that the conversation still has."""
    try:
        return parse_object("arguments", text)
    except RequestError:
        return {"unparsed_arguments": text}
