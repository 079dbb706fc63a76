"""Rows of JSON Lines, a JSON array or CSV, however an editor or a spreadsheet has saved them.

Files are read only as far as they are used: a public trace can have millions of rows.
"""

import csv
import functools
import io
import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...core.utils.errors import SetupError
from ...core.utils.text_files import detect_encoding

_MISSING = object()
_MAX_TITLE_LINES = 50
_LINES_AT_A_TIME = 1000
_LONGEST_CELL = 16 << 20  # characters. The csv module's own limit is less than a long prompt.
_DELIMITERS = ",;\t|"
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip file. Save it as CSV, or unpack it",
    b"\xd0\xcf\x11\xe0": "a workbook. Save it as CSV",
    b"\x1f\x8b": "compressed. Unpack it with gunzip",
    b"PAR1": "a Parquet file. Export it as CSV or JSON Lines",
}
# The longest start that splits no character: whole UTF-16 units, the last made of ASCII bytes.
_WHOLE_CHARACTERS = re.compile(rb"(?:..)*[\0-\x7f]{2}", re.DOTALL)
_REMARKS = ("//", "#", "```")
_BETWEEN_ITEMS = re.compile(rf"(?:[\s,\[\]\ufeff]|(?:{'|'.join(_REMARKS)}).*)*+")


class TruncatedLine(SetupError):
    """The last line is not whole, as when its writer was killed or ran out of disk."""


class Row(NamedTuple):
    path: Path
    line: int
    cells: dict[str, Any]  # by `plain_name`
    headings: Collection[str]  # the columns' names, as they were written
    delimiter: str = ""  # none in JSON
    item: int = 0  # its place in a JSON array, which may be all on one line

    def get(self, column: str) -> Any:
        value = self._find(column)
        return None if value is _MISSING else value

    def has(self, column: str) -> bool:
        return self._find(column) is not _MISSING

    def within(self, fields: dict[str, Any]) -> "Row":
        """An object that is nested in this one."""
        cells = {plain_name(key): value for key, value in fields.items()}
        return self._replace(cells=cells, headings=fields.keys())

    def _find(self, column: str) -> Any:
        """A dot reaches into a JSON object, as in `usage.prompt_tokens`."""
        if (value := self.cells.get(plain_name(column), _MISSING)) is _MISSING and "." in column:
            outer, _, rest = column.partition(".")
            if isinstance(fields := self.get(outer), dict):
                return self.within(fields)._find(rest)
        return value

    def remark_on(self, column: str) -> str:
        """Returns what the column's heading has in brackets, such as a unit."""
        heading = next((h for h in self.headings if plain_name(h) == plain_name(column)), "")
        found = re.search(r"[(\[](.*)[)\]]", heading)
        return found[1].strip().lower() if found else ""

    def error(self, problem: str) -> SetupError:
        return _error(self.path, self.line, problem, self.item)


@functools.lru_cache(1024)
def plain_name(column: str) -> str:
    """`ContextTokens`, `context_tokens` and `Context Tokens (n)` are one column."""
    return re.sub(r"\(.*\)|\[.*\]|[\W_]", "", column).casefold()


def read_rows(
    path: Path, is_header: Callable[[set[str]], bool] = lambda names: False
) -> Generator[Row]:
    """Yields rows from the first JSON object on, or from below the first line that `is_header`."""
    with _open_text(path) as file:
        for number, line in enumerate(itertools.islice(file, _MAX_TITLE_LINES), start=1):
            line = line.removeprefix("\ufeff")
            if start := re.match(r"\s*(?:(\{)|\[\s*(?:\{|$))", line):
                lines = _as_utf_8(itertools.chain([line], file), file.encoding)
                yield from (_json_rows if start[1] else _array_rows)(path, lines, number)
                return
            for delimiter in _DELIMITERS:
                cells = next(csv.reader([line[:10_000]], delimiter=delimiter), [])
                if is_header(set(map(plain_name, cells))):
                    yield from _csv_rows(path, file, number, cells, delimiter)
                    return


def has_more(rows: Iterator[Row]) -> bool:
    try:
        return next(rows, None) is not None
    except SetupError:  # in a row that is not used
        return True


def describe_start(path: Path) -> str:
    """A sentence for an error, by which a user can see what the columns are really called."""
    if not path.is_file():  # a pipe cannot be read again
        return ""
    with _open_text(path) as file:
        line = file.readline(200).strip("\ufeff \n")
    return f" It starts with {line!r}." if line else ""


