"""A workload from a user's own prompts."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ...core.utils.errors import SetupError
from ..load.prompts import UserPrompt
from ..load.workload import Lengths, RequestSpec, Workload, arrival_times, draw_lengths
from .columns import Columns, has_columns, parse_columns
from .prompt_rows import BYTES_PER_TOKEN, LeftOut, PromptRow, read_row
from .rows import Row, describe_left_out, describe_start, has_more, read_rows
from .traces import Trace


def read_prompts(
    path: Path,
    num_requests: int,
    output_length: Lengths,
    *,
    is_length_given: bool = False,
    columns: str | None = None,
    as_chat: bool = False,
    repeat: bool = False,
    burstiness: float = 1.0,
    seed: int = 0,
) -> Trace:
    """Reads the first prompts, at one a second.

    `output_length` is for rows with no length. If it `is_length_given`, it is also for those that
    only suggest one. With `repeat`, a file of too few starts again, under a new tag.
    """
    named = {} if columns is None else parse_columns(columns, ["prompt"], ["output", "reply"])
    if "output" in named and "reply" in named:
        raise SetupError("--columns gives both output and reply. Keep one, to set the length.")
    headings, left_out = list(named.values()) or ["prompt"], Counter[str]()
    with contextlib.closing(read_rows(path, lambda names: has_columns(names, headings))) as rows:
        found = _take_rows(rows, num_requests, named, as_chat, left_out)
        is_partial = has_more(rows)
    if not found:
        raise SetupError(_why_empty(path, named, left_out))
    count = num_requests if repeat else len(found)
    outputs = draw_lengths(output_length, count, f"{seed}/outputs")
    requests = []
    for index, time_s in enumerate(arrival_times(count, burstiness, seed)):
        lap, position = divmod(index, len(found))
        row = found[position]
        length = row.length or (None if is_length_given else row.guessed_length) or outputs[index]
        requests.append(RequestSpec(UserPrompt(row.prompt, lap), length, time_s))

    notes = describe_left_out(left_out)
    notes += dict.fromkeys(row.note for row in found if row.note)
    if not is_length_given and (guess := next((r for r in found if r.guessed_length), None)):
        basis = f"its reply in the file, at {BYTES_PER_TOKEN} bytes a token"
        basis = "its max_tokens allows" if guess.format == "OpenAI batch" else basis
        notes.append(f"Each output is as long as {basis}. --output-length overrides that.")
    return Trace(found[0].format, Workload(tuple(requests), seed), notes, is_partial)


def _take_rows(
    rows: Iterator[Row], limit: int, columns: Columns, as_chat: bool, left_out: Counter[str]
) -> list[PromptRow]:
    taken = []
    for row in rows:
        try:
            taken.append(read_row(row, columns, as_chat))
        except LeftOut as reason:
            left_out[str(reason)] += 1
        if len(taken) == limit:
            break
    return taken


def _why_empty(path: Path, columns: Columns, left_out: Counter[str]) -> str:
    if left_out:
        return f"{path} has no prompt to send, only rows {' or '.join(left_out)}."
    if columns:
        headings = ", ".join(columns.values())
        return f"{path} has no rows under the columns {headings}.{describe_start(path)}"
    return (
        f'{path} has no prompts. Write one on each line, as in {{"prompt": "Hello"}}, or name a '
        "table's column, as in --columns prompt=question."
    )
