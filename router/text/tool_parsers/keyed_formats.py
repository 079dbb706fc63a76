"""The formats whose keys have no quotes: calls in Python, and Gemma 4's.

[add(a=1, b="x")]          <|tool_call>call:add{a:1,b:<|"|>x<|"|>}<tool_call|>

Both readers take JSON for any value, so a grammar can fall back on that for any schema.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ....core.utils.json_text import json_rule
from ..schemas.parts import Arguments, Json, member, required_of
from ..schemas.relaxing import ToolSchema
from .cursor import Reading
from .format import NAME, CallFormat, Speller
from .json_formats import LLAMA4_WRAPPERS, JsonReader
from .json_values import Dialect, copy_members, expect
from .tagged_values import NOTES, is_bare, python_words, words_of

PYTHON = Dialect(keeps_backslashes=True)

_PLAIN_KEY = "[A-Za-z0-9_.$@-]+"
_COMMA = '"," " "?'
_MAX_DEPTH = 8  # below which a value's grammar is JSON's


@dataclass(frozen=True, kw_only=True)
class PythonFormat(CallFormat):
    def write_arguments(self, arguments: Json) -> str:
        return f"({', '.join(f'{_key(key)}={_json(value)}' for key, value in arguments.items())})"

    def argument_rules(self, rule: str, tool: ToolSchema, spell: Speller) -> Iterator[str]:
        return _Rules(tool, spell, self.dialect).members(rule, tool.arguments(), "(=)")


@dataclass(frozen=True, kw_only=True)
class BareKeyFormat(CallFormat):
    def write_arguments(self, arguments: Json) -> str:
        members = (f"{_key(key)}:{self._write(value)}" for key, value in arguments.items())
        return f"{{{','.join(members)}}}"

    def argument_rules(self, rule: str, tool: ToolSchema, spell: Speller) -> Iterator[str]:
        return _Rules(tool, spell, self.dialect).members(rule, tool.arguments(), "{:}")

    def _write(self, value: Any) -> str:
        match value, self.dialect.raw_quotes:
            case dict(), _:
                return self.write_arguments(value)
            case list(), _:
                return f"[{','.join(map(self._write, value))}]"
            case str(), [(start, end), *_] if end not in value:
                return start + value + end
        return _json(value)


@dataclass
class _Rules:
    """Lark rules that allow the model's own spelling of a plain schema, besides JSON's."""

    tool: ToolSchema
    spell: Speller
    dialect: Dialect

    def members(self, rule: str, arguments: Arguments, signs: str, depth: int = 0) -> Iterator[str]:
        """`signs` are the brackets, with the one after a key between them."""
        (schemas, required, others), (start, sign, end) = arguments, signs
        rules = {key: f"{rule}_{index}" for index, key in enumerate(schemas)}
        for key, own in rules.items():
            yield f'{own}: ({_spellings(key, sign, " | ")}) " "? {own}_value'
            yield from self._value(f"{own}_value", schemas[key], depth)
        last: list[tuple[str, bool]] = []
        if others is not None:
            unlisted = "".join(f" & ~{_spellings(key, sign, ' & ~')}" for key in schemas)
            yield f'{rule.upper()}_KEY: /({_PLAIN_KEY}|"[^"\\\\\\n]*"){sign}/{unlisted}'
            yield f'{rule}_other: {rule.upper()}_KEY " "? {rule}_other_value'
            yield from self._value(f"{rule}_other_value", others, depth)
            last = [(f"{rule}_other ({_COMMA} {rule}_other)*", False)]
        orders = [tuple(schemas)]
        if self.dialect.has_bare_keys:  # Gemma's template sorts them
            orders.append(tuple(sorted(schemas, key=str.lower)))
        wholes = []
        for number, order in enumerate(dict.fromkeys(orders)):
            parts = [(rules[key], key in required) for key in order] + last
            yield from _with_commas(f"{rule}_order_{number}", parts)
            wholes += [f"{rule}_order_{number}_{len(parts)}"] * bool(parts)
        inside = f"({' | '.join(wholes)}){'' if required else '?'}" if wholes else ""
        yield f'{rule}: "{start}" {inside} "{end}"'

    def _value(self, rule: str, schema: Any, depth: int) -> Iterator[str]:
        schema = schema if isinstance(schema, dict) else {}
        keywords, kind = schema.keys() - NOTES, schema.get("type")
        has_own_spelling = self.dialect.has_bare_keys and depth < _MAX_DEPTH
        if (
            keywords == {"anyOf"}
            and not kind
            and (inner := _optional(schema))
            and depth < _MAX_DEPTH
        ):
            yield f'{rule}: {rule}_some | "null" | "None"'
            yield from self._value(f"{rule}_some", inner, depth + 1)
        elif (
            has_own_spelling and kind == "array" and keywords <= {"items"} and _has_one_item(schema)
        ):
            yield f'{rule}: "[" ({rule}_item ({_COMMA} {rule}_item)*)? "]"'
            yield from self._value(f"{rule}_item", schema.get("items"), depth + 1)
        elif has_own_spelling and kind == "object" and (inner := _plain_members(schema)):
            yield from self.members(rule, inner, "{:}", depth + 1)
        else:
            yield f"{rule}_json: {json_rule(self.tool.enforceable(schema))}"
            yield from self._scalar(rule, schema)

    def _scalar(self, rule: str, schema: Json) -> Iterator[str]:
        keywords, choices = schema.keys() - NOTES, [f"{rule}_json"]
        choices += map(self.spell, python_words(schema))
        for start, end in self.dialect.raw_quotes[:1]:
            if is_bare(schema) or not (keywords or "type" in schema):
                yield self.spell.up_to(f"{rule}_text", end)
                choices.append(f"{self.spell(start)} {rule}_text")
            elif keywords in ({"enum"}, {"const"}) and schema.get("type", "string") == "string":
                choices += (self.spell(start + w + end) for w in words_of(schema) if end not in w)
        yield f"{rule}: {' | '.join(choices)}"


def _with_commas(rule: str, parts: list[tuple[str, bool]]) -> Iterator[str]:
    """The rule `{rule}_N` has at least one of the first N parts, and all that are required."""
    may_be_first = True
    for count, (part, is_required) in enumerate(parts):
        later = [f"{rule}_{count} ({_COMMA} {part}){'' if is_required else '?'}"] * bool(count)
        yield f"{rule}_{count + 1}: {' | '.join(later + [part] * may_be_first)}"
        may_be_first &= not is_required


def _optional(schema: Json) -> Any:
    """The other alternative, if a schema allows it or null."""
    options = member(schema, "anyOf", list)
    return options[0] if options[1:] == [{"type": "null"}] else None


def _has_one_item(schema: Json) -> bool:
    return isinstance(schema.get("items", {}), dict)


def _plain_members(schema: Json) -> Arguments | None:
    """An object's members, if its schema says nothing else."""
    schemas, required = member(schema, "properties", dict), required_of(schema)
    allows_others = schema.get("additionalProperties", True)
    is_plain = (
        schema.keys() - NOTES <= {"properties", "required", "additionalProperties"}
        and isinstance(allows_others, bool)
        and all(isinstance(own, dict) for own in schemas.values())
        and schema.get("required", []) == required
        and schemas.keys() >= set(required)
    )
    return Arguments(schemas, set(required), {} if allows_others else None) if is_plain else None


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _key(key: str) -> str:
    return key if re.fullmatch(_PLAIN_KEY, key) else _json(key)


