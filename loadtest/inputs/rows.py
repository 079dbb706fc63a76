"""Rows of JSON Lines or CSV, however an editor or a spreadsheet has saved them.

Files are read only as far as they are used: a public trace can have millions of rows.
"""

import csv
import functools
import io
import itertools
import json
import re
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...core.utils.errors import SetupError
from ...core.utils.text_files import detect_encoding

_MAX_TITLE_LINES = 50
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


class TruncatedLine(SetupError):
    """The last line is not whole, as when its writer was killed or ran out of disk."""


class Row(NamedTuple):
    path: Path
    line: int
    cells: dict[str, Any]  # by `plain_name`
    headings: Collection[str]  # the columns' names, as they were written
    delimiter: str = ""  # none in JSON

    def get(self, column: str) -> Any:
        return self.cells.get(plain_name(column))

    def remark_on(self, column: str) -> str:
        """Returns what the column's heading has in brackets, such as a unit."""
        heading = next((h for h in self.headings if plain_name(h) == plain_name(column)), "")
        found = re.search(r"[(\[](.*)[)\]]", heading)
        return found[1].strip().lower() if found else ""

    def error(self, problem: str) -> SetupError:
        return _error(self.path, self.line, problem)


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
            if re.match(r"\s*\[\s*(\{|$)", line):
                raise SetupError(
                    f"{path} is one JSON array. `jq -c '.[]'` makes it one object a line."
                )
            if line.lstrip().startswith("{"):
                yield from _json_rows(path, itertools.chain([line], file), number, file.encoding)
                return
            for delimiter in _DELIMITERS:
                cells = next(csv.reader([line[:10_000]], delimiter=delimiter), [])
                if is_header(set(map(plain_name, cells))):
                    yield from _csv_rows(path, file, number, cells, delimiter)
                    return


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


def _json_rows(path: Path, lines: Iterable[str], first_number: int, encoding: str) -> Iterator[Row]:
    if not encoding.startswith("utf"):  # JSON has no code pages, so it is UTF-8 with bad bytes
        data = (line.encode(encoding, "surrogateescape") for line in lines)
        lines = (line.decode(errors="surrogateescape") for line in data)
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
        if not isinstance(cells, dict):
            raise _error(path, number, "this is not a JSON object")
        by_name = {plain_name(key): value for key, value in cells.items()}
        yield Row(path, number, by_name, cells.keys())


def _csv_rows(
    path: Path, lines: Iterable[str], header_number: int, headings: list[str], delimiter: str
) -> Iterator[Row]:
    names = list(map(plain_name, headings))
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


def _error(path: Path, line: int, problem: str) -> SetupError:
    return SetupError(f"{path}, line {line}: {problem}.")
