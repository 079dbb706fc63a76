"""A format of tool calls: how its calls are written, and the base class that parses them."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ....core.utils.json_text import json_rule
from ..schemas.parts import closed
from ..schemas.relaxing import ToolSchema
from .call_buffer import CallBuffer
from .cursor import Cursor, Reading

Json = dict[str, Any]
Call = tuple[str, Json]
"""A function's name, and its arguments."""
Spell = Callable[[str], str]
"""Text as a run of literals in Lark's syntax."""

NAME = "NAME"  # in `CallFormat.head`


@dataclass(frozen=True)
class CallFormat:
    """Calls come in groups: `opening`, `lead`, each as `head`, arguments and `tail`, `closing`."""

    reader: "type[Reader]"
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


class Reader:
    def __init__(
        self, form: CallFormat, cursor: Cursor, buffer: CallBuffer, in_reasoning: bool
    ) -> None:
        self.form = form
        self.cursor = cursor
        self.buffer = buffer
        self.in_reasoning = in_reasoning

    def read(self, is_bare: bool) -> Reading[None]:
        """A group of calls, from its opening, or if it `is_bare` from the format's `bare_start`.

        It reads at least a character, and may raise `MalformedError`.
        """
        raise NotImplementedError

    def has_finished(self) -> Reading[bool]:
        """Whether the model ends its reply here, which is as good as a closing tag."""
        return (yield from self.cursor.is_at_end()) and not self.cursor.is_cut