def describe_left_out(counts: Counter[str]) -> list[str]:
    return [f"Left out rows {reason}: {count:,}." for reason, count in counts.items()]


def _open_text(path: Path) -> io.TextIOWrapper:
    try:
        file = io.BufferedReader(io.FileIO(path), 1 << 16)
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    start = file.peek()
    for magic, problem in _NOT_TEXT.items():
        if start.startswith(magic):
            file.close()
            raise SetupError(f"{path} is {problem}.")
    encoding = detect_encoding(whole[0] if (whole := _WHOLE_CHARACTERS.match(start)) else b"")
    # A bad byte is harmless in an unused column, and is reported in a prompt.
    errors = "replace" if encoding == "utf_16" else "surrogateescape"
    return io.TextIOWrapper(file, encoding, errors)


def _as_utf_8(lines: Iterator[str], encoding: str) -> Iterator[str]:
    """JSON has no code pages, so what looks like one is UTF-8 with bad bytes."""
    if encoding.startswith("utf"):
        return lines
    data = (line.encode(encoding, "surrogateescape") for line in lines)
    return (line.decode(errors="surrogateescape") for line in data)


def _array_rows(path: Path, lines: Iterator[str], number: int) -> Iterator[Row]:
    """Decodes one item at a time, since ShareGPT's array has hundreds of megabytes."""
    decode, text, end, item = json.JSONDecoder().raw_decode, "", 0, 1
    while True:
        start = _BETWEEN_ITEMS.match(text, end).end()  # pyright: ignore[reportOptionalMemberAccess]
        number += text.count("\n", end, start)
        try:
            cells, end = decode(text, start)
        except json.JSONDecodeError as error:
            is_cut = error.pos == len(text)  # no string or number spans lines
            count = _LINES_AT_A_TIME + text.count("\n", start)
            if is_cut and (more := "".join(itertools.islice(lines, count))):
                text, end = text[start:] + more, 0
                continue
            if start == len(text):
                return
            number += text.count("\n", start, error.pos)
            raise _error(path, number, f"this is not whole JSON ({error.msg})", item) from None
        except (ValueError, RecursionError) as error:
            raise _error(path, number, f"this cannot be read ({error})", item) from None
        yield _json_row(Row(path, number, {}, (), item=item), cells)
        number, item = number + text.count("\n", start, end), item + 1


def _json_row(place: Row, cells: Any) -> Row:
    if not isinstance(cells, dict):
        raise place.error("this is not a JSON object")
    return place.within(cells)


def _json_rows(path: Path, lines: Iterator[str], first_number: int) -> Iterator[Row]:
    numbered = enumerate(lines, start=first_number)
    for number, line in numbered:
        text = line.strip().lstrip("\ufeff").removesuffix(",")
        if not text or text.startswith(_REMARKS):
            continue
        try:
            cells = json.loads(text)
        except (ValueError, RecursionError) as error:
            cause = re.sub(r": line 1 (column \d+).*", r" at \1", str(error))
            failure = _error(path, number, f"this is not one whole JSON object ({cause})")
            is_last = not any(later.strip() for _, later in numbered)
            raise (TruncatedLine(*failure.args) if is_last else failure) from None
        yield _json_row(Row(path, number, {}, ()), cells)


def _csv_rows(
    path: Path, lines: Iterable[str], header_number: int, headings: list[str], delimiter: str
) -> Iterator[Row]:
    names = list(map(plain_name, headings))
    csv.field_size_limit(_LONGEST_CELL)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            number, cells = header_number + reader.line_num, [cell.strip() for cell in cells]
            if any(cells[len(names) :]):
                problem = f"it has {len(cells)} cells, and the header has {len(names)}"
                raise _error(path, number, f"{problem}. Quote any that holds {delimiter!r}")
            if any(cells) and not cells[0].startswith("```"):
                yield Row(path, number, dict(zip(names, cells, strict=False)), headings, delimiter)
    except csv.Error as error:
        raise _error(path, header_number + reader.line_num, str(error)) from None


def _error(path: Path, line: int, problem: str, item: int = 0) -> SetupError:
    return SetupError(f"{path}, line {line}{f', item {item}' if item else ''}: {problem}.")
