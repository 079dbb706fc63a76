"""Numbers and dates, as different countries write them.

`1.250` and `01/02/2024` each have two readings. A column is parsed both ways, and the way that
fits every row wins. If both fit and their values differ, the column is refused as ambiguous.
"""

import itertools
import re
import unicodedata
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import lru_cache, partial
from typing import Any

import dateutil.parser
from babel import Locale
from babel.numbers import parse_decimal

from .rows import Row

Parser = Callable[[str], float]
"""Raises `ValueError` with a message that completes "the value ..., which"."""

_MAX_COUNT = 10**8
_LOCALES = {",": Locale("en"), ".": Locale("de")}  # by their thousands separators
_DATE_AND_TIME = re.compile(r"(.+?)[T, ]+(\d\d?:\d\d(:\d\d)?[-+:.,\d APMZ]*)")
_SPREADSHEET_DAYS = (36_526, 73_051)  # the years 2000 to 2100, as days from 1900
_DATE_HINT = "Format the column as yyyy-mm-dd hh:mm:ss.000"


def read_counts(rows: Sequence[Row], column: str) -> list[int]:
    readings = _readings(rows, column, [partial(_count, mark) for mark in _separators(rows)])
    return [int(count) for count in _choose_numbers(rows, column, readings)]


def is_date(row: Row, column: str) -> bool:
    return bool(re.search(r":|\d[-/]\d", _text(row, column)))


def may_be_days(time: float) -> bool:
    """Whether a spreadsheet may have written a date as this number."""
    return _SPREADSHEET_DAYS[0] <= time < _SPREADSHEET_DAYS[1]


def read_times(rows: Sequence[Row], column: str) -> list[float]:
    """Reads a column of times that are plain numbers."""
    readings = _readings(rows, column, [partial(_number, mark) for mark in _separators(rows)])
    return _choose_numbers(rows, column, _prefer_ordered(readings))


def read_timestamps(rows: Sequence[Row], column: str) -> list[float]:
    """Reads a column of dates with times, as seconds from the earliest."""
    readings = _readings(rows, column, [partial(_timestamp, first) for first in (True, False)])
    offsets = [_from_earliest(reading) for reading in _prefer_ordered(readings)]
    return _agreed(rows, column, offsets, f"could have the day or the month first. {_DATE_HINT}")


def _separators(rows: Sequence[Row]) -> str:
    """The thousands separators to try. In JSON, a point always marks decimals."""
    return ",." if rows[0].delimiter else ","


def _readings(rows: Sequence[Row], column: str, parsers: list[Parser]) -> list[list[float]]:
    """The column by each parser that accepts every row. If none does, the furthest error wins."""
    texts = [_text(row, column) for row in rows]
    readings, failures = [], []
    for parse in parsers:
        values: list[float] = []
        try:
            values.extend(map(parse, texts))
            readings.append(values)
        except ValueError as error:
            failures.append((len(values), str(error)))
    if not readings:
        index, problem = max(failures, key=lambda failure: failure[0])
        raise rows[index].error(f"{column} is {texts[index][:40]!r}, which {problem}")
    return readings


def _text(row: Row, column: str) -> str:
    cell: Any = row.get(column)
    if not row.has(column):
        raise row.error(f"{column} is missing")
    if cell is None or cell == "":
        raise row.error(f"{column} has no value")
    return " ".join(unicodedata.normalize("NFKC", str(cell)).split())


def _choose_numbers(rows: Sequence[Row], column: str, readings: list[list[float]]) -> list[float]:
    if rows[0].delimiter in ("", ","):  # where decimals have a comma, cells have semicolons
        return readings[0]
    problem = "could have decimals or thousands. Save it without thousands separators"
    return _agreed(rows, column, readings, problem)


def _agreed(
    rows: Sequence[Row], column: str, readings: list[list[float]], problem: str
) -> list[float]:
    for row, one, other in zip(rows, readings[0], readings[-1], strict=True):
        if one != other:
            raise row.error(f"{column} is {_text(row, column)!r}, which {problem}")
    return readings[0]


def _prefer_ordered(readings: list[list[float]]) -> list[list[float]]:
    ordered = [r for r in readings if all(a <= b for a, b in itertools.pairwise(r))]
    return ordered or readings


def _from_earliest(times: list[float]) -> list[float]:
    earliest = min(times)
    return [round(time - earliest, 6) for time in times]


def _number(separator: str, text: str) -> float:
    try:
        if text.isdecimal():  # by far the commonest case, and Babel is slow
            return float(text)
        grouped = re.sub("[ '\u2019]", separator, text).removeprefix("+")
        if abs(number := float(parse_decimal(grouped, _LOCALES[separator], strict=True))) < 1e100:
            return number
    except (ValueError, ArithmeticError):
        pass
    raise ValueError("is not a number")


def _count(separator: str, text: str) -> float:
    count = _number(separator, text)
    if not (count.is_integer() and 0 <= count <= _MAX_COUNT):
        raise ValueError("is not a number of tokens")
    return count


def _timestamp(is_day_first: bool, text: str) -> float:
    """In seconds, from an origin that is the same for all dates of one format."""
    if re.fullmatch(r"\d+[.,]\d+", text):
        days = float(text.replace(",", "."))
        if may_be_days(days):
            return days * 86_400
    if re.fullmatch(r"[\d:.,]+", text) and ":" in text:  # Excel's default for such times
        raise ValueError(f"has lost its date, as in a spreadsheet's display. {_DATE_HINT}")
    # dateutil reads GMT+1 as POSIX does, as an hour behind.
    match = _DATE_AND_TIME.fullmatch(text.upper().replace("UTC", "").replace("GMT", "").strip())
    if match is None:
        raise ValueError("is not a date and time like 2023-11-16 18:15:46.68")
    if match[3] is None:
        raise ValueError(f"has lost its seconds. {_DATE_HINT}")
    # The parsers refuse PM on a 24-hour clock, and a second that is a leap or was rounded up.
    time = re.sub(r"^((?:1[3-9]|2\d):.*?) ?PM", r"\1", match[2])
    time, extra_s = re.subn(r"^(\d+:\d+):60", r"\1:59", time)
    try:
        moment = _parse_datetime(f"{_iso_date(match[1], is_day_first)} {time}")
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() + extra_s
    except (ValueError, OverflowError):
        raise ValueError(f"is not a date that can be read. {_DATE_HINT}") from None


@lru_cache(1024)  # a trace has few dates, and dateutil is slow
def _iso_date(text: str, is_day_first: bool) -> str:
    parts = [part[:3] if part.isalpha() else part for part in re.findall(r"\d+|[A-Z]{3,}", text)]
    numbers = [int(part) for part in parts if part.isdecimal()] or [0]
    is_year_first = numbers[0] > 31
    is_day_first = not is_year_first and (is_day_first or "." in text or len(numbers) < 3)
    date, other = (
        _parse_datetime(" ".join(parts), dayfirst=is_day_first, fuzzy=True, default=default).date()
        for default in (datetime(2000, 1, 1), datetime(2004, 3, 3))
    )
    # dateutil fills in what is missing, and swaps a day and a month that do not fit.
    if date != other or not (
        is_year_first or numbers[0] == (date.day if is_day_first else date.month)
    ):
        raise ValueError(text)
    return date.isoformat()


def _parse_datetime(text: str, **options: Any) -> datetime:
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        return dateutil.parser.parse(text, **options)
