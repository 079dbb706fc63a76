"""Relaxing a JSON schema into one that llguidance can enforce, and that allows no less.

A keyword is only ever dropped or widened. That is safe, since none that is kept negates another.
"""

import functools
import hashlib
import re
from contextvars import ContextVar
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from ....core.config.limits import MAX_GRAMMAR_BYTES
from ....core.tenancy.shared_threads import stop_if_cancelled
from ....core.tenancy.tenant_cache import TenantCache
from ....core.tenancy.tenants import current_tenant
from ....core.utils.errors import RequestError, invalid
from ....core.utils.json_text import json_rule
from .parts import COMPOSING, Arguments, Document, Json, arguments_of, member, required_of

_UNENFORCED = (
    *("not", "if", "contains", "uniqueItems", "unevaluatedItems", "unevaluatedProperties"),
    *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas"),
    *("$dynamicRef", "$recursiveRef"),
)
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_PLAIN = ("required", "const", "enum", *_BOUNDS, *_COUNTS, "pattern", "format", "x-guidance")
_DROPPABLE = ("$ref", "anyOf", "allOf", *_PLAIN)  # of two that conflict, the earlier stays
_SPANNING = {*_UNENFORCED, *COMPOSING, *_COUNTS, "patternProperties", "const", "enum"}
_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")

