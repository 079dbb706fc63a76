"""The public traces of Azure, Mooncake and BurstGPT. They give times and lengths, but no text."""

import contextlib
import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Iterator, Set
from pathlib import Path
from typing import NamedTuple

from ...core.utils.errors import SetupError
from ..load.prompts import Segment, SyntheticPrompt
from ..load.workload import RequestSpec, Workload
from .cells import read_counts, read_offsets, read_timestamps
from .rows import Row, plain_name, read_rows

MOONCAKE_BLOCK_LENGTH = 512  # the tokens that one of `hash_ids` stands for

# A heading such as `Timestamp (ms)` overrides the format's own unit.
_TIME_UNITS_S = {
    name: unit_s
    for unit_s, names in {
        60.0: "min minutes",
        1.0: "s sec secs seconds",
        1e-3: "ms msec millis milliseconds",
        1e-6: "us µs microseconds",
        1e-9: "ns nanoseconds",
    }.items()
    for name in names.split()
}


class Format(NamedTuple):
    name: str
    time_column: str
    input_column: str
    output_column: str
    time_unit_s: float | None  # None for dates

    @property
    def columns(self) -> tuple[str, str, str]:
        return self.time_column, self.input_column, self.output_column

    def fits(self, names: Set[str]) -> bool:
        """Two columns are enough for a match, so that an error can name the missing third."""
        return sum(plain_name(column) in names for column in self.columns) >= 2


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


def read_trace(path: Path, max_requests: int, length_scale: float = 1.0) -> Trace:
    """Reads a trace's first requests, at their own times. The columns' names give the format."""
    all_rows = read_rows(path, lambda names: any(form.fits(names) for form in FORMATS))
    with contextlib.closing(all_rows):
        form, rows, left_out = _take_rows(path, all_rows, max_requests)
        has_more = _has_more(all_rows)
    if form.time_unit_s is None:
        times_s = read_timestamps(rows, form.time_column)
    else:
        unit_s = _TIME_UNITS_S.get(rows[0].remark_on(form.time_column), form.time_unit_s)
        times_s = [time * unit_s for time in read_offsets(rows, form.time_column)]
    inputs, outputs = read_counts(rows, form.input_column), read_counts(rows, form.output_column)
    requests, num_misfits = [], 0
    for index, row in enumerate(rows):
        hash_ids = _hash_ids(row)
        num_blocks = math.ceil(inputs[index] / MOONCAKE_BLOCK_LENGTH)
        num_misfits += bool(hash_ids) and not num_blocks - 1 <= len(hash_ids) <= num_blocks
        prompt = _prompt(index, hash_ids, inputs[index], length_scale)
        requests.append(RequestSpec(prompt, _scaled(outputs[index], length_scale), times_s[index]))

    notes = [f"Left out rows {reason}: {count:,}." for reason, count in left_out.items()]
    if times_s != sorted(times_s):
        notes.append("The trace's rows are not in order of time, so they were sorted.")
    if num_misfits:
        notes.append(
            f"Rows whose hash_ids are not one for every {MOONCAKE_BLOCK_LENGTH} tokens: "
            f"{num_misfits}. Each id was still taken to stand for that many."
        )
    workload = Workload(tuple(sorted(requests, key=lambda spec: spec.time_s)))
    return Trace(form.name, workload, notes, has_more)


def _take_rows(
    path: Path, rows: Iterator[Row], limit: int
) -> tuple[Format, list[Row], Counter[str]]:
    """Returns the format, its first `limit` requests, and the count of skipped rows by reason."""
    first = next(rows, None)
    form = first and next((form for form in FORMATS if form.fits(first.cells.keys())), None)
    if first is None or form is None:
        known = "; ".join(f"{form.name}: {', '.join(form.columns)}" for form in FORMATS)
        raise SetupError(f"{path} has no rows under the columns of a known trace ({known}).")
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


def _why_no_request(row: Row, form: Format) -> str | None:
    time, *lengths = (str(row.get(column)).lower() for column in form.columns)
    if any(re.fullmatch(r"0+([.,]0*)?(e[+-]?\d+)?", length) for length in lengths):
        return "with a length of 0, as failed requests have"
    if row.delimiter and not re.search(r"\d", time + "".join(lengths)):
        return "with no numbers, such as units"
    return "of totals" if plain_name(time) in ("total", "totals", "sum") else None


def _has_more(rows: Iterator[Row]) -> bool:
    try:
        return next(rows, None) is not None
    except SetupError:  # in a row that is not used
        return True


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
