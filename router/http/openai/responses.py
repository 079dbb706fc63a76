"""`/v1/responses`: OpenAI's Responses API, with no state. Its body becomes a chat's."""

import json
import logging
from typing import Annotated, Any, Literal

from pydantic import Field

from splitserve.v1.inference_pb2 import Request

from ....core.config.limits import MAX_MESSAGES
from ....core.utils.errors import invalid
from ...frontend.router import Router
from ...registry.served_model import ServedModel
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
from .custom_tools import InputFormat, as_arguments, input_schema
from .response_events import ResponseWriter, full_name
from .transcript import AgentBody, Transcript

logger = logging.getLogger(__name__)

_HOSTED_TOOLS = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp")
_HOSTED_TOOLS += ("tool_search", "programmatic_tool_calling", "clock", "video_read")
_STATEFUL = ("previous_response_id", "conversation", "store", "background", "prompt")

_BOOKKEEPING = {"type", "id", "call_id", "status", "caller", "encrypted_content"}  # of an item

_warned_of: set[str] = set()


class Piece(ApiModel):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    detail: str | None = None


Pieces = Annotated[List[Piece], Field(max_length=MAX_CONTENT_PARTS)]


class ResponseTool(ApiModel):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: InputFormat | None = None
    allowed_callers: List[str] | None = None
    tools: List["ResponseTool"] | None = None


class Choice(ResponseTool):
    mode: Literal["auto", "required"] | None = None


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"]


class Text(ApiModel):
    format: TextFormat | None = None
    verbosity: Literal["low", "medium", "high"] | None = None


class Reasoning(ApiModel):
    effort: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: Literal["standard"] | None = None


class CacheOptions(ApiModel):
    prewarm: bool | None = None


class ImageOptions(ApiModel):
    context_compression: Literal["auto", "disabled"] | None = None


class Item(ApiModel):
    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | Pieces | None = None
    summary: Pieces | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | Json | None = None
    input: str | None = None
    output: str | Pieces | List[Json] | Json | None = Field(
        default=None, union_mode="left_to_right"
    )
    current_time: str | None = None
    tools: List[ResponseTool] | Json | None = None
    text: Text | None = None
    reasoning: Reasoning | None = None


