"""The formats that put each argument between tags: Qwen3-Coder's, GLM's and MiniMax M2's.

<tool_call>                <tool_call>add
<function=add>             <arg_key>a</arg_key>
<parameter=a>              <arg_value>1</arg_value>
1                          </tool_call>
</parameter>
</function>
</tool_call>
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ....core.utils.json_text import json_rule
from ..schemas.parts import Json
from ..schemas.relaxing import ToolSchema
from .cursor import SPACE, WORD, Reading
from .format import NAME, CallFormat, Speller
from .tagged_reader import Kind, Tag, TaggedReader
from .tagged_values import is_bare, python_words, words_of

_IN_TAG = re.compile(r"[^<>\n]*")


@dataclass(frozen=True, kw_only=True)
class TaggedFormat(CallFormat):
    """An argument is `before_key`, its key, `after_key`, its value, `value_end` and `gap`."""

    before_key: str
    after_key: str
    value_end: str
    gap: str
    quotes_strings: bool = False

    def write_arguments(self, arguments: Json) -> str:
        texts = {
            key: value
            if isinstance(value, str) and not self.quotes_strings
            else json.dumps(value, ensure_ascii=False)
            for key, value in arguments.items()
        }
        return "".join(
            f"{self.before_key}{key}{self.after_key}{text}{self.value_end}{self.gap}"
            for key, text in texts.items()
        )

    def argument_rules(self, rule: str, tool: ToolSchema, spell: Speller) -> Iterator[str]:
        """Arguments come in the schema's order. A string with any constraint is quoted."""
        (schemas, required, others), parts = tool.arguments(), list[str]()
        start, middle, gap = spell(self.before_key), spell(self.after_key), spell(self.gap)
        for index, (key, own) in enumerate(schemas.items()):
            yield self._value_rule(f"{rule}_{index}", own, tool, spell)
            part = f"({start} {spell(key)} {middle} {rule}_{index} {gap})"
            parts.append(part if key in required else f"{part}?")
        if others is not None:
            unlisted = "".join(f" & ~{json.dumps(key)}" for key in schemas)
            yield f"{rule.upper()}_KEY: /[^<>\\n\\x{ord(self.after_key[0]):02x}]+/{unlisted}"
            yield self._value_rule(f"{rule}_other", others or {"type": "string"}, tool, spell)
            parts.append(f"({start} {rule.upper()}_KEY {middle} {rule}_other {gap})*")
        yield f"{rule}: {' '.join(parts)}"

    def _value_rule(self, rule: str, schema: Any, tool: ToolSchema, spell: Speller) -> str:
        """The rule for a value and the tag that ends it."""
        schema, end = schema if isinstance(schema, dict) else {}, spell(self.value_end)
        if is_bare(schema) and not self.quotes_strings:
            return spell.up_to(rule, self.value_end)
        if (words := words_of(schema)) and not self.quotes_strings:
            return f"{rule}: {' | '.join(spell(word + self.value_end) for word in words)}"
        words = [] if self.layout else python_words(schema)  # a response_template may want JSON
        value = " | ".join([f"{rule}_json", *map(spell, words)])
        return f"{rule}: ({value}) {end}\n{rule}_json: {json_rule(tool.enforceable(schema))}"


def _with_line_breaks(*starts: str) -> tuple[str, ...]:
    return (*starts, *(f"\n{start}" for start in starts))


class _Qwen3Coder(TaggedReader):
    VALUE_START, VALUE_END, LAST_TAG = "<parameter", "</parameter>", Kind.TAIL
    STOPS = _with_line_breaks(VALUE_START, VALUE_END, "<function=", "</function>")
    BOUNDS = re.compile(
        r"((?:<function=[\w.-]+>|<tool_call>)\s*+<parameter=|<function=[\w.-]+>\n[^<])"
        r"|</parameter>\s*+(?:</function>|</tool_call>)"
    )

    HEAD_START, KEY_START = "<function=", "<parameter="

    def key_tag(self, key: str) -> str:
        return f"<parameter={key}>\n"

    def read_tag(self) -> Reading[Tag]:
        cursor = self.cursor
        if tag := (yield from self.read_plain_tag()):
            return tag
        start = yield from cursor.take(self.form.opening, self.HEAD_START, self.KEY_START)
        if start == self.form.opening:
            return Tag(Kind.OPENING)
        name = start and (yield from cursor.run(_IN_TAG))
        if not name or not (yield from cursor.take(">")):
            return Tag(Kind.TEXT)
        if start == self.HEAD_START:
            return Tag(Kind.HEAD, self.unquoted(name))
        if not self._is_inline:
            yield from cursor.take("\n")
        return Tag(Kind.KEY, self.unquoted(name))

    def unquoted(self, name: str) -> str:
        return name


