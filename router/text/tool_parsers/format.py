"""A format of tool calls: how they are written, their Lark grammar, and a reader's base class."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ....core.utils.json_text import json_rule
from ..schemas.parts import Json, closed
from ..schemas.relaxing import ToolSchema, check_grammar_size
from .call_buffer import CallBuffer
from .cursor import Cursor, Reading
from .json_values import JSON, Dialect
from .layout import Layout

Call = tuple[str, Json]
"""A function's name, and its arguments."""

NAME, INDEX = "NAME", "INDEX"  # in `CallFormat.head`
TokenOf = Callable[[str], int | None]
"""The id of the token that spells a tag, if there is one."""

TEXT = "TEXT: /(?s:.*)/"


class Speller:
    """Converts text to a run of literals in Lark's syntax. A tag that is a token is its id."""

    def __init__(self, tags: Sequence[str], token_of: TokenOf) -> None:
        self._ids = {tag: token_id for tag in tags if (token_id := token_of(tag)) is not None}
        self._tags = re.compile(f"({'|'.join(map(re.escape, self._ids)) or '(?!)'})")

    def __call__(self, text: str) -> str:
        parts = filter(None, self._tags.split(text))
        return " ".join(f"<[{self._ids[p]}]>" if p in self._ids else json.dumps(p) for p in parts)

    def up_to(self, rule: str, end: str) -> str:
        """Rules for any text and then `end`. That must be lazy, but for a token that text lacks."""
        first, *rest = self._tags.split(end)
        if not first.strip() and rest:
            return f"{rule}: TEXT {self(''.join(rest))}"
        return f"{rule}: {rule}_text {self(''.join(rest))}\n{rule}_text[lazy]: TEXT {self(first)}"


@dataclass(frozen=True)
class CallFormat:
    """Calls come in groups: `opening`, `lead`, each as `head`, arguments and `tail`, `closing`."""

    reader: "type[Reader]"
    tags: tuple[str, ...]
    """The markers for which a tokenizer may have a single token."""
    opening: str
    """If it is empty, a reply is either one group or text."""
    head: str
    tail: str = ""
    lead: str = ""
    closing: str = ""
    separator: str | None = None  # within a group, if that may have several
    between: str | None = None  # groups, if a reply may have several
    bare_start: str = ""
    """What starts a line with a call that lacks its `opening`, if that can be recognized."""
    dialect: Dialect = JSON
    layout: Layout | None = None
    """For a format that also delimits reasoning and content."""

    @property
    def allows_many(self) -> bool:
        return self.separator is not None or self.between is not None

    @property
    def first_character(self) -> str:
        """Of a reply with calls, in a format with no `opening`."""
        return (self.lead + self.head)[0]

    def head_parts(self, name: str) -> list[str]:
        """A call's head, split where the call's number goes."""
        return [part.replace(NAME, name) for part in self.head.split(INDEX)]

    def write(self, calls: Sequence[Call]) -> str:
        each = [
            str(index).join(self.head_parts(name)) + self.write_arguments(arguments) + self.tail
            for index, (name, arguments) in enumerate(calls)
        ]
        groups = each if self.separator is None else [self.separator.join(each)] * bool(each)
        return (self.between or "").join(
            self.opening + self.lead + g + self.closing for g in groups
        )

    def write_arguments(self, arguments: Json) -> str:
        return json.dumps(arguments, ensure_ascii=False)

    def argument_rules(self, rule: str, tool: ToolSchema, spell: Speller) -> Iterator[str]:
        """Lark rules for the arguments. Each schema stays a whole document, so `$ref`s resolve."""
        yield f"{rule}: {json_rule(tool.enforceable(closed(tool.root)))}"


@dataclass
class Reader:
    form: CallFormat
    cursor: Cursor
    buffer: CallBuffer
    in_reasoning: bool

    def read(self, is_bare: bool) -> Reading[None]:
        """Parse a group of calls, from its opening, or from `bare_start` if it `is_bare`.

        It reads at least a character, and may raise `MalformedError`.
        """
        raise NotImplementedError

    def has_finished(self) -> Reading[bool]:
        """Whether the model ends its reply here, which is as good as a closing tag."""
        return (yield from self.cursor.is_at_end()) and not self.cursor.is_cut


def call_grammar(
    form: CallFormat,
    schemas: dict[str, ToolSchema],
    allows_many: bool,
    token_of: TokenOf,
    otherwise: Json | str | None,
) -> str:
    """`otherwise` is what may replace the calls: nothing (None), any `text`, or a JSON schema."""
    spell = Speller(form.tags, token_of)
    texts = [region.examples for region in form.layout.of_kind("content")] if form.layout else []

    def more(separator: str | None, rule: str) -> str:
        return f" ({spell(separator)} {rule})*" if allows_many and separator is not None else ""

    choices = " | ".join(f"call_{index}" for index in range(len(schemas)))
    rules = [
        f"calls: {spell(form.opening)} group{more(form.between, f'{spell(form.opening)} group')}",
        f"group: {spell(form.lead)} call{more(form.separator, 'call')} {spell(form.closing)}",
        f"call: {choices}",
        TEXT,
    ]
    if otherwise is None:
        rules.append("start: calls")
    elif isinstance(otherwise, dict):
        opening = spell(texts[0][0]) if texts else ""
        rules += [f"start: calls | {opening} answer", f"answer: {json_rule(otherwise)}"]
    elif texts:
        rules.append(f"opened: {' | '.join(spell(opening) for opening, _ in texts)}")
        rules.append("start: (opened closed)* (calls | opened (TEXT | closed))")
        rules.append(spell.up_to("closed", texts[0][1]) if texts[0][1] else "closed: TEXT")
    elif form.opening:
        rules += ["start: (opened group)* TEXT", spell.up_to("opened", form.opening)]
    else:
        rules.append(rf"start: calls | /\s*[^\{form.first_character}\s](?s:.*)/")
    size_bytes = 0
    for index, (name, schema) in enumerate(schemas.items()):
        head = " /[0-9]{1,6}/ ".join(map(spell, form.head_parts(name)))
        rules.append(f"call_{index}: {head} arguments_{index} {spell(form.tail)}")
        for rule in form.argument_rules(f"arguments_{index}", schema, spell):
            check_grammar_size(size_bytes := size_bytes + len(rule))
            rules.append(rule)
    return "\n".join(rules)
