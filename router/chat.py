"""A conversation into a prompt."""

import contextlib
import itertools
import re

from splitserve.v1.chat_pb2 import ChatMessage
from splitserve.v1.inference_pb2 import Request

from ..core.errors import RequestError, invalid
from ..core.json_text import parse_object
from ..core.limits import MAX_MESSAGES
from ..core.validation.checks import check_count
from .calls.format import Json
from .calls.history import fit_ids, spell_out, with_calls_as_text
from .image_parts import marked_text, with_parts
from .tokenizer import Tokenizer
from .tools import offered_tools

ROLES = ("system", "developer", "user", "assistant", "tool")
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_READS_TOOLS = re.compile(r"""\{[%{][^}]*(?<![.'"])\btools\b""")  # and not a message's field


def render_messages(request: Request, tokenizer: Tokenizer) -> str:
    options = request.chat_options
    continues = options.continue_final_message
    if continues and options.add_generation_prompt:
        raise invalid("continue_final_message", "cannot be used with add_generation_prompt")
    opens_turn = options.add_generation_prompt or not options.HasField("add_generation_prompt")
    check_count("messages", request.messages, MAX_MESSAGES)
    messages = [_for_template(m, f"messages[{i}]") for i, m in enumerate(request.messages)]
    tools = offered_tools(request)
    variables = _effort_variables(options.reasoning_effort)
    variables |= parse_object("chat_template_kwargs", options.chat_template_kwargs)
    template, form = tokenizer.chat_template(bool(tools)), tokenizer.call_format
    fit_ids(messages, form)

    def render(messages: list[Json], is_plainest: bool) -> str:
        listed = tools
        if not _READS_TOOLS.search(template):
            messages, listed = spell_out(messages, tools, form, template, not is_plainest), []
        elif "tool_calls" not in template:  # as SmolLM3's, which would drop them
            messages = [with_calls_as_text(message, form) for message in messages]
        messages = _join_runs(messages) if is_plainest else messages
        messages = list(map(with_parts, messages)) if tokenizer.takes_images else messages
        opens = opens_turn and not continues
        prompt = tokenizer.render_chat(messages, opens, continues, variables, listed)
        return prompt.encode(errors="backslashreplace").decode()  # JSON may hold half a character

    # Some templates take only one system message or none, or insist that turns alternate.
    with contextlib.suppress(RequestError):
        return render(messages, is_plainest=False)
    return render(messages, is_plainest=True)


def thinking_switches(is_on: bool) -> Json:
    """Most templates have no effort, but only a switch, by one of two names."""
    return dict.fromkeys(("enable_thinking", "thinking"), is_on)


def _effort_variables(effort: str) -> Json:
    if not effort:
        return {}
    if effort not in EFFORTS:
        raise invalid("reasoning_effort", f"must be one of {', '.join(EFFORTS)}")
    return {"reasoning_effort": effort} | thinking_switches(effort != "none")


def _join_runs(messages: list[Json]) -> list[Json]:
    """Those of the system, or of the user, that follow one another."""
    joined = []
    for role, run in itertools.groupby(
        messages, lambda m: m["role"].replace("developer", "system")
    ):
        first, *_ = own = list(run)
        if role in ("system", "user"):
            own = [first | {"content": "\n\n".join(each["content"] for each in own)}]
        joined += own
    return joined


def _for_template(message: ChatMessage, path: str) -> Json:
    if message.role not in ROLES:
        raise invalid(f"{path}.role", f"must be one of {', '.join(ROLES)}")
    plain = parse_object(f"{path}.other_fields", message.other_fields)
    plain.pop("tool_calls", None)
    plain |= {"role": message.role, "content": marked_text(message)}
    if reasoning := message.reasoning or plain.get("reasoning") or plain.get("reasoning_content"):
        plain |= dict.fromkeys(("reasoning", "reasoning_content"), reasoning)
    if message.tool_call_id:
        plain["tool_call_id"] = message.tool_call_id
    for index, call in enumerate(message.tool_calls):
        arguments = parse_object(f"{path}.tool_calls[{index}].arguments", call.arguments)
        function = {"name": call.name, "arguments": arguments}
        plain.setdefault("tool_calls", []).append(
            {"id": call.id, "type": "function", "function": function}
        )
    return plain