class _MiniMax(_Qwen3Coder):
    HEAD_START, KEY_START = "<invoke name=", "<parameter name="
    STOPS = ("</parameter>", *_with_line_breaks("<parameter", HEAD_START, "</invoke>"))
    BOUNDS = re.compile(
        r"((?:<invoke name=[^<>\n]+>|<minimax:tool_call>|(?<=</invoke>))\s*+<parameter name="
        r"|<invoke name=[^<>\n]+>\n[^<])"
        r"|</parameter>\s*+(?:</invoke>|</minimax:tool_call>)"
    )

    def key_tag(self, key: str) -> str:
        return f'<parameter name="{key}">'

    def unquoted(self, name: str) -> str:
        return name[1:-1] if name[0] == name[-1] and name[0] in "\"'" else name


class _Glm(TaggedReader):
    VALUE_START, VALUE_END, LAST_TAG = "<arg_value>", "</arg_value>", Kind.CLOSING
    STOPS = (VALUE_START, VALUE_END, *_with_line_breaks("<arg_key>", "<tool_call>", "</tool_call>"))
    BOUNDS = re.compile(
        r"(</?tool_call>\s*+[\w.-]++\s*+</?arg_key>|\n[\w.-]++\n?<arg_key>)"
        r"|</arg_value>\s*+(?=</tool_call>|\Z)"
    )

    def key_tag(self, key: str) -> str:
        return f"<arg_key>{key}</arg_key>"

    def read_tag(self) -> Reading[Tag]:
        """A key is recognized by any two of its three tags."""
        cursor = self.cursor
        if tag := (yield from self.read_plain_tag()):
            return tag
        if (yield from cursor.take(self.form.opening)):
            yield from cursor.run(SPACE)
            name = yield from cursor.run(WORD)
            return Tag(Kind.HEAD if name else Kind.OPENING, name)
        is_opened = yield from cursor.skip_all("<arg_key>")
        key = yield from cursor.run(_IN_TAG if is_opened else WORD)
        is_closed = yield from cursor.skip_all("</arg_key>")
        has_value = bool((yield from cursor.skip(self.VALUE_START)))
        if not has_value:
            yield from cursor.take("\n")
        is_key = key and is_opened + is_closed + has_value >= 2
        return Tag(Kind.KEY, key) if is_key else Tag(Kind.TEXT)


QWEN3_CODER = TaggedFormat(
    _Qwen3Coder,
    ("<tool_call>", "</tool_call>"),
    opening="<tool_call>",
    head=f"\n<function={NAME}>\n",
    tail="</function>\n",
    closing="</tool_call>",
    between="\n",
    bare_start="<function=",
    before_key="<parameter=",
    after_key=">\n",
    value_end="\n</parameter>",
    gap="\n",
)
GLM45 = TaggedFormat(
    _Glm,
    ("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    opening="<tool_call>",
    head=f"{NAME}\n",
    closing="</tool_call>",
    between="\n",
    before_key="<arg_key>",
    after_key="</arg_key>\n<arg_value>",
    value_end="</arg_value>",
    gap="\n",
)
GLM47 = replace(GLM45, head=NAME, between="", after_key="</arg_key><arg_value>", gap="")
MINIMAX_M2 = TaggedFormat(
    _MiniMax,
    ("<minimax:tool_call>", "</minimax:tool_call>"),
    opening="<minimax:tool_call>",
    lead="\n",
    head=f'<invoke name="{NAME}">\n',
    tail="</invoke>\n",
    closing="</minimax:tool_call>",
    separator="",
    bare_start="<invoke name=",
    before_key='<parameter name="',
    after_key='">',
    value_end="</parameter>",
    gap="\n",
)
