"""Rewriting tools, earlier calls and their results into a form that a chat template takes."""

import hashlib
import itertools
import json
import re
from collections import deque
from collections.abc import Iterator

from ..schemas.parts import Json
from .format import CallFormat
from .json_formats import HERMES, KIMI_K2, MISTRAL
from .regions.harmony import HARMONY

REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")  # templates read one of them

_EXAMPLE = ("function_name", {"argument_name": "value"})
_KNOWS_ANSWERS = re.compile(r"""== *['"]tool['"]""")


def fit_calls(messages: list[Json], form: CallFormat) -> list[Json]:
    """Give earlier calls the ids and the order that the format's templates need."""
    if form.opening == MISTRAL.opening:
        _shorten_ids(messages)
    elif form is KIMI_K2:
        _number_ids(messages)
    return list(_one_call_each(messages)) if form is HARMONY else messages


def _shorten_ids(messages: list[Json]) -> None:
    """Mistral's templates refuse any id but one of nine letters and digits."""

    def fit(holder: Json, key: str) -> None:
        if not re.fullmatch("[A-Za-z0-9]{9}", given := str(holder.get(key, ""))):
            holder[key] = hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]

    for message in messages:
        if message["role"] == "tool":
            fit(message, "tool_call_id")
        for call in message.get("tool_calls", ()):
            fit(call, "id")


def _number_ids(messages: list[Json]) -> None:
    """Kimi's templates name a call's tool only in its id, which counts the conversation's calls."""
    numbers, new_ids = itertools.count(), dict[str, deque[str]]()
    for message in messages:
        if "tool_calls" in message:
            new_ids = {}  # a client may use the same ids at every turn, or none
        for call in message.get("tool_calls", ()):
            new_id = f"functions.{call['function']['name']}:{next(numbers)}"
            new_ids.setdefault(call["id"], deque()).append(new_id)
            call["id"] = new_id
        if message["role"] == "tool" and (ids := new_ids.get(str(message.get("tool_call_id", "")))):
            message["tool_call_id"] = ids.popleft()


def _one_call_each(messages: list[Json]) -> Iterator[Json]:
    """gpt-oss's template shows one call of a message, and takes the next answer to be its answer.

    It shows text beside a call as reasoning, and refuses to show both.
    """
    left = deque(messages)
    while left:
        if "tool_calls" not in (message := left.popleft()):
            yield message
            continue
        answers = dict[str, deque[Json]]()
        while left and left[0]["role"] == "tool":
            answers.setdefault(str(left[0].get("tool_call_id", "")), deque()).append(left.popleft())
        thought = "\n".join(
            str(message[key]) for key in ("thinking", "content") if message.get(key)
        )
        for index, call in enumerate(message["tool_calls"]):
            turn = {"role": "assistant", "content": "", "tool_calls": [call]}
            yield turn | dict.fromkeys(REASONING_KEYS, thought) if thought and not index else turn
            if own := answers.get(call["id"]):
                yield own.popleft()
        yield from itertools.chain.from_iterable(answers.values())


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
