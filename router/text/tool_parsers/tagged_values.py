"""Values between tags. A string has no quotes, so only the schema can tell "1" from 1."""

import contextlib
import json
import re
from typing import Any

from ....core.utils.json_text import encodable
from ..schemas.parts import Json
from .cursor import MalformedError
from .json_values import Write, escaped, parse_value

NOTES = {"type", "title", "description", "default", "examples", "$comment"}

_TYPE_NAMES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
    str: {"string"},
}
_STARTS = {"array": "[", "object": "{"}
_LOOKAHEAD = 16  # characters, which are more than any word of JSON has
_MAY_BE_SCALAR = re.compile(r"\s*(?:[-+.0-9eE]*|true|false|null|True|False|None)\s*")
_MAX_MARKS = 16
_BEFORE_STRAY = re.compile(r"\n*+[\w.-]*+\n*+<[^<>\n]*+>|\n")  # what is left of a key


def is_bare(schema: Json) -> bool:
    return schema.get("type") == "string" and schema.keys() <= NOTES


def python_words(schema: Json) -> list[str]:
    """Python's spellings of a plain boolean, which many templates write."""
    return ["True", "False"] if schema.get("type") == "boolean" and schema.keys() <= NOTES else []


def words_of(schema: Json) -> list[str]:
    """The allowed strings, if the schema is an enum of strings."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    is_words = isinstance(values, list) and all(isinstance(value, str) for value in values)
    return values if is_words and values and not schema.get("nullable") else []


class ValueType:
    def __init__(self, schema: Any, root: Json, is_enforced: bool) -> None:
        schema = schema if isinstance(schema, dict) else {}
        self._names = {"string"} if words_of(schema) else _types(schema, root)
        self.json_starts = tuple(start for name, start in _STARTS.items() if name in self._names)
        """A value that starts with one of these is JSON, or else malformed."""
        self._unsure_starts = tuple[str, ...]()
        self._is_quoted = is_enforced and not is_bare(schema) and not words_of(schema)
        if self._is_quoted:  # only a grammar quotes a string
            self.json_starts = ("[", "{", '"')
        elif "string" in self._names:
            self.json_starts, self._unsure_starts = (), self.json_starts

    def is_string(self, start: str) -> bool:
        """Whether every text that starts with `start` is a string."""
        is_unsure = start.lstrip().startswith(self._unsure_starts)
        return self._names == {"string"} or not (is_unsure or _MAY_BE_SCALAR.fullmatch(start))

    def fits(self, text: str) -> bool:
        return "string" in self._names or not isinstance(self.value_of(text), str)

    def value_of(self, text: str) -> Any:
        """Parse the text. If it is no other type that the schema allows, it is a string."""
        if self._names != {"string"}:
            with contextlib.suppress(MalformedError):
                value = parse_value(text)
                if self._is_quoted or self._names & _TYPE_NAMES[type(value)] - {"string"}:
                    return value
        return text


class ValueWriter:
    """Writes a value's text as JSON, as soon as it is sure to be a string."""

    def __init__(self, kind: ValueType, write: Write) -> None:
        self._kind = kind
        self._write = write
        self._pieces: list[str] = []
        self._size = 0
        self._marks: list[int] = []
        self._is_string = False

    @property
    def last(self) -> str:
        """Its last character, if any."""
        return self._pieces[-1][-1] if self._pieces else ""

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def add(self, text: str) -> None:
        if not text:
            return
        self._pieces.append(text)
        was_short, self._size = self._size < _LOOKAHEAD, self._size + len(text)
        if self._is_string:
            self._write(escaped(text))
        elif was_short and self._size >= _LOOKAHEAD:
            whole = self.text
            if self._kind.is_string(whole[:_LOOKAHEAD]):
                self._is_string = True
                self._write(f'"{escaped(whole)}')

    def close(self) -> None:
        if self._is_string:
            self._write('"')
        else:
            text = json.dumps(self._kind.value_of(self.text), ensure_ascii=False)
            self._write(encodable(text))

    def mark(self) -> None:
        self._marks.append(self._size)

    def marked_texts(self) -> list[str]:
        """What follows each of the last marks, if that starts a line or with a tag."""
        whole = self.text if self._marks else ""
        starts = (_BEFORE_STRAY.match(whole, at) for at in self._marks[-_MAX_MARKS:])
        return [whole[start.end() :].strip() for start in starts if start]


def _types(schema: Any, root: Json, depth: int = 4) -> set[str]:
    """The JSON types that a schema allows, which is all of them if it does not say."""
    match schema if depth else None:
        case {"nullable": True, **rest}:  # as OpenAPI has it
            return _types(rest, root, depth) | {"null"}
        case {"type": str() | list() as kind}:
            kinds = {kind} if isinstance(kind, str) else set(map(str, kind))
            return kinds | {"number"} if "integer" in kinds else kinds  # which may be written 1.0
        case {"const": value}:
            return _TYPE_NAMES[type(value)]
        case {"enum": list(values)}:
            return {kind for value in values for kind in _TYPE_NAMES[type(value)]}
        case {"$ref": str(path)} if named := re.fullmatch(r"#/([^/]+)/([^/]+)", path):
            shared = root.get(named[1])
            return _types(isinstance(shared, dict) and shared.get(named[2]), root, depth - 1)
        case {"anyOf": [*options]} | {"oneOf": [*options]} | {"allOf": [_] as options}:
            return {kind for option in options for kind in _types(option, root, depth - 1)}
    return set().union(*_TYPE_NAMES.values())