_MAX_DEPTH = 60  # llguidance reads JSON to a depth of 128
_MAX_KEY_PATTERNS = 256
_MAX_PROBES = 64
_LARGEST_EXACT = 2**53  # llguidance's numbers are floats
_TIME = r"^([01]\d|2[0-3]):[0-5]\d:([0-5]\d|60)(\.\d+)?([Zz]|[+-]\d\d:\d\d)?$"  # zod's has no zone
_PATTERN_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?|\(\?<?[=!]|.", re.DOTALL)
_MAX_ANSWERS = 1 << 14
_LIMITS = LLParserLimits(verbose_errors=False)

_answers = TenantCache[bool](_MAX_ANSWERS)  # an agent sends the same tools at every turn
current_salt = ContextVar("current_salt", default="")
"""The `cache_salt` of the request whose schemas are being tried."""


class ToolSchema(Document):
    """A tool's parameters. What cannot be enforced is relaxed, or refused if it `is_strict`."""

    def __init__(self, root: Json, is_strict: bool, param: str, subject: str) -> None:
        """Errors name the field `param`, and their message continues with `subject`."""
        super().__init__(root)
        self._is_strict = is_strict
        self._param = param
        self._subject = subject

    def enforceable(self, part: Any) -> Json:
        """A part of it as a standalone schema that compiles, with no annotations."""
        if self._is_strict:
            exact = _Copy(part, self)
            if not exact.lost and compiles(exact.schema):
                return exact.schema
            lost = exact.lost or (wider := _WiderCopy(part, self)).prune() or wider.lost
            raise self._refusal(min(lost, key="oneOf".__eq__, default="properties"))
        copy = _WiderCopy(part, self)
        if not compiles(copy.schema):
            copy.prune()
        only_type = {"type": copy.schema["type"]} if "type" in copy.schema else {}
        return copy.schema if compiles(copy.schema) else only_type

    def arguments(self) -> Arguments:
        """For a format whose grammar can enforce only each argument's own schema."""
        spanning = [key for key in self.root if key in _SPANNING]
        if spanning and self._is_strict:
            raise self._refusal(spanning[0], " at the top of a schema, in this model's format")
        return arguments_of(self)

    def _refusal(self, keyword: str, where: str = "") -> RequestError:
        problem = f"{self._subject} the keyword {keyword} in a way that cannot be enforced{where}"
        return invalid(self._param, problem)


class _Copy:
    """A schema with only the keywords that llguidance knows, and its `$ref` targets in `$defs`."""

    def __init__(self, part: Any, document: Document) -> None:
        self.lost: list[str] = []
        self._document = document
        self._nodes: list[Json] = []
        self._targets: list[Any] = []
        self._indices: dict[int, int] = {}
        self.schema: Json = self._copy(part, 0) or {}
        definitions = [self._copy(target, 1) for target in self._targets]  # which grows
        if definitions:
            self.schema["$defs"] = {str(index): each for index, each in enumerate(definitions)}
        self._check_key_patterns()

    def prune(self) -> list[str]:
        """Bisect for the keywords that keep it from compiling, drop them, and return them."""
        held = [(n, k, n.pop(k)) for k in _DROPPABLE for n in self._nodes if k in n]
        groups, dropped, num_probes = [held], list[str](), 0
        while groups and num_probes < _MAX_PROBES:
            for node, keyword, value in (group := groups.pop()):
                node[keyword] = value
            num_probes += 1
            if not compiles(self.schema):
                for node, keyword, _ in group:
                    del node[keyword]
                if half := len(group) // 2:
                    groups += group[half:], group[:half]
                else:
                    dropped += [keyword for _, keyword, _ in group]
        return dropped

    def _copy(self, schema: Any, depth: int) -> Any:
        if not isinstance(schema, dict):
            return schema is not False
        node: Json = {}
        self._nodes.append(node)
        self.lost += [k for k in _UNENFORCED if k in schema and not _says_nothing(k, schema[k])]
        for keyword, value in schema.items():  # whose order is that of an object's keys
            if (copied := self._copy_value(keyword, value, depth + 1)) is not None:
                node[keyword] = copied
        node |= {keyword: schema[keyword] for keyword in _PLAIN if keyword in schema}
        return node

    def _copy_value(self, keyword: str, value: Any, depth: int) -> Any:
        """None for a keyword that is plain, has no effect, or is lost."""
        match keyword, value:
            case "type", _:
                kinds = value if isinstance(value, list) else [value]
                if kinds and all(kind in _TYPES for kind in kinds):
                    return value
            case "$ref", _:
                if isinstance(target := self._document.resolve(value), dict | bool):
                    return self._refer_to(target)
            case "properties" | "patternProperties", dict():
                return {key: self._copy_child(each, depth) for key, each in value.items()}
            case "allOf" | "anyOf" | "oneOf" | "prefixItems" | "items", list():
                return [self._copy_child(each, depth) for each in value]
            case "items" | "additionalItems" | "additionalProperties", _:
                return self._copy_child(value, depth)
            case _:
                return None
        self.lost.append(keyword)
        return None

    def _copy_child(self, schema: Any, depth: int) -> Any:
        return self._copy(schema, depth) if depth < _MAX_DEPTH else self._reference(schema)

    def _reference(self, schema: Any) -> Json:
        self._nodes.append(node := {"$ref": self._refer_to(schema)})
        return node

    def _refer_to(self, schema: Any) -> str:
        index = self._indices.setdefault(id(schema), len(self._targets))
        if index == len(self._targets):
            self._targets.append(schema)
        return f"#/$defs/{index}"

    def _check_key_patterns(self) -> None:
        """llguidance needs them disjoint, and gets stuck if they match none but the listed keys."""
        num_left = self._max_key_patterns()
        for node in self._nodes:
            if not (patterns := node.get("patternProperties")):
                continue
            others, num_left = node.get("additionalProperties", True), num_left - len(patterns)
            listed = [*node.get("properties", ()), *required_of(node)]
            if num_left < 0 or not _gives_key(patterns, []):
                node["additionalProperties"] = {"anyOf": [*patterns.values(), others]}
            elif others is False and not _gives_key(patterns, listed):
                node["properties"] = dict.fromkeys(listed, True) | node.get("properties", {})
            else:
                continue
            self._drop(node, "patternProperties")

    def _max_key_patterns(self) -> int:
        return _MAX_KEY_PATTERNS

    def _drop(self, node: Json, keyword: str) -> None:
        self.lost.append(keyword)
        del node[keyword]


class _WiderCopy(_Copy):
    """Also widens what llguidance would refuse, or would enforce too narrowly."""

    def _copy(self, schema: Any, depth: int) -> Any:
        if member(schema, "not", object) in ({}, True):  # zod's `never`
            return False
        if not isinstance(schema, dict):
            return super()._copy(schema, depth)
        node = self._copy_map(schema, depth)
        if "oneOf" in node:
            self.lost.append("oneOf")
            node.setdefault("anyOf", node.pop("oneOf"))
        for keyword in ("const", "enum", *_BOUNDS):
            if _is_inexact(node.get(keyword)):
                self._drop(node, keyword)
        if node.get("format") == "time":
            node.setdefault("pattern", _TIME)
        if "pattern" in node:
            self._widen_pattern(node)
        if "format" in node and ("pattern" in node or not _takes_strings("format", node["format"])):
            self._drop(node, "format")  # beside a pattern, it is only a rough name for that
        is_nullable = schema.get("nullable") is True  # as OpenAPI has it
        return {"anyOf": [node, {"type": "null"}]} if is_nullable else node

    def _copy_map(self, schema: Json, depth: int) -> Json:
        """If it lists no keys, `propertyNames` is rewritten in keywords that llguidance has."""
        names = member(schema, "propertyNames", dict)
        names = self._document.resolve(names["$ref"]) if "$ref" in names else names
        keys, pattern = member(names, "enum", list), member(names, "pattern", str)
        if "properties" in schema or "patternProperties" in schema or not (keys or pattern):
            return super()._copy(schema, depth)
        values = schema.get("additionalProperties", True)
        node = super()._copy(schema | {"additionalProperties": False}, depth)
        if keys:
            node["properties"] = {str(key): self._reference(values) for key in keys}
        else:
            node["patternProperties"] = {pattern: self._reference(values)}
        return node

    def _max_key_patterns(self) -> int:
        """None in an intersection, where llguidance can lose keys or get stuck."""
        return 0 if any(map(_is_intersection, self._nodes)) else _MAX_KEY_PATTERNS

    def _widen_pattern(self, node: Json) -> None:
        if not _takes_strings("pattern", node["pattern"]):
            wider = _without_assertions(member(node, "pattern", str))
            self._drop(node, "pattern")
            if wider and _takes_strings("pattern", wider):
                node["pattern"] = wider


def _says_nothing(keyword: str, value: Any) -> bool:
    if keyword == "propertyNames":
        return value in (True, {}, {"type": "string"})
    return keyword == "uniqueItems" and value is False


def _is_intersection(node: Json) -> bool:
    rules = node.keys() - {"type", "$defs"}
    return len(node.get("allOf", ())) > 1 or (len(rules) > 1 and not rules.isdisjoint(COMPOSING))


def _gives_key(patterns: Json, listed: list[str]) -> bool:
    """Whether llguidance takes these patterns, and finds a key for them that is not listed."""
    schema = {"type": "object", "properties": dict.fromkeys(listed, False)}
    schema |= {"patternProperties": dict.fromkeys(patterns, True), "additionalProperties": False}
    return compiles(schema, b'{"')


def _is_inexact(value: Any) -> bool:
    values = value if isinstance(value, list) else [value]
    return any(isinstance(each, int | float) and abs(each) > _LARGEST_EXACT for each in values)


def _takes_strings(keyword: str, value: Any) -> bool:
    return compiles({"type": "string", keyword: value})


def _without_assertions(pattern: str) -> str:
    """Remove look-arounds and word boundaries. They are zero-width, so this only widens it."""
    kept, depth = list[str](), 0
    for piece in _PATTERN_PIECE.findall(pattern):
        opens_one = piece.startswith("(?")
        if depth:
            depth += (opens_one or piece == "(") - (piece == ")")
        else:
            kept.append("(?:)" if opens_one or piece in (r"\b", r"\B") else piece)
            depth = int(opens_one)
    return "".join(kept)


def compiles(schema: dict[str, Any], start: bytes = b"") -> bool:
    """Whether llguidance compiles it and accepts `start`. A deep one needs a grammar thread."""
    grammar = f"start: {json_rule(schema)}"  # as a worker gets it: even the order of keys matters
    check_grammar_size(len(grammar))
    stop_if_cancelled()
    key = hashlib.sha256(repr((current_salt.get(), start)).encode() + grammar.encode()).digest()
    if (answer := _answers.get(tenant := current_tenant.get(), key)) is None:
        matcher = LLMatcher(_byte_tokenizer(), grammar, log_level=0, limits=_LIMITS)
        matcher.consume_tokens(list(start))
        matcher.compute_bitmask()
        answer = _answers.put(tenant, key, not matcher.is_error())
    return answer


def check_grammar_size(size_bytes: int) -> None:
    if size_bytes > MAX_GRAMMAR_BYTES:
        limit = f"the limit of {MAX_GRAMMAR_BYTES >> 10} KiB"
        raise invalid("tools", f"has schemas to enforce that are over {limit}, annotations aside")


@functools.cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")
