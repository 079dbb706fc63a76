"""One row of a file of prompts: our own, ShareGPT's, an OpenAI batch's, or any table's."""

import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from ..load.prompts import Messages, Prompt
from .cells import read_counts
from .columns import Columns
from .rows import Row

BYTES_PER_TOKEN = 4
"""For a reply's length. With no tokenizer in it, every server and model gets the same load."""

_LENGTH_KEYS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_UNSENT_KEYS = ("tools", "response_format", "n")  # of those that change how much work it is
_TEXT_PARTS = ("text", "input_text", "output_text")
_SPEAKERS = {"human": "user", "user": "user", "system": "system"}  # any other is the model


class LeftOut(Exception):
    """A sound row that makes no request. The message completes "rows ..."."""


class PromptRow(NamedTuple):
    format: str  # in words, for a report
    prompt: Prompt
    length: int | None = None
    """The output's, if the row has one for us."""
    guessed_length: int | None = None
    """One that the row only suggests, and which `--output-length` overrides."""
    note: str = ""


def read_row(row: Row, columns: Columns, as_chat: bool) -> PromptRow:
    """`as_chat` is for ShareGPT, which can go as messages or as plain text."""
    if columns:
        found = _table_row(row, columns)
    elif row.has("prompt") or row.has("messages"):
        found = PromptRow("prompt", _prompt_or_messages(row), _max_tokens(row))
    elif row.has("conversations") or row.has("conversation"):
        found = _sharegpt_row(row, as_chat)
    elif isinstance(body := row.get("body"), dict):
        found = _batch_row(row.within(body), str(row.get("url") or ""))
    else:
        keys = ", ".join(map(str, row.headings))[:200]
        raise row.error(
            f"it has neither a prompt nor messages, but {keys or 'nothing'}. Name the one to send, "
            "as in --columns prompt=text"
        )
    try:
        json.dumps(found.prompt, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise row.error("the text is not UTF-8. Save the file as UTF-8") from None
    return found


def _table_row(row: Row, columns: Columns) -> PromptRow:
    for heading in columns.values():
        if not row.has(heading):
            raise row.error(f"{heading} is missing. It has {', '.join(row.headings)[:200]}")
    if not (value := row.get(columns["prompt"])):
        raise LeftOut("with an empty prompt")
    is_chat = _is_list_of(value, lambda each: isinstance(each, dict))
    prompt = _messages(row, value) if is_chat else _prompt(row, value, columns["prompt"])
    if "output" in columns:
        if not (length := read_counts([row], columns["output"])[0]):
            raise LeftOut("with a length of 0, as failed requests have")
        return PromptRow("table", prompt, length)
    if "reply" in columns:
        return _with_reply("table", prompt, str(row.get(columns["reply"]) or ""))
    return PromptRow("table", prompt)


def _sharegpt_row(row: Row, as_chat: bool) -> PromptRow:
    """The first question, and the length of its answer. Many rows begin in mid-conversation."""
    turns = row.get("conversations") or row.get("conversation") or []
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise row.error("conversations must be a list of objects, each with from and value")
    system = row.get("system")
    messages = [{"role": "system", "content": system}] if system and isinstance(system, str) else []
    for turn in map(row.within, turns):
        speaker = turn.get("from") or turn.get("role")
        text = turn.get("value") or turn.get("content") or ""
        if not isinstance(speaker, str) or not isinstance(text, str):
            raise row.error("each turn of conversations must have from and value, as text")
        if role := _SPEAKERS.get(speaker.strip().lower()):
            messages += [{"role": role, "content": text}] if text else []
        elif any(message["role"] == "user" for message in messages):
            prompt = messages if as_chat else "\n\n".join(each["content"] for each in messages)
            return _with_reply("ShareGPT", prompt, text)
    raise LeftOut("with no question that is answered")


def _with_reply(form: str, prompt: Prompt, reply: str) -> PromptRow:
    if not reply:
        raise LeftOut("with an empty reply")
    length = math.ceil(len(reply.encode(errors="replace")) / BYTES_PER_TOKEN)
    return PromptRow(form, prompt, guessed_length=length)


def _batch_row(body: Row, url: str) -> PromptRow:
    route = url.partition("?")[0].strip().rstrip("/").rpartition("/")[2].lower()
    if route == "responses":
        items, instructions = body.get("input"), body.get("instructions")
        items = [{"role": "user", "content": items}] if isinstance(items, str) else items
        if _is_list_of(items, lambda item: isinstance(item, dict)):
            if not all(body.within(item).has("role") for item in items):
                raise LeftOut("with input that is not a message")
            items = [{"role": "system", "content": instructions}] * bool(instructions) + items
        prompt = _messages(body, items, "input")
    elif route in ("completions", ""):
        prompt = _prompt_or_messages(body)
    else:
        raise LeftOut(f"for {url[:60]}, which generates no text")
    unsent = [key for key in _UNSENT_KEYS if body.get(key) not in (None, 1, [])]
    note = f"The file's {' and '.join(unsent)} fields are left out." if unsent else ""
    return PromptRow("OpenAI batch", prompt, guessed_length=_max_tokens(body), note=note)


def _prompt_or_messages(row: Row) -> Prompt:
    prompt, messages = row.get("prompt"), row.get("messages")
    if prompt is None and messages is None:
        raise row.error("it has neither a prompt nor messages")
    if prompt is not None and messages is not None:
        raise row.error("it has both a prompt and messages. Keep one")
    return _prompt(row, prompt, "prompt") if messages is None else _messages(row, messages)


def _prompt(row: Row, value: Any, name: str) -> Prompt:
    if not (isinstance(value, str) and value) and not _is_list_of(value, _is_token_id):
        raise row.error(f"{name} must be text or a list of token ids, and not empty")
    return value


def _messages(row: Row, value: Any, name: str = "messages") -> Messages:
    problem = f"{name} must be a list of objects, each with a role and text as content"
    if not _is_list_of(value, lambda each: isinstance(each, dict) and "role" in each):
        raise row.error(problem)
    messages = []
    for message in value:
        content = message.get("content")
        if _is_list_of(content, lambda part: isinstance(part, dict)):
            if any(part.get("type") not in _TEXT_PARTS for part in content):
                raise LeftOut("with images, sound or files")
            content = "\n".join(str(part.get("text", "")) for part in content)
        elif content is None and message.get("tool_calls"):
            content = ""
        if not isinstance(content, str):
            raise row.error(problem)
        messages.append(message | {"content": content})
    return messages


def _max_tokens(row: Row) -> int | None:
    for key in _LENGTH_KEYS:
        if row.get(key) not in (None, ""):
            if (count := read_counts([row], key)[0]) == 0:
                raise row.error(f"{key} must be at least 1")
            return count
    return None


def _is_list_of(value: Any, check: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and bool(value) and all(map(check, value))


def _is_token_id(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**31
