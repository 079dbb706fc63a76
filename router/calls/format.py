"""What a format of tool calls has to say: how calls are written, found and read."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ...core.json_text import JSON_STYLE

Json = dict[str, Any]
Call = tuple[str, Json]
"""A function's name, and its arguments."""
Spell = Callable[[str], str]
"""Text as a run of literals in Lark's syntax."""

NAME = "NAME"  # in `CallFormat.head`

_STRING = r'"(?:[^"\\]|\\.)*+"?'  # it may not have ended yet
_BRACKETS = re.compile(rf"{_STRING}|[\[\]{{}}]", re.DOTALL)


@dataclass(frozen=True)
class CallFormat:
    """Calls come in groups: `opening`, `lead`, each as `head`, arguments and `tail`, `closing`."""

    tags: tuple[str, ...]
    """Those parts of the rest that a tokenizer may have a token for."""
    opening: str
    """If it is empty, a reply is either one call or text."""
    head: str
    tail: str = ""
    lead: str = ""
    closing: str = ""
    separator: str | None = None  # within a group, if that may have several
    between: str | None = None  # groups, if a reply may have several

    @property
    def allows_many(self) -> bool:
        return self.separator is not None or self.between is not None

    def write(self, calls: Sequence[Call]) -> str:
        each = [self.head.replace(NAME, n) + self.write_arguments(a) + self.tail for n, a in calls]
        groups = each if self.separator is None else [self.separator.join(each)] * bool(each)
        return (self.between or "").join(
            self.opening + self.lead + g + self.closing for g in groups
        )

    def write_arguments(self, arguments: Json) -> str:
        return json.dumps(arguments, ensure_ascii=False)

    def argument_rules(self, rule: str, schema: Json, spell: Spell) -> list[str]:
        """In Lark's syntax. Each function's schema is a document of its own, so `$ref`s hold."""
        return [f"{rule}: {json_rule(schema)}"]

    def may_end(self, held: str, num_new: int) -> bool:
        """A quick look, so that a long call is not searched again at every token."""
        return self.closing in held[-num_new - len(self.closing) :]

    def find_end(self, text: str) -> int | None:
        """Of the group that it starts with, well made or not. More text never changes this."""
        found = re.finditer(f"{_STRING}|{re.escape(self.closing)}", text, re.DOTALL)
        return next((match.end() for match in found if match[0] == self.closing), None)

    def read(self, group: str) -> list[Call]:
        """Without its opening. If it is malformed, any of `MALFORMED` may be raised."""
        raise NotImplementedError

    def typed(self, arguments: Json, schema: str, is_enforced: bool) -> Json:
        """For a format whose text alone does not tell the types."""
        return arguments


MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError)


def json_rule(schema: Json) -> str:
    return f"%json {json.dumps({'x-guidance': JSON_STYLE} | schema)}"


def parse_json(text: str) -> Any:
    """Models often leave a line break in a string as it is."""
    return json.loads(text, strict=False)


def end_of_json(text: str, start: int) -> int | None:
    """Where the bracket at `start` is closed."""
    depth = 0
    for match in _BRACKETS.finditer(text, start):
        depth += (match[0] in "[{") - (match[0] in "]}")
        if not depth:
            return match.end()
    return None
