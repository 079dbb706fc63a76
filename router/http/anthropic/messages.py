"""`/v1/messages`: Anthropic's Messages API. Its body becomes a chat's."""

import json
from typing import Annotated, Literal

from pydantic import Field

from splitserve.v1.inference_pb2 import Request

from ....core.config.limits import MAX_MESSAGES
from ....core.utils.errors import invalid
from ...frontend.router import Router
from ...registry.served_model import ServedModel
from ...text.chat import thinking_switches
from ..common.bodies import (
    MAX_CONTENT_PARTS,
    ContentPart,
    Function,
    JsonSchema,
    ResponseFormat,
    Tool,
)
from ..common.endpoint import Answer, Route, translate
from ..common.extra_fields import refuse_if_set, unsupported
from ..common.parsing import ApiModel, Int32, Json, List, required
from ..openai.transcript import AgentBody, Transcript
from .message_events import MessageWriter

# Claude Code starts its system prompt with this. It differs each time, and would spoil reuse.
_BILLING_LINE = "x-anthropic-billing-header:"
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class Source(ApiModel):
    type: str
    media_type: str | None = None
    data: str | None = None
    url: str | None = None
    content: "Content | None" = None


class Citations(ApiModel):
    enabled: bool | None = None


class Transformations(ApiModel):
    oversized_image: Literal["downsize"] | None = None


class MessagesTool(ApiModel):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    input_examples: List[Json] | None = None
    allowed_callers: List[str] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class ToolChange(ApiModel):
    type: Literal["tool_reference", "tool_definition"]
    name: str | None = None
    definition: MessagesTool | None = None

    @property
    def tool_name(self) -> str | None:
        return (self.definition or self).name


class ContentBlock(ApiModel):
    type: str
    text: str | None = None
    thinking: str | None = None
    source: Source | str | None = None
    id: str | None = None
    name: str | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    content: "Content | Json | None" = None
    is_error: bool | None = None
    status: str | None = None
    title: str | None = None
    context: str | None = None
    citations: Citations | List[Json] | None = None
    transformations: Transformations | None = None
    tool_name: str | None = None
    tool: ToolChange | None = None


Content = str | Annotated[List[ContentBlock], Field(max_length=MAX_CONTENT_PARTS)]


