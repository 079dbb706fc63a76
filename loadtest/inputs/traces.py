"""Traces, which give times and lengths but no text: Azure, Mooncake, BurstGPT or any table."""

import contextlib
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence, Set
from pathlib import Path
from typing import NamedTuple

from ...core.utils.errors import SetupError
from ..load.prompts import Segment, SyntheticPrompt
from ..load.workload import RequestSpec, Workload, arrival_times
from .cells import is_date, may_be_days, read_counts, read_times, read_timestamps
from .columns import has_columns, parse_columns
from .rows import Row, describe_left_out, describe_start, has_more, read_rows

MOONCAKE_BLOCK_LENGTH = 512  # the tokens that one of `hash_ids` stands for
_TABLE = "tabular"  # the format of one whose columns the user has named

# A heading such as `Timestamp (ms)` overrides the format's own unit.
_TIME_UNITS_S = {
    name: unit_s
    for unit_s, names in {
        86_400.0: "days",
        60.0: "min minutes",
        1.0: "s sec secs seconds",
        1e-3: "ms msec millis milliseconds",
        1e-6: "us µs microseconds",
        1e-9: "ns nanoseconds",
    }.items()
    for name in names.split()
}
_TOTALS = ("total", "totals", "sum")
_UNIX_TIMES_S = (1e9, 4e9)  # the years 2001 to 2096


class Format(NamedTuple):
    name: str
    time_column: str  # empty if it has none
    input_column: str
    output_column: str
    time_unit_s: float | None  # None for dates, and for a table whose times must tell

    @property
    def columns(self) -> list[str]:
        return list(filter(None, (self.time_column, self.input_column, self.output_column)))

    def fits(self, names: Set[str]) -> bool:
        return has_columns(names, self.columns)


FORMATS = (
    Format("Azure", "TIMESTAMP", "ContextTokens", "GeneratedTokens", None),
    Format("BurstGPT", "Timestamp", "Request tokens", "Response tokens", 1.0),
    Format("Mooncake", "timestamp", "input_length", "output_length", 0.001),
)


class Trace(NamedTuple):
    format: str
    workload: Workload
    notes: list[str]
    has_more: bool  # rows, after those that were read


def read_trace(
    path: Path, max_requests: int, length_scale: float = 1.0, columns: str | None = None
) -> Trace:
    """Reads the first requests, at their own times. Without `columns`, names give the format."""
    forms = FORMATS
    if columns is not None:
        named = parse_columns(columns, ["input", "output"], ["time"])
        forms = [Format(_TABLE, named.get("time", ""), named["input"], named["output"], None)]
    all_rows = read_rows(path, lambda names: any(form.fits(names) for form in forms))
    with contextlib.closing(all_rows):
        form, rows, left_out = _take_rows(path, all_rows, forms, max_requests)
        is_partial = has_more(all_rows)
    times_s, notes = _read_times(rows, form)
    inputs, outputs = read_counts(rows, form.input_column), read_counts(rows, form.output_column)
    requests, num_misfits = [], 0
    for index, row in enumerate(rows):
        hash_ids = _hash_ids(row)
        num_blocks = math.ceil(inputs[index] / MOONCAKE_BLOCK_LENGTH)
        num_misfits += bool(hash_ids) and not num_blocks - 1 <= len(hash_ids) <= num_blocks
        prompt = _prompt(index, hash_ids, inputs[index], length_scale)
        requests.append(RequestSpec(prompt, _scaled(outputs[index], length_scale), times_s[index]))

    notes += describe_left_out(left_out)
    if times_s != sorted(times_s):
        notes.append("The trace's rows are not in order of time, so they were sorted.")
    if num_misfits:
        notes.append(
            f"Rows whose hash_ids are not one for every {MOONCAKE_BLOCK_LENGTH} tokens: "
            f"{num_misfits}. Each id was still taken to stand for that many."
        )
    workload = Workload(tuple(sorted(requests, key=lambda spec: spec.time_s)))
    return Trace(form.name, workload, notes, is_partial)