def _spellings(key: str, sign: str, separator: str) -> str:
    return separator.join(
        json.dumps(each + sign) for each in dict.fromkeys((_key(key), _json(key)))
    )


class PythonReader(JsonReader):
    """Reads a list of calls, or calls on lines of their own."""

    def read(self, is_bare: bool) -> Reading[None]:
        cursor = self.cursor
        is_bare = yield from self.skip_opening()
        if (yield from cursor.skip_all("[")):
            yield from self.read_list(is_bare)
            return
        yield from self.read_call(is_bare)
        while (yield from cursor.peek(self.starts_call())):
            self.buffer.close()
            yield from self.read_call(is_bare)
        yield from self.expect_end()
        self.buffer.close()

    def read_call(self, is_bare: bool) -> Reading[None]:
        self.buffer.open((yield from self.read_word()), is_bare)
        yield from expect(self.cursor, "(")
        yield from copy_members(self.cursor, self.buffer.write, self.form.dialect, is_call=True)

    def starts_call(self) -> Reading[bool]:
        return bool((yield from self.read_word()) and (yield from self.cursor.take("(")))


class _Gemma(JsonReader):
    def read(self, is_bare: bool) -> Reading[None]:
        yield from self.skip_opening()
        yield from expect(self.cursor, "call:")
        self.buffer.open((yield from self.read_word()), is_bare)
        yield from self.read_arguments()
        yield from self.expect_end()
        self.buffer.close()


LLAMA4_PYTHONIC = PythonFormat(
    PythonReader,
    LLAMA4_WRAPPERS,
    opening="",
    lead="[",
    head=NAME,
    closing="]",
    separator=", ",
    dialect=PYTHON,
)
LFM2 = replace(
    LLAMA4_PYTHONIC,
    tags=("<|tool_call_start|>", "<|tool_call_end|>"),
    opening="<|tool_call_start|>",
    closing="]<|tool_call_end|>",
)
OLMO3 = replace(
    LLAMA4_PYTHONIC,
    tags=("<function_calls>", "</function_calls>"),
    opening="<function_calls>",
    lead="",
    closing="</function_calls>",
    separator="\n",
)
GEMMA4 = BareKeyFormat(
    _Gemma,
    ("<|tool_call>", "<tool_call|>", '<|"|>'),
    opening="<|tool_call>",
    head=f"call:{NAME}",
    closing="<tool_call|>",
    between="",
    dialect=Dialect(raw_quotes=(('<|"|>', '<|"|>'),), has_bare_keys=True),
)
