"""Copying a JSON value as it streams in, validated and normalized.

Unambiguous slips are repaired: a raw line break, a trailing comma, Python's quotes and literals.
"""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from ....core.utils.json_text import encodable
from .cursor import SPACE, Cursor, MalformedError, Reading

Write = Callable[[str], None]

_MAX_DEPTH = 100
_SCALAR = re.compile(r"[\w.+-]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,299})(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_WORDS = {word: word for word in ("true", "false", "null")}
_WORDS |= {"True": "true", "False": "false", "None": "null"}
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_BARE_KEY = re.compile(r"""[^:=,(){}\[\]<>"'\n]*""")
_PYTHONS_OTHER_ESCAPES = frozenset("avN01234567U\n")
_encode = json.JSONEncoder(ensure_ascii=False).encode


class Dialect(NamedTuple):
    """What a format allows in a value, besides JSON."""

    raw_quotes: tuple[tuple[str, str], ...] = ()
    """The starts and ends of strings that have no escapes."""
    has_bare_keys: bool = False
    keeps_backslashes: bool = False
    """Whether escapes are Python's, where an unknown one stands for itself."""

    @property
    def quotes(self) -> tuple[str, ...]:
        return ('"', "'", *(start for start, _ in self.raw_quotes))


JSON = Dialect()


def escaped(text: str) -> str:
    """The text escaped for use inside a JSON string."""
    return encodable(_encode(text)[1:-1])


def copy_value(
    cursor: Cursor, write: Write, dialect: Dialect = JSON, depth: int = 0
) -> Reading[None]:
    if depth > _MAX_DEPTH:
        raise MalformedError
    yield from cursor.run(SPACE)
    match (yield from cursor.take("{", "[", *dialect.quotes)):
        case "{":
            yield from copy_members(cursor, write, dialect, depth)
            write("}")
        case "[":
            yield from _copy_items(cursor, write, dialect, depth)
        case "":
            write(_scalar((yield from cursor.run(_SCALAR))))
        case quote:
            write('"')
            yield from _read_characters(cursor, quote, lambda text: write(escaped(text)), dialect)
            write('"')


def copy_members(
    cursor: Cursor, write: Write, dialect: Dialect = JSON, depth: int = 0, is_call: bool = False
) -> Reading[None]:
    """Copy an object whose first brace has been read. Its last is read, but not written.

    If it `is_call`, the members are keyword arguments in parentheses.
    """
    keys, end = set[str](), ")" if is_call else "}"
    write("{")
    while not (yield from cursor.skip(end)):
        if (key := (yield from read_key(cursor, dialect, is_call))) in keys:
            raise MalformedError
        write(f'{", " * bool(keys)}"{escaped(key)}": ')
        keys.add(key)
        yield from copy_value(cursor, write, dialect, depth + 1)
        if (yield from expect(cursor, ",", end)) == end:
            break


def read_key(cursor: Cursor, dialect: Dialect = JSON, is_call: bool = False) -> Reading[str]:
    if quote := (yield from cursor.skip(*dialect.quotes)):
        key = yield from read_string(cursor, quote, dialect)
    else:
        may_be_bare = is_call or dialect.has_bare_keys
        yield from cursor.run(SPACE)
        if not (key := (yield from cursor.run(_BARE_KEY)).strip() if may_be_bare else ""):
            raise MalformedError
    yield from expect(cursor, "=" if is_call else ":")
    return key


def read_string(cursor: Cursor, quote: str, dialect: Dialect = JSON) -> Reading[str]:
    """Read a string whose opening `quote` has been read."""
    pieces = list[str]()
    yield from _read_characters(cursor, quote, pieces.append, dialect)
    return "".join(pieces)


def expect(cursor: Cursor, *literals: str) -> Reading[str]:
    if not (found := (yield from cursor.skip(*literals))):
        raise MalformedError
    return found


def parse_value(text: str) -> Any:
    """Parse a text that holds exactly one value."""
    cursor, pieces = Cursor(), list[str]()
    cursor.add(text)
    cursor.end(is_cut=False)
    next(copy_value(cursor, pieces.append), None)  # at the end nothing waits
    if text[len(cursor.release()) :].strip():
        raise MalformedError
    return json.loads("".join(pieces))


def _copy_items(cursor: Cursor, write: Write, dialect: Dialect, depth: int) -> Reading[None]:
    separator = ""
    write("[")
    while not (yield from cursor.skip("]")):
        write(separator)
        separator = ", "
        yield from copy_value(cursor, write, dialect, depth + 1)
        if (yield from expect(cursor, ",", "]")) == "]":
            break
    write("]")


def _scalar(text: str) -> str:
    if text in _WORDS:
        return _WORDS[text]
    if not _NUMBER.fullmatch(text) or abs(float(text)) == float("inf"):
        raise MalformedError
    return text


def _read_characters(cursor: Cursor, quote: str, write: Write, dialect: Dialect) -> Reading[None]:
    raw_end = dict(dialect.raw_quotes).get(quote)
    stops = (raw_end,) if raw_end else (quote, "\\")
    while True:
        text, stop = yield from cursor.until(stops)
        if not text and not stop:
            raise MalformedError
        write(text)
        if cursor.advance(len(stop)) == stops[0]:
            return
        if stop:
            write((yield from _read_escape(cursor, dialect)))


def _read_escape(cursor: Cursor, dialect: Dialect) -> Reading[str]:
    if (letter := (yield from cursor.characters(1))) in _ESCAPES:
        return _ESCAPES[letter]
    if dialect.keeps_backslashes and letter != "u" and letter not in _PYTHONS_OTHER_ESCAPES:
        return (yield from _read_code(cursor, 2)) if letter == "x" else f"\\{letter}"
    if letter != "u":
        raise MalformedError
    text = yield from _read_code(cursor)
    if "\ud800" <= text < "\udc00" and (yield from cursor.take("\\u")):
        text += yield from _read_code(cursor)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


def _read_code(cursor: Cursor, length: int = 4) -> Reading[str]:
    digits = yield from cursor.characters(length)
    if not re.fullmatch(f"[0-9a-fA-F]{{{length}}}", digits):
        raise MalformedError
    return chr(int(digits, 16))