class Choice(ApiModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(ApiModel):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[Int32, Field(ge=0)] | None = None
    display: Literal["summarized", "omitted", "updates", "titles"] | None = None


class OutputFormat(JsonSchema):
    type: Literal["json_schema"]


class OutputConfig(ApiModel):
    effort: str | None = None
    format: OutputFormat | None = None


class Turn(ApiModel):
    role: Literal["user", "assistant", "system"]
    content: Content | None = None
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: OutputConfig | None = None


class Resumption(ApiModel):
    type: Literal["disabled"]


class ContextManagement(ApiModel):
    edits: List[Json] | None = None


class MessagesBody(AgentBody):
    messages: Annotated[List[Turn], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: Content | None = None
    tools: List[MessagesTool] | None = None
    tool_choice: Choice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None
    context_management: ContextManagement | None = None
    resumption: Resumption | None = None
    stop_sequences: List[str] | None = None
    max_tokens: Int32 | None = None


def messages_request(body: MessagesBody, model: ServedModel) -> Request:
    _refuse_options(body)
    transcript = Transcript(body, model)
    offered = _tools_offered(body)
    tools = {path: _tool(tool, path) for path, tool in offered.items()}
    transcript.record_tool_paths(tools, "input_schema")
    late = (tools[path].function for path, tool in offered.items() if tool.defer_loading)
    transcript.deferred = {function.name: function for function in late}
    if system := _system(transcript, body.system or []):
        transcript.add_message("system", system)
    config, choice = body.output_config or OutputConfig(), body.tool_choice or Choice(type="auto")
    effort = config.effort
    last_user = max((i for i, turn in enumerate(body.messages) if turn.role == "user"), default=0)
    for index, turn in enumerate(body.messages):
        effort = (turn.output_config and turn.output_config.effort) or effort
        if turn.clear_at != "next_user_message" or index >= last_user:
            _add_turn(transcript, turn, f"messages[{index}].content")
    if form := config.format or body.output_format:
        required("output_config.format.schema", form.definition)
    last = transcript.messages[-1] if transcript.messages else None
    return transcript.request(
        _thinking_variables(body.thinking),
        max_tokens=body.max_tokens,
        stop=body.stop_sequences,
        tools=list(tools.values()),
        tool_choice=_CHOICES.get(choice.type)
        or _function(required("tool_choice.name", choice.name)),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        response_format=form and ResponseFormat(type="json_schema", json_schema=form),
        reasoning_effort=effort,
        continue_final_message=(last and last.role == "assistant" and not last.tool_calls) or None,
    )


def _refuse_options(body: MessagesBody) -> None:
    refuse_if_set(body, "mcp_servers", "container", "compaction", "thread")
    if getattr(body.output_config, "task_budget", None):
        raise unsupported("output_config.task_budget")
    for index, edit in enumerate((body.context_management or ContextManagement()).edits or ()):
        if edit.get("keep") not in ("all", {"type": "all"}):  # which asks for no change
            raise unsupported(f"context_management.edits[{index}]", edit.get("type"))


def _system(transcript: Transcript, content: Content) -> list[ContentPart]:
    parts = _parts(transcript, content, "system")
    if parts and (parts[0].text or "").startswith(_BILLING_LINE):
        parts[0].text = (parts[0].text or "").partition("\n")[2].lstrip("\n")
    return [part for part in parts if part.text != ""]


def _add_turn(transcript: Transcript, turn: Turn, path: str) -> None:
    """Tool results come first in a user's turn, and each becomes a chat message of its own."""
    if isinstance(turn.content, str):
        transcript.add_message(turn.role, [transcript.text(turn.content, path)])
        return
    if turn.output_config is None:
        required(path, turn.content)
    if not turn.content and turn.role == "user":
        raise invalid(path, "is empty")
    parts = []
    for index, block in enumerate(turn.content or ()):
        own = f"{path}[{index}]"
        match block.type, turn.role:
            case "thinking", "assistant":
                transcript.add_reasoning(required(f"{own}.thinking", block.thinking))
            case "redacted_thinking" | "fallback" | "tool_removal", _:
                pass  # they have nothing for the conversation
            case "tool_addition", _:
                name = required(f"{own}.tool.name", block.tool and block.tool.tool_name)
                parts.append(transcript.tool_reference(name, own))
            case "tool_use" | "server_tool_use" | "mcp_tool_use", "assistant":
                transcript.add_call(block.id, required(f"{own}.name", block.name), block.input)
            case "tool_result", "user":
                call_id = required(f"{own}.tool_use_id", block.tool_use_id)
                transcript.add_result(call_id, _result(transcript, block, f"{own}.content"))
            case kind, "assistant" if kind.endswith("_tool_result"):  # of one of Anthropic's own
                transcript.add_foreign_result(
                    block.tool_use_id, _readable(block.model_dump()["content"])
                )
            case _, "assistant":
                transcript.add_message(turn.role, _block_parts(transcript, block, own))
            case _:
                parts += _block_parts(transcript, block, own)
    if parts:
        transcript.add_message(turn.role, parts)


def _result(transcript: Transcript, block: ContentBlock, path: str) -> list[ContentPart]:
    parts = _parts(transcript, block.content or [], path)
    if not block.is_error and block.status != "failed":
        return parts
    first = parts.pop(0).text if parts and parts[0].type == "text" else ""
    return [transcript.text(f"Error: {first}", path), *parts]


def _readable(value: object) -> object:
    if isinstance(value, dict):
        shown = (key for key in value if value[key] is not None and "encrypted" not in key)
        return {key: _readable(value[key]) for key in shown}
    return list(map(_readable, value)) if isinstance(value, list) else value


def _parts(transcript: Transcript, content: Content | Json, path: str) -> list[ContentPart]:
    if isinstance(content, dict):
        raise unsupported(path, "an object")
    if isinstance(content, str):
        return [transcript.text(content, path)]
    blocks = enumerate(content)
    return [part for i, block in blocks for part in _block_parts(transcript, block, f"{path}[{i}]")]


def _block_parts(transcript: Transcript, block: ContentBlock, path: str) -> list[ContentPart]:
    match block.type:
        case "text":
            return [transcript.text(block.text, path)]
        case "image":
            return [_image(transcript, block, path)]
        case "document" | "search_result":
            return _document(transcript, block, path)
        case "tool_reference":
            name = required(f"{path}.tool_name", block.tool_name)
            return [transcript.tool_reference(name, path)]
        case "compaction":  # its summary, unless it failed
            return _parts(transcript, block.content or [], f"{path}.content")
        case other:
            raise unsupported(f"{path}.type", other)


def _document(transcript: Transcript, block: ContentBlock, path: str) -> list[ContentPart]:
    if isinstance(block.citations, Citations) and block.citations.enabled:
        raise unsupported(f"{path}.citations")
    heads = [block.title, block.context]
    match required(f"{path}.source", block.source):
        case str(origin):  # of a search's result
            heads.append(origin)
            content, own = block.content, f"{path}.content"
        case Source(type="text", data=content):
            own = f"{path}.source.data"
        case Source(type="content", content=content):
            own = f"{path}.source.content"
        case other:
            problem = f"is {other.type[:64]!r}, but only a document's text can be read here"
            raise invalid(f"{path}.source.type", problem, reason="unsupported_parameter")
    parts = [transcript.text(head, path) for head in heads if head]
    return parts + _parts(transcript, required(own, content), own)


def _image(transcript: Transcript, block: ContentBlock, path: str) -> ContentPart:
    match required(f"{path}.source", block.source):
        case Source(type="base64", data=data):
            url = f"data:;base64,{required(f'{path}.source.data', data)}"
        case Source(type="url", url=url):
            url = required(f"{path}.source.url", url)
        case other:
            raise unsupported(f"{path}.source.type", getattr(other, "type", other))
    return transcript.image(url, None, path)


def _tools_offered(body: MessagesBody) -> dict[str, MessagesTool]:
    """The tools by their JSON paths, after any additions and removals in the messages."""
    tools = {f"tools[{index}]": tool for index, tool in enumerate(body.tools or ())}
    paths, withdrawn = {tool.name: path for path, tool in tools.items()}, set[str | None]()
    for index, turn in enumerate(body.messages):
        for number, block in enumerate(turn.content if isinstance(turn.content, list) else ()):
            if block.type not in ("tool_addition", "tool_removal"):
                continue
            path = f"messages[{index}].content[{number}].tool"
            change: ToolChange = required(path, block.tool)
            name = change.tool_name
            if change.definition:
                tools.pop(paths.get(name, ""), None)
                paths[name] = f"{path}.definition"
                tools[paths[name]] = change.definition.model_copy(update={"defer_loading": True})
            (withdrawn.add if block.type == "tool_removal" else withdrawn.discard)(name)
    return {path: tool for path, tool in tools.items() if tool.name not in withdrawn}


def _tool(tool: MessagesTool, path: str) -> Tool:
    if tool.type not in (None, "custom"):  # Anthropic's own, whose schemas only its models know
        raise unsupported(f"{path}.type", tool.type)
    if "direct" not in (tool.allowed_callers or ["direct"]):
        raise unsupported(f"{path}.allowed_callers", tool.allowed_callers)
    name, schema = (
        required(f"{path}.{key}", getattr(tool, key)) for key in ("name", "input_schema")
    )
    examples = (json.dumps(each, ensure_ascii=False) for each in tool.input_examples or ())
    lines = [tool.description, *(f"Example input: {each}" for each in examples)]
    description = "\n".join(filter(None, lines))
    return _function(name, description=description, parameters=schema, strict=tool.strict)


def _function(name: str, **fields: object) -> Tool:
    return Tool(type="function", function=Function.model_validate({"name": name} | fields))


def _thinking_variables(thinking: Thinking | None) -> Json:
    if thinking is None:
        return {}
    budget = {"thinking_budget": thinking.budget_tokens} if thinking.budget_tokens else {}
    return thinking_switches(thinking.type != "disabled") | budget


async def _answer(router: Router, request_id: int, body: MessagesBody) -> Answer:
    required("max_tokens", body.max_tokens)
    model = router.registry.model
    request = await translate(router, lambda: messages_request(body, model))
    writer = MessageWriter(request, request_id, body.model or model.name)
    writer.hides_reasoning = body.thinking is not None and body.thinking.display == "omitted"
    return await writer.answer(router, request_id)


async def _count(router: Router, request_id: int, body: MessagesBody) -> Answer:
    model = router.registry.model
    request = await translate(router, lambda: messages_request(body, model))
    await router.tokenize(request)
    return {"input_tokens": len(request.input_token_ids)}


def _names(body: MessagesBody) -> dict[str, str]:
    return body.names("messages", "output_config.format") | {
        "stop": "stop_sequences",
        "reasoning_effort": "output_config.effort",
    }


ROUTES = {
    "/v1/messages": Route(MessagesBody, _answer, _names, generates=True, last_event=""),
    "/v1/messages/count_tokens": Route(MessagesBody, _count, _names),
}
