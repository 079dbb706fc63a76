"""What a request's `tools` and `tool_choice` mean."""

import functools
import re
from typing import Any

from splitserve.v1.chat_pb2 import TOOL_MODE_NONE, TOOL_MODE_REQUIRED, ToolMode
from splitserve.v1.inference_pb2 import Request

from ...core.protocol.requests import grammar_kind
from ...core.tenancy.shared_threads import start_grammar_threads
from ...core.tenancy.tenants import current_tenant
from ...core.utils.errors import RequestError, invalid, rename_param
from ...core.utils.json_text import parse_object
from .chat_template import template_of
from .schemas.relaxing import ToolSchema, current_salt
from .tokenizer import Tokenizer
from .tool_parsers.format import call_grammar

_NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")
_MAX_SCHEMA_BYTES = 2 << 20  # of the enforced tools together, as they are sent
# The parts of llguidance's errors that quote the grammar.
_GRAMMAR_TEXT = re.compile(r"at \d+\(\d+\): | \d+ \| .*| <(state|non-verbose).*")
_threads = functools.cache(start_grammar_threads)
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def may_call(request: Request) -> bool:
    return bool(request.tools) and request.tool_choice.mode != TOOL_MODE_NONE


def must_call(request: Request) -> bool:
    return request.tool_choice.mode == TOOL_MODE_REQUIRED or request.tool_choice.HasField("name")


def is_enforced(request: Request) -> bool:
    """Whether its tools are compiled into a grammar, which includes any JSON response format."""
    has_rules = grammar_kind(request) or any(tool.strict for tool in request.tools)
    return must_call(request) or (may_call(request) and bool(has_rules))


def strict_names(request: Request) -> set[str]:
    """The tools whose arguments the grammar constrains to their schemas, as far as it can."""
    return {tool.name for tool in request.tools if tool.strict or must_call(request)}


def may_call_many(request: Request, tokenizer: Tokenizer) -> bool:
    choice = request.tool_choice
    is_allowed = choice.parallel_tool_calls or not choice.HasField("parallel_tool_calls")
    return is_allowed and not choice.HasField("name") and tokenizer.call_format.allows_many


def offered_tools(request: Request) -> list[dict[str, Any]]:
    """The tools that the model is shown, in OpenAI's shape, which chat templates expect."""
    functions = {}
    for index, tool in enumerate(request.tools):
        if not _NAME.fullmatch(tool.name):
            problem = "must be 1 to 128 letters, digits, underscores, hyphens and dots"
            raise invalid(f"tools[{index}].name", problem)
        if tool.name in functions:
            raise invalid("tools", f"has two that are named {tool.name}")
        schema = parse_object(f"tools[{index}].parameters", tool.parameters) or _NO_ARGUMENTS
        if schema.get("type", "object") != "object":
            raise invalid(f"tools[{index}].parameters", "must be the schema of an object")
        described = {"description": tool.description} if tool.description else {}
        functions[tool.name] = {"name": tool.name, **described, "parameters": schema}
    offered = functions.values() if may_call(request) else ()
    return [{"type": "function", "function": function} for function in offered]


async def enforce_choice_async(request: Request, tokenizer: Tokenizer) -> None:
    """`enforce_choice`, on a thread if there are schemas to compile."""
    if is_enforced(request):
        current_salt.set(request.cache_salt)
        await _threads().run(current_tenant.get(), lambda: enforce_choice(request, tokenizer))
    else:
        enforce_choice(request, tokenizer)


def enforce_choice(request: Request, tokenizer: Tokenizer) -> None:
    """Add the grammar for a request that must call a tool, or that has a strict one."""
    choice = request.tool_choice
    if choice.mode not in ToolMode.values():
        raise invalid("tool_choice", f"must be one of {', '.join(ToolMode.keys())}")
    if must_call(request) and not request.tools:
        raise invalid("tool_choice", "asks for a call, but there are no tools")
    if not may_call(request):
        return
    if tokenizer.backend is None:
        raise invalid("tools", "cannot be used, because the model has no tokenizer")
    if problem := tokenizer.reply_format.why_no_tools:
        raise invalid("tools", f"cannot be used: {problem}. Set tool_parser if a format fits")
    is_guess = tokenizer.reply_format.is_guess and tokenizer.has_chat_template
    if is_guess and template_of(tokenizer, True).writes_unread_calls:
        problem = "cannot be used: the chat template writes calls in a format that is not known"
        raise invalid("tools", f"{problem}. Set tool_parser if the model can write one that is")
    otherwise = _alternative(request, tokenizer)
    functions = [tool["function"] for tool in offered_tools(request)]
    for index, function in enumerate(functions):
        if (layout := tokenizer.call_format.layout) and not layout.can_name(function["name"]):
            raise invalid(f"tools[{index}].name", "does not match the model's response_template")
    if choice.HasField("name"):
        functions = [function for function in functions if function["name"] == choice.name]
        if not functions:
            raise invalid("tool_choice", f"names {choice.name[:128]!r}, which is not in tools")
    if is_enforced(request):
        schemas = _schemas(request, {each["name"]: each["parameters"] for each in functions})
        options = may_call_many(request, tokenizer), tokenizer.added_token_id, otherwise
        request.guided_decoding_params.ebnf = call_grammar(tokenizer.call_format, schemas, *options)


def _schemas(request: Request, parameters: dict[str, Any]) -> dict[str, ToolSchema]:
    """The schemas of the callable tools. One that is not enforced takes any arguments."""
    enforced = strict_names(request) & parameters.keys()
    if sum(len(t.parameters) for t in request.tools if t.name in enforced) > _MAX_SCHEMA_BYTES:
        limit = f"the limit of {_MAX_SCHEMA_BYTES >> 20} MiB"
        raise invalid("tools", f"has schemas to enforce that are over {limit}")
    strict = {tool.name for tool in request.tools if tool.strict}
    return {
        name: ToolSchema(
            own if name in enforced else {},
            name in strict,
            "tools",
            f"has the strict tool {name}, whose schema uses",
        )
        for name, own in parameters.items()
    }


def _alternative(request: Request, tokenizer: Tokenizer) -> dict[str, Any] | str | None:
    """`call_grammar`'s `otherwise`. JSON is allowed beside calls only if a tag tells them apart."""
    kind = grammar_kind(request)
    if kind in ("regex", "ebnf") or (kind and not tokenizer.call_format.opening):
        model = "" if kind in ("regex", "ebnf") else " with this model"
        raise invalid(kind, f"cannot be used with tools{model}, unless tool_choice is none")
    if must_call(request):
        return None
    if kind == "json_schema":
        schema = parse_object(kind, request.guided_decoding_params.json_schema)
        return ToolSchema(schema, True, kind, "uses").enforceable(schema)
    return {"type": "object"} if kind else "text"


def as_tools_error(error: RequestError, request: Request) -> RequestError:
    """Report an error in the tools' grammar as one in `tools`, without quoting the grammar."""
    if error.param != "ebnf" or not is_enforced(request):
        return error
    bare = RequestError(error.status, _GRAMMAR_TEXT.sub("", error.message), "ebnf", error.reason)
    return rename_param(bare, {"ebnf": "tools"})
