"""Making a format of a tokenizer's `response_template`, as transformers defines that."""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import regex

from ...schemas.parts import Json
from ..format import NAME, CallFormat
from ..json_values import Dialect
from ..keyed_formats import PYTHON, BareKeyFormat, PythonFormat
from ..layout import Delimiter, Element, Layout, Region
from ..tagged_formats import TaggedFormat
from .examples import example_of
from .parser import RegionParser
from .readers import ElementReader, ObjectListReader, ObjectReader, PythonListReader, RegionReader

TRIAL_CALL = ("trial", {"number": 1, "text": "a b"})
_TRIAL_SCHEMAS = {"trial": '{"properties": {"number": {"type": "integer"}}}'}

_KINDS: dict[str, Any] = {"content": "content", "tool_calls": "tool_calls"}
_KINDS |= dict.fromkeys(("reasoning", "reasoning_content", "thinking"), "reasoning")
_TOP_KEYS = ("version", "defaults", "fields", "start_anchor", "start_anchor_pattern")
_TEXT_KEYS = ("open", "open_pattern", "close", "close_pattern", "content", "content_args")
_TEXT_KEYS += ("repeats", "join", "optional")
_ANY_TEXT = r"(?:\.|\[\\s\\S\])[*+]"
_VALUE = regex.compile(rf"\(\?P?<value>{_ANY_TEXT}\?\)")
_NEEDS_MORE_TEXT = regex.compile(rf"\(\?<[=!]|\(\?[=!]{_ANY_TEXT}|\\[1-9GK]")
"""Look-behinds, look-aheads over any text, and numbered groups."""


class UnfollowedError(Exception):
    """Its message names the part of a template that cannot be followed."""


def format_from(template: Any, added_tokens: Iterable[str]) -> CallFormat:
    try:
        form = _format_from(template, added_tokens)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UnfollowedError(f"it is malformed ({type(error).__name__}: {error})") from None
    assert form.layout is not None
    if not form.layout.of_kind("tool_calls"):
        return form
    first = RegionParser.start_after(form, "").region  # a reply may start in it, with no opening
    if read_trial(form, (first.examples[1] if first else "") + form.write([TRIAL_CALL])) is None:
        raise UnfollowedError("no call can be written that the patterns of tool_calls match")
    return form


def read_trial(form: CallFormat, reply: str) -> tuple[str, str] | None:
    """The reasoning and the content of a reply, if its one call is read as `TRIAL_CALL`."""
    parser = RegionParser(form, _TRIAL_SCHEMAS)
    content = parser.add(reply) + parser.flush()
    calls = [(name, json.loads(arguments)) for name, arguments in parser.calls]
    return (parser.take(), content) if calls == [TRIAL_CALL] else None


def _format_from(template: Json, added_tokens: Iterable[str]) -> CallFormat:
    _allow_only(template, _TOP_KEYS, "it")
    if template.get("version", 1) != 1:
        raise UnfollowedError(f"its version is {template['version']}")
    if (anchor := _delimiter(template, "start_anchor", "it")) is None:
        raise UnfollowedError("it has no start_anchor")
    fields = dict(sorted(template["fields"].items()))  # transformers breaks ties by name
    layout = Layout(anchor, tuple(_region(name, field) for name, field in fields.items()))
    if sum(region.opening is None for region in layout.regions) > 1:
        raise UnfollowedError("two of its fields have no opening")
    tags = _tags_in(fields, layout, added_tokens)
    if "tool_calls" not in fields:
        return CallFormat(RegionReader, tags, opening="", head=NAME, layout=layout)
    return _call_format(fields["tool_calls"], layout, tags)


def _region(name: str, field: Json) -> Region:
    if (kind := _KINDS.get(name)) is None:
        raise UnfollowedError(f"it has the field {name}, for which a reply has no place")
    is_text = kind != "tool_calls"
    _allow_only(
        field, _TEXT_KEYS if is_text else (*_TEXT_KEYS, "transform", "transform_each"), name
    )
    opening, closing = _delimiter(field, "open", name), _delimiter(field, "close", name)
    if is_text and (parser := field.get("content", "text")) != "text":
        raise UnfollowedError(f"the content of {name} is {parser}")
    if not is_text and opening is None:
        raise UnfollowedError("tool_calls has no opening")
    strips = bool(field.get("content_args", {}).get("strip", True))
    return Region(kind, opening, closing, strips, field.get("join", "\n"))


def _delimiter(holder: Json, key: str, subject: str) -> Delimiter | None:
    if (literals := holder.get(key)) is not None:
        if f"{key}_pattern" in holder:
            raise UnfollowedError(f"{subject} has both {key} and {key}_pattern")
        literals = [literals] if isinstance(literals, str) else literals
        pattern = "|".join(map(regex.escape, sorted(literals, key=len, reverse=True)))
        return Delimiter(pattern, literals[0])
    pattern = holder.get(f"{key}_pattern")
    return None if pattern is None else _of_pattern(pattern, f"the {key}_pattern of {subject}")


def _of_pattern(pattern: str, subject: str, padded: str = "{}") -> Delimiter:
    if found := _NEEDS_MORE_TEXT.search(pattern):
        raise UnfollowedError(f"{subject} has {found[0]}")
    try:
        return Delimiter(padded.format(f"(?:{pattern})"), example_of(pattern))
    except regex.error as error:
        raise UnfollowedError(f"{subject} cannot be compiled ({error})") from None


