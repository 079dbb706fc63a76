"""Copying a JSON value as it streams in, validated and normalized.

Unambiguous slips are repaired: a raw line break, a trailing comma, Python's quotes and literals.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from ....core.utils.json_text import encodable
from .cursor import SPACE, Cursor, MalformedError, Reading

Write = Callable[[str], None]

_MAX_DEPTH = 100
_SCALAR = re.compile(r"[\w.+-]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,299})(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_WORDS = {word: word for word in ("true", "false", "null")}
_WORDS |= {"True": "true", "False": "false", "None": "null"}
_ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_encode = json.JSONEncoder(ensure_ascii=False).encode


def escaped(text: str) -> str:
    """The text escaped for use inside a JSON string."""
    return encodable(_encode(text)[1:-1])


def copy_value(cursor: Cursor, write: Write, depth: int = 0) -> Reading[None]:
    if depth > _MAX_DEPTH:
        raise MalformedError
    yield from cursor.run(SPACE)
    match (yield from cursor.take("{", "[", '"', "'")):
        case "{":
            yield from copy_members(cursor, write, depth)
            write("}")
        case "[":
            yield from _copy_items(cursor, write, depth)
        case "":
            write(_scalar((yield from cursor.run(_SCALAR))))
        case quote:
            write('"')
            yield from _read_characters(cursor, quote, lambda text: write(escaped(text)))
            write('"')


def copy_members(cursor: Cursor, write: Write, depth: int = 0) -> Reading[None]:
    """Copy an object whose first brace has been read. Its last is read, but not written."""
    keys = set[str]()
    write("{")
    while not (yield from cursor.skip("}")):
        if (key := (yield from read_key(cursor))) in keys:
            raise MalformedError
        write(f'{", " * bool(keys)}"{escaped(key)}": ')
        keys.add(key)
        yield from copy_value(cursor, write, depth + 1)
        if (yield from expect(cursor, ",", "}")) == "}":
            break


def read_key(cursor: Cursor) -> Reading[str]:
    key = yield from read_string(cursor, (yield from expect(cursor, '"', "'")))
    yield from expect(cursor, ":")
    return key


def read_string(cursor: Cursor, quote: str) -> Reading[str]:
    """Read a string whose opening `quote` has been read."""
    pieces = list[str]()
    yield from _read_characters(cursor, quote, pieces.append)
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


def _copy_items(cursor: Cursor, write: Write, depth: int) -> Reading[None]:
    separator = ""
    write("[")
    while not (yield from cursor.skip("]")):
        write(separator)
        separator = ", "
        yield from copy_value(cursor, write, depth + 1)
        if (yield from expect(cursor, ",", "]")) == "]":
            break
    write("]")


def _scalar(text: str) -> str:
    if text in _WORDS:
        return _WORDS[text]
    if not _NUMBER.fullmatch(text) or abs(float(text)) == float("inf"):
        raise MalformedError
    return text


def _read_characters(cursor: Cursor, quote: str, write: Write) -> Reading[None]:
    while True:
        text, stop = yield from cursor.until((quote, "\\"))
        if not text and not stop:
            raise MalformedError
        write(text)
        if cursor.advance(len(stop)) == quote:
            return
        if stop:
            write((yield from _read_escape(cursor)))


def _read_escape(cursor: Cursor) -> Reading[str]:
    if (letter := (yield from cursor.characters(1))) in _ESCAPES:
        return _ESCAPES[letter]
    if letter != "u":
        raise MalformedError
    text = yield from _read_code(cursor)
    if "\ud800" <= text < "\udc00" and (yield from cursor.take("\\u")):
        text += yield from _read_code(cursor)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


def _read_code(cursor: Cursor) -> Reading[str]:
    if not re.fullmatch("[0-9a-fA-F]{4}", digits := (yield from cursor.characters(4))):
        raise MalformedError
    return chr(int(digits, 16))
