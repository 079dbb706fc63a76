"""What a format of tool calls has to say: how calls are written, found and read."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ....core.utils.json_text import json_rule
from ..schemas.parts import closed
from ..schemas.relaxing import ToolSchema
from .reader import Reader

Json = dict[str, Any]
Call = tuple[str, Json]
"""A function's name, and its arguments."""
Spell = Callable[[str], str]
"""Text as a run of literals in Lark's syntax."""

NAME = "NAME"  # in `CallFormat.head`


@dataclass(frozen=True)
class CallFormat:
    """Calls come in groups: `opening`, `lead`, each as `head`, arguments and `tail`, `closing`."""

    reader: type[Reader]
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
    bare_start: str = ""
    """What starts a line with a call whose `opening` was dropped, if that can be told."""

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

    def argument_rules(self, rule: str, tool: ToolSchema, spell: Spell) -> Iterator[str]:
        """In Lark's syntax. Each function's schema is a document of its own, so `$ref`s hold."""
        yield f"{rule}: {json_rule(tool.enforceable(closed(tool.root)))}"