def _read_times(rows: list[Row], form: Format) -> tuple[list[float], list[str]]:
    """Returns seconds from the earliest, and a note on anything that had to be assumed."""
    if not (column := form.time_column):
        note = "--columns names no time, so arrivals are Poisson, by default at one a second."
        return arrival_times(len(rows), 1, 0), [note]
    if form.time_unit_s is None and (form.name != _TABLE or is_date(rows[0], column)):
        return read_timestamps(rows, column), []
    times, notes = read_times(rows, column), []
    written = (column.lower(), rows[0].remark_on(column))
    words = [re.findall(r"[^\W_]+", text)[-1:] for text in written]  # as in time_ms
    unit_s = next(
        (_TIME_UNITS_S[w[0]] for w in words if w and w[0] in _TIME_UNITS_S), form.time_unit_s
    )
    if unit_s is None and all(map(may_be_days, times)):
        fix = f"Write 'time={column} (s)' or 'time={column} (days)'"
        raise rows[0].error(f"{column} could be seconds, or a spreadsheet's dates. {fix}")
    if unit_s is None:
        low, high = _UNIX_TIMES_S
        unit_s = next((u for u in (1, 1e-3, 1e-6, 1e-9) if low <= u * times[0] < high), None)
    if unit_s is None:
        notes.append(
            f"{column} was taken to be in seconds. If not, write as in 'time={column} (ms)'."
        )
    earliest = min(times)
    return [round((time - earliest) * (unit_s or 1), 6) for time in times], notes


def _take_rows(
    path: Path, rows: Iterator[Row], forms: Sequence[Format], limit: int
) -> tuple[Format, list[Row], Counter[str]]:
    """Returns the format, its first `limit` requests, and the count of skipped rows by reason."""
    first = next(rows, None)
    form = first and next((form for form in forms if sum(map(first.has, form.columns)) >= 2), None)
    if first is None or form is None:
        raise SetupError(_why_no_rows(path, first, forms))
    taken, left_out = [], Counter[str]()
    for row in itertools.chain([first], rows):
        if reason := _why_no_request(row, form):
            left_out[reason] += 1
            continue
        taken.append(row)
        if len(taken) == limit:
            break
    if not taken:
        raise SetupError(f"{path} has no request to send, only rows {' or '.join(left_out)}.")
    return form, taken, left_out


def _why_no_rows(path: Path, first: Row | None, forms: Sequence[Format]) -> str:
    found = f" It has {', '.join(first.headings)[:200]}." if first else describe_start(path)
    if forms[0].name == _TABLE:
        return f"{path} has no rows under the columns {', '.join(forms[0].columns)}.{found}"
    known = "; ".join(f"{form.name}: {', '.join(form.columns)}" for form in forms)
    return (
        f"{path} has no rows under the columns of a known trace ({known}).{found} Name its own "
        "with --columns input=COLUMN,output=COLUMN,time=COLUMN, or use --prompts if it has text."
    )


def _why_no_request(row: Row, form: Format) -> str | None:
    columns = (form.time_column, form.input_column, form.output_column)
    time, *lengths = (str(row.get(column)).lower() for column in columns)
    if any(re.fullmatch(r"0+([.,]0*)?(e[+-]?\d+)?", length) for length in lengths):
        return "with a length of 0, as failed requests have"
    if row.delimiter and not re.search(r"\d", time + "".join(lengths)):
        return "with no numbers, such as units"
    labels = (time, str(next(iter(row.cells.values()), "")) if row.delimiter else "")
    return "of totals" if any(label.strip(" :").lower() in _TOTALS for label in labels) else None


def _hash_ids(row: Row) -> list[int]:
    hash_ids = row.get("hash_ids") or []
    try:
        if isinstance(hash_ids, str):  # a spreadsheet's cell
            hash_ids = json.loads(f"[{hash_ids.strip('[]')}]")
        return [int(hash_id) for hash_id in hash_ids]
    except (ValueError, TypeError, OverflowError):
        raise row.error("hash_ids is not a list of whole numbers") from None


def _prompt(index: int, hash_ids: list[int], length: int, scale: float) -> SyntheticPrompt:
    """Blocks shrink with the prompt, so that the same part of it is shared at any scale."""
    ends = [round(n * MOONCAKE_BLOCK_LENGTH * scale) for n in range(len(hash_ids) + 1)]
    blocks = [Segment(f"block {id_}", ends[n + 1] - ends[n]) for n, id_ in enumerate(hash_ids)]
    length = _scaled(length, scale)
    return SyntheticPrompt((*blocks, Segment(f"request {index}", length))).clipped(length)


def _scaled(length: int, scale: float) -> int:
    return max(1, round(length * scale))