def _tags_in(fields: Json, layout: Layout, added_tokens: Iterable[str]) -> tuple[str, ...]:
    """The tokens that the fields mention, or that one of their patterns matches whole."""
    written = json.dumps(fields, ensure_ascii=False).replace("\\", "")
    patterns = [d.pattern for r in layout.regions for d in (r.opening, r.closing) if d]
    return tuple(
        token
        for token in added_tokens
        if not (token.isspace() or token.isalnum())
        and (token in written or any(pattern.fullmatch(token) for pattern in patterns))
    )


def _call_format(field: Json, layout: Layout, tags: tuple[str, ...]) -> CallFormat:
    (region,) = layout.of_kind("tool_calls")
    written, closing = region.examples
    text = written.lstrip()
    first = regex.split("|".join([*map(regex.escape, tags), "\n", NAME]), text)[0]
    opening = first or next((tag for tag in tags if text.startswith(tag)), "")
    if not opening:
        raise UnfollowedError("the opening of tool_calls starts with no fixed text")
    rest, between = text.removeprefix(opening), written.removesuffix(text)
    shared: Json = {"tags": tags, "opening": opening, "closing": closing, "layout": layout}
    shared["between"] = between if field.get("repeats") else None
    parser, options = field.get("content", "text"), field.get("content_args", {})
    is_list, (name, arguments) = bool(field.get("transform_each")), _sources(field)
    listed: Json = {"lead": f"{rest}[", "separator": ", ", "closing": f"]{closing}"}
    is_named = NAME in rest and (name, arguments) == ("name", "content") and not is_list
    if parser == "python-call-list" and is_list and (name, arguments) == ("name", "arguments"):
        return PythonFormat(PythonListReader, head=NAME, dialect=PYTHON, **shared | listed)
    if parser == "xml-inline" and is_named:
        return _tagged_format(options, rest, shared)
    if parser not in ("json", "python-call-list", "xml-inline"):
        raise UnfollowedError(f"the content of tool_calls is {parser}")
    if parser == "json":
        shared["dialect"] = dialect = _dialect(options)
        if is_named:
            kind = BareKeyFormat if dialect.has_bare_keys else CallFormat
            return kind(RegionReader, head=rest, **shared)
        key = regex.compile(r"(\w+)" if is_list else r"content\.(\w+)")
        if (named := key.fullmatch(name)) and (given := key.fullmatch(arguments)):
            shared["layout"] = replace(layout, keys=(named[1], given[1]))
            shared |= {"head": f'{{"{named[1]}": "{NAME}", "{given[1]}": ', "tail": "}"}
            shared |= listed if is_list else {"lead": rest}
            return CallFormat(ObjectListReader if is_list else ObjectReader, **shared)
    raise UnfollowedError(f"the transform of tool_calls takes {name} and {arguments} from {parser}")


def _sources(field: Json) -> tuple[str, str]:
    """The placeholders that a call's name and arguments come from."""
    match field.get("transform"):
        case {"function": {"name": str(name), "arguments": str(arguments)}}:
            return name.strip("{}"), arguments.strip("{}")
        case {"function": "{content}"}:
            return "content.name", "content.arguments"
    raise UnfollowedError("the transform of tool_calls gives no function with a name and arguments")


def _dialect(options: Json) -> Dialect:
    _allow_only(options, ("unquoted_keys", "string_delims", "allow_non_json"), "tool_calls")
    quotes = tuple((str(start), str(end)) for start, end in options.get("string_delims", ()))
    return Dialect(quotes, bool(options.get("unquoted_keys")))


def _tagged_format(options: Json, head: str, shared: Json) -> CallFormat:
    _allow_only(options, ("tag_pattern", "value_parser"), "tool_calls")
    before, *after = _VALUE.split(options["tag_pattern"])
    if len(after) != 1 or "<key>" not in before:
        raise UnfollowedError("its tag_pattern is not a key and then (?P<value>.*?)")
    parser = options.get("value_parser") or {"args": {"strip": False}}
    name, own = parser.get("name", "text"), parser.get("args", {})
    if name not in ("text", "json"):
        raise UnfollowedError(f"its value_parser is {name}")
    _allow_only(own, ("strip", "allow_non_json"), "its value_parser")
    space = r"\s*" * bool(own.get("strip", True))
    start = _of_pattern(before, "its tag_pattern", "{}" + space)
    end = _of_pattern(after[0], "its tag_pattern", space * (not after[0].startswith(r"\s*")) + "{}")
    element = Element(start, end, name == "json", bool(own.get("allow_non_json")))
    before_key, after_key = start.example.split("KEY")
    gap = "\n" * ("\n" in after_key)
    return TaggedFormat(
        ElementReader,
        head=head.removesuffix(gap) + gap,
        before_key=before_key,
        after_key=after_key,
        value_end=end.example,
        gap=gap,
        quotes_strings=element.is_json and not element.may_be_text,
        **shared | {"layout": replace(shared["layout"], element=element)},
    )


def _allow_only(holder: Json, keys: tuple[str, ...], subject: str) -> None:
    if others := [key for key, value in holder.items() if key not in keys and value]:
        raise UnfollowedError(f"{subject} has {others[0]}")
