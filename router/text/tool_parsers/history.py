"""Rewriting tools, earlier calls and their results into a form that a chat template takes."""

import hashlib
import itertools
import json
import re

from ..schemas.parts import Json
from .format import CallFormat
from .json_formats import HERMES, MISTRAL

_EXAMPLE = ("function_name", {"argument_name": "value"})
_KNOWS_ANSWERS = re.compile(r"""== *['"]tool['"]""")


def fit_ids(messages: list[Json], form: CallFormat) -> None:
    """Mistral's templates refuse any id but one of nine letters and digits."""

    def fit(holder: Json, key: str) -> None:
        if not re.fullmatch("[A-Za-z0-9]{9}", given := str(holder.get(key, ""))):
            holder[key] = hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]

    for message in messages if form.opening == MISTRAL.opening else ():
        if message["role"] == "tool":
            fit(message, "tool_call_id")
        for call in message.get("tool_calls", ()):
            fit(call, "id")


def tools_as_text(
    messages: list[Json], tools: list[Json], form: CallFormat, template: str
) -> list[Json]:
    """Write tools and calls as text, for a template that lists none. DeepSeek's keeps results."""
    keeps_answers = form is not HERMES and _KNOWS_ANSWERS.search(template)
    plain: list[Json] = []
    for are_answers, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if are_answers and not keeps_answers:  # in one turn, as some insist that turns alternate
            plain.append({"role": "user", "content": "\n".join(map(tool_response, run))})
        else:
            plain += (with_calls_as_text(message, form) for message in run)
    if not tools:
        return plain
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    instructions = (
        f"You can call these functions:\n<tools>\n{listed}\n</tools>\n\n"
        f"To call one, write its name and its arguments in this form:\n{form.write([_EXAMPLE])}"
    )
    if plain[0]["role"] in ("system", "developer"):
        return [plain[0] | {"content": f"{plain[0]['content']}\n\n{instructions}"}, *plain[1:]]
    return [{"role": "system", "content": instructions}, *plain]


def tool_response(message: Json) -> str:
    return f"<tool_response>\n{message['content']}\n</tool_response>"


def with_calls_as_text(message: Json, form: CallFormat) -> Json:
    if "tool_calls" not in message:
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    calls = form.write([(function["name"], function["arguments"]) for function in functions])
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return others | {"content": "\n".join(filter(None, [message["content"], calls]))}
