"""A user's own prompts, as JSON Lines."""

import contextlib
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...core.utils.errors import SetupError
from ..load.prompts import Prompt, UserPrompt
from ..load.workload import Lengths, RequestSpec, Workload, arrival_times, draw_lengths
from .cells import read_counts
from .rows import Row, read_rows

_LENGTH_KEYS = ("max_tokens", "max_completion_tokens")


def read_prompts(
    path: Path,
    num_requests: int,
    output_length: Lengths,
    *,
    repeat: bool = False,
    burstiness: float = 1.0,
    seed: int = 0,
) -> Workload:
    """Reads the first prompts, at one a second. `output_length` is for lines with no `max_tokens`.

    With `repeat`, a file of too few starts again, under a tag that the server has not cached.
    """
    with contextlib.closing(read_rows(path)) as all_rows:
        rows = list(itertools.islice(all_rows, num_requests))
    if not rows:
        raise SetupError(f'{path} has no prompts. Write one on each line: {{"prompt": "Hello"}}.')
    lines = [(_prompt(row), _max_tokens(row)) for row in rows]
    count = num_requests if repeat else len(lines)
    outputs = draw_lengths(output_length, count, f"{seed}/outputs")
    requests = []
    for index, time_s in enumerate(arrival_times(count, burstiness, seed)):
        lap, line = divmod(index, len(lines))
        prompt, max_tokens = lines[line]
        requests.append(RequestSpec(UserPrompt(prompt, lap), max_tokens or outputs[index], time_s))
    return Workload(tuple(requests), seed)


def _prompt(row: Row) -> Prompt:
    prompt, messages = row.get("prompt"), row.get("messages")
    if prompt is None and messages is None:
        raise row.error("it has neither a prompt nor messages")
    if prompt is not None and messages is not None:
        raise row.error("it has both a prompt and messages. Keep one")
    if messages is not None and not _is_list_of(messages, _is_message):
        raise row.error("messages must be a list of objects, each with a role and text as content")
    is_text = isinstance(prompt, str) and prompt
    if prompt is not None and not is_text and not _is_list_of(prompt, _is_token_id):
        raise row.error("prompt must be text or a list of token ids, and not empty")
    content: Any = prompt or messages
    try:
        json.dumps(content, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise row.error("the text is not UTF-8. Save the file as UTF-8") from None
    return content


def _max_tokens(row: Row) -> int | None:
    for key in _LENGTH_KEYS:
        if row.get(key) is not None:
            if (count := read_counts([row], key)[0]) == 0:
                raise row.error(f"{key} must be at least 1")
            return count
    return None


def _is_list_of(value: Any, check: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and bool(value) and all(map(check, value))


def _is_token_id(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**31


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value and isinstance(value.get("content"), str)
