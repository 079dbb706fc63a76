"""A conversation into a prompt."""

import re
from typing import Any

from splitserve.v1.chat_pb2 import ChatMessage
from splitserve.v1.inference_pb2 import Request

from ..core.errors import RequestError, invalid
from ..core.json_text import parse_object
from ..core.limits import MAX_MESSAGES
from ..core.validation.checks import check_count
from . import hermes
from .image_parts import marked_text, with_parts
from .tokenizer import Tokenizer
from .tools import offered_tools

ROLES = ("system", "developer", "user", "assistant", "tool")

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
    variables = parse_object("chat_template_kwargs", options.chat_template_kwargs)

    def render(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> str:
        opens = opens_turn and not continues
        messages = list(map(with_parts, messages)) if tokenizer.takes_images else messages
        return tokenizer.render_chat(messages, opens, continues, variables, tools)

    if _READS_TOOLS.search(tokenizer.chat_template(bool(tools))):
        prompt = render(messages, tools)
    else:
        try:
            prompt = render(hermes.spell_out(messages, tools, may_add_system=True), [])
        except RequestError:  # as from a template that takes no system message
            prompt = render(hermes.spell_out(messages, tools, may_add_system=False), [])
    return prompt.encode(errors="backslashreplace").decode()  # JSON may hold half a character


def _for_template(message: ChatMessage, path: str) -> dict[str, Any]:
    if message.role not in ROLES:
        raise invalid(f"{path}.role", f"must be one of {', '.join(ROLES)}")
    plain = parse_object(f"{path}.other_fields", message.other_fields)
    plain.pop("tool_calls", None)
    plain |= {"role": message.role, "content": marked_text(message)}
    if message.tool_call_id:
        plain["tool_call_id"] = message.tool_call_id
    for index, call in enumerate(message.tool_calls):
        arguments = parse_object(f"{path}.tool_calls[{index}].arguments", call.arguments)
        function = {"name": call.name, "arguments": arguments}
        plain.setdefault("tool_calls", []).append(
            {"id": call.id, "type": "function", "function": function}
        )
    return plain
