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

Call = tuple[str, Json]
"""A function's name, and its arguments."""
Spell = Callable[[str], str]
"""Converts text to a run of literals in Lark's syntax."""

NAME = "NAME"  # in `CallFormat.head`
TokenOf = Callable[[str], int | None]
"""The id of the token that spells a tag, if there is one."""

TEXT = "TEXT: /(?s:.*)/"


@dataclass(frozen=True)
class CallFormat:
    """Calls come in groups: `opening`, `lead`, each as `head`, arguments and `tail`, `closing`."""

    reader: "type[Reader]"
    tags: tuple[str, ...]
    """The markers for which a tokenizer may have a single token."""
    opening: str
    """If it is empty, a reply is either one call or text."""
    head: str
    tail: str = ""
    lead: str = ""
    closing: str = ""
    separator: str | None = None  # within a group, if that may have several
    between: str | None = None  # groups, if a reply may have several
    bare_start: str = ""
    """What starts a line with a call that lacks its `opening`, if that can be recognized."""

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


def spelled(text: str, tags: Sequence[str], token_of: TokenOf) -> str:
    ids = {tag: token_id for tag in tags if (token_id := token_of(tag)) is not None}
    parts = re.split(f"({'|'.join(map(re.escape, ids))})", text) if ids else [text]
    return " ".join(
        f"<[{ids[part]}]>" if part in ids else json.dumps(part) for part in parts if part
    )


def text_up_to(rule: str, tag: str, token_of: TokenOf) -> str:
    """A rule for text up to a tag. It must be lazy, unless the tag is a token that text lacks."""
    return f"{rule}{'[lazy]' * (token_of(tag) is None)}: TEXT {spelled(tag, [tag], token_of)}"


def call_grammar(
    form: CallFormat,
    schemas: dict[str, ToolSchema],
    allows_many: bool,
    token_of: TokenOf,
    otherwise: Json | str | None,
) -> str:
    """`otherwise` is what may replace the calls: nothing (None), any `text`, or a JSON schema."""

    def spell(text: str) -> str:
        return spelled(text, form.tags, token_of)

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
        rules += ["start: calls | answer", f"answer: {json_rule(otherwise)}"]
    elif form.opening:
        rules += ["start: (opened group)* TEXT", text_up_to("opened", form.opening, token_of)]
    else:
        rules.append(r"start: calls | /\s*[^{\s](?s:.*)/")
    size_bytes = 0
    for index, (name, schema) in enumerate(schemas.items()):
        head = spell(form.head.replace(NAME, name))
        rules.append(f"call_{index}: {head} arguments_{index} {spell(form.tail)}")
        for rule in form.argument_rules(f"arguments_{index}", schema, spell):
            check_grammar_size(size_bytes := size_bytes + len(rule))
            rules.append(rule)
    return "\n".join(rules)