class ResponsesBody(AgentBody):
    input: str | Annotated[List[Item], Field(max_length=MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: Int32 | None = None
    tools: List[ResponseTool] | None = None
    tool_choice: Literal["none", "auto", "required"] | Choice | None = None
    parallel_tool_calls: bool | None = None
    text: Text | None = None
    reasoning: Reasoning | None = None
    include: List[str] | None = None
    truncation: str | None = None
    metadata: dict[str, str] | None = None
    prompt_cache_options: CacheOptions | None = None
    image: ImageOptions | None = None


def responses_request(body: ResponsesBody, model: ServedModel) -> Request:
    _refuse_options(body)
    transcript = Transcript(body, model)
    if body.instructions:
        transcript.add_message("system", [transcript.text(body.instructions, "instructions")])
    text, reasoning = body.text or Text(), body.reasoning or Reasoning()
    form, effort = text.format, reasoning.effort
    for path, item in _items(body).items():
        if item.role == "user" and reasoning.context == "current_turn":
            transcript.clear_reasoning()
        if item.type == "configuration_update":
            if item.tools:
                raise unsupported(f"{path}.tools")
            form = item.text.format if item.text else form
            effort = (item.reasoning and item.reasoning.effort) or effort
        else:
            _add_item(transcript, item, path)
    tools, choice = _choose(_all_functions(body), body.tool_choice)
    transcript.record_tool_paths(tools, "parameters")
    only_warms = body.prompt_cache_options and body.prompt_cache_options.prewarm
    return transcript.request(
        {"verbosity": text.verbosity} if text.verbosity else None,
        max_tokens=0 if only_warms else body.max_output_tokens,
        tools=list(tools.values()),
        tool_choice=choice,
        parallel_tool_calls=body.parallel_tool_calls,
        response_format=form and _format(form),
        reasoning_effort=effort,
    )


def _items(body: ResponsesBody) -> dict[str, Item]:
    """The input items, by their JSON paths."""
    items = [Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input
    return {f"input[{index}]": item for index, item in enumerate(items)}


def _refuse_options(body: ResponsesBody) -> None:
    for name, value in body.given(*_STATEFUL).items():
        if value:
            problem = "cannot be used: nothing is stored here. Send the whole conversation as input"
            raise invalid(name, problem, reason="unsupported_parameter")
    refuse_if_set(body, "context_management", "moderation", "top_logprobs")
    if body.truncation not in (None, "disabled"):
        raise unsupported("truncation", body.truncation)
    if body.reasoning and getattr(body.reasoning, "experimental", None):
        raise unsupported("reasoning.experimental")
    if (name := "message.output_text.logprobs") in (body.include or ()):
        raise unsupported("include", name)


def _add_item(transcript: Transcript, item: Item, path: str) -> None:
    match item.type or ("message" if item.role else "item_reference"):
        case "message":
            role = required(f"{path}.role", item.role)
            transcript.add_message(role, _parts(transcript, item.content, f"{path}.content"))
        case "reasoning":  # encrypted reasoning is another provider's, and is skipped
            pieces = item.content or item.summary or ""
            transcript.add_reasoning(
                pieces if isinstance(pieces, str) else "".join(p.text or "" for p in pieces)
            )
        case "function_call" | "custom_tool_call":
            name = full_name(item.namespace, required(f"{path}.name", item.name))
            is_custom = item.type == "custom_tool_call"
            arguments = as_arguments(item.input or "") if is_custom else item.arguments
            transcript.add_call(item.call_id, name, arguments)
        case "function_call_output" | "custom_tool_call_output":
            transcript.add_result(item.call_id, _parts(transcript, item.output, f"{path}.output"))
        case "current_time_reminder":
            now = required(f"{path}.current_time", item.current_time)
            transcript.add_message("developer", [transcript.text(f"The time is {now}.", path)])
        case "additional_tools" | "mcp_list_tools" | "reasoning_deadline":
            pass  # they have nothing for the conversation
        case other if other.endswith("_call"):  # of one of OpenAI's own tools, in an earlier turn
            transcript.add_call(item.call_id, other.removesuffix("_call"), _payload(item))
        case other if other.endswith("_output"):
            transcript.add_foreign_result(item.call_id, _payload(item))
        case other:
            raise unsupported(f"{path}.type", other)


def _payload(item: Item) -> Json:
    is_image = item.type == "image_generation_call"
    left_out = _BOOKKEEPING | {"result"} if is_image else _BOOKKEEPING
    return item.model_dump(exclude=left_out, exclude_none=True, by_alias=True)


def _parts(transcript: Transcript, given: object, path: str) -> list[ContentPart]:
    if isinstance(given, str):
        return [transcript.text(given, path)]
    parts = []
    for index, piece in enumerate(required(path, given)):
        own = f"{path}[{index}]"
        if not isinstance(piece, Piece):
            raise invalid(own, "must be an object with a type, and its text or image_url")
        if piece.type in ("input_text", "output_text", "text", "refusal"):
            parts.append(transcript.text(piece.refusal or piece.text, own))
        elif piece.type != "input_image":
            raise unsupported(f"{own}.type", piece.type)
        elif piece.image_url is None:
            raise invalid(f"{own}.image_url", "is required: no file_id is known here")
        else:
            parts.append(transcript.image(piece.image_url, piece.detail, own))
    return parts


def _tool_lists(body: ResponsesBody) -> dict[str, list[ResponseTool]]:
    """The body's tools and those that input items add, by their JSON paths."""
    lists = {"tools": body.tools or []}
    for path, item in _items(body).items():
        if item.type in ("additional_tools", "tool_search_output") and isinstance(item.tools, list):
            lists[f"{path}.tools"] = item.tools
    return lists


def _all_functions(body: ResponsesBody) -> dict[str, Tool]:
    """All functions by their JSON paths. One that an item defines again replaces the earlier."""
    found, paths = dict[str, Tool](), dict[str, str]()
    for path, tools in _tool_lists(body).items():
        own = _functions(tools, path)
        for tool in own.values():
            found.pop(paths.get(tool.function.name, ""), None)
        found |= own
        paths |= {tool.function.name: path for path, tool in own.items()}
    return found


def _functions(
    tools: list[ResponseTool], path: str, namespace: str | None = None
) -> dict[str, Tool]:
    """These tools as chat functions, by their JSON paths."""
    found = {}
    for index, tool in enumerate(tools):
        own = f"{path}[{index}]"
        if tool.type in ("function", "custom"):
            if "direct" not in (tool.allowed_callers or ["direct"]):
                raise unsupported(f"{own}.allowed_callers", tool.allowed_callers)
            name = full_name(namespace, required(f"{own}.name", tool.name))
            function = Function(name=name, **tool.given("description", "parameters", "strict"))
            if tool.type == "custom":
                function.parameters = input_schema(tool.format)
            found[own] = Tool(type="function", function=function)
        elif tool.type == "namespace" and namespace is None:
            members = _functions(
                tool.tools or [], f"{own}.tools", required(f"{own}.name", tool.name)
            )
            if members and tool.description:  # a chat has no other place for it
                first = next(iter(members.values())).function
                first.description = f"{tool.description}\n\n{first.description or ''}".rstrip()
            found |= members
        elif (kind := next(filter(tool.type.startswith, _HOSTED_TOOLS), None)) is None:
            raise unsupported(f"{own}.type", tool.type)
        elif kind not in _warned_of:
            _warned_of.add(kind)
            logger.warning("Skipping the hosted tool %s, here and in later requests.", kind)
    return found


def _choose(tools: dict[str, Tool], choice: Choice | str | None) -> tuple[dict[str, Tool], Any]:
    if not isinstance(choice, Choice):
        return tools, choice
    if choice.type == "allowed_tools":
        listed = _functions(choice.tools or [], "tool_choice.tools").values()
        allowed = {tool.function.name for tool in listed}
        return {path: t for path, t in tools.items() if t.function.name in allowed}, choice.mode
    if choice.type not in ("function", "custom"):
        raise unsupported("tool_choice.type", choice.type)
    name = required("tool_choice.name", choice.name)
    return tools, Tool(type="function", function=Function(name=name))


def _format(given: TextFormat) -> ResponseFormat:
    if given.type == "json_schema":
        required("text.format.schema", given.definition)
    return ResponseFormat(type=given.type, json_schema=given)


async def _answer(router: Router, request_id: int, body: ResponsesBody) -> Answer:
    model = router.registry.model
    request = await translate(router, lambda: responses_request(body, model))
    tools = [tool for tool in body.tools or () if not tool.type.startswith(_HOSTED_TOOLS)]
    echoed = body.model_copy(update={"tools": tools, "model": body.model or model.name})
    settings = echoed.model_dump(include=ResponseWriter.ECHOED, by_alias=True, exclude_none=True)
    for name, value in settings.items():
        try:
            json.dumps(value, allow_nan=False)
        except ValueError:
            raise invalid(name, "has a number that is not finite") from None
    _, *brought = _tool_lists(body).values()
    more_tools = (tool.model_dump(exclude_none=True) for tools in brought for tool in tools)
    writer = ResponseWriter(request, request_id, settings, more_tools)
    return await writer.answer(router, request_id)


def _names(body: ResponsesBody) -> dict[str, str]:
    return body.names("input", "text.format") | {
        "max_tokens": "max_output_tokens",
        "reasoning_effort": "reasoning.effort",
    }


ROUTES = {"/v1/responses": Route(ResponsesBody, _answer, _names, generates=True, last_event="")}
