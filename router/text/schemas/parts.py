"""Finding the parts of a JSON schema: what a `$ref` names, and the arguments of a function."""

import functools
from typing import Any, NamedTuple
from urllib.parse import unquote

Json = dict[str, Any]

COMPOSING = ("$ref", "allOf", "anyOf", "oneOf")
_ADDING_KEYS = ("propertyNames", "then", "else", "dependencies", "dependentSchemas")
_MAX_PARTS = 128  # of those that the top of a schema is composed of. Any more allow anything.


def member(schema: Any, keyword: str, kind: type) -> Any:
    """A keyword's value, or an empty one if it is missing or of another type."""
    value = schema.get(keyword) if isinstance(schema, dict) else None
    return value if isinstance(value, kind) else kind()


def required_of(schema: Any) -> list[str]:
    return [key for key in member(schema, "required", list) if isinstance(key, str)]


class Document:
    """A whole schema, which its references point into."""

    def __init__(self, root: Json) -> None:
        self.root = root

    def resolve(self, reference: Any) -> Any:
        """The target of a `$ref`, or None if it is not in this document."""
        if not isinstance(reference, str):
            return None
        base, _, fragment = reference.partition("#")
        if fragment and not fragment.startswith("/"):
            return self._named.get(f"#{fragment}")
        target = self._named.get(base) if base else self.root
        try:
            for step in unquote(fragment).split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target[int(key) if isinstance(target, list) else key]  # pyright: ignore[reportOptionalSubscript, reportArgumentType, reportCallIssue]
        except (LookupError, TypeError, ValueError):
            return None
        return target

    @functools.cached_property
    def _named(self) -> dict[str, Json]:
        named, values = dict[str, Json](), list[Any]([self.root])
        for value in values:  # which grows
            if isinstance(value, dict):
                named.setdefault(member(value, "$id", str), value)
                named.setdefault(f"#{member(value, '$anchor', str)}", value)
                values += value.values()
            elif isinstance(value, list):
                values += value
        return named


def closed(parameters: Json) -> Json:
    """Forbid arguments that the schema does not list, unless it hints that there may be more."""
    schema = {"type": "object"} | parameters | {"nullable": False}
    if "properties" in schema and schema.keys().isdisjoint(COMPOSING) and not _adds_keys(schema):
        schema.setdefault("additionalProperties", False)
    return schema


def _adds_keys(schema: Json) -> bool:
    listed = member(schema, "properties", dict).keys()
    return (
        not schema.keys().isdisjoint(_ADDING_KEYS)
        or schema.get("unevaluatedProperties", False) is not False
        or member(schema, "minProperties", int) > len(listed)
        or not listed >= set(required_of(schema))
    )


class Arguments(NamedTuple):
    """A function's arguments, one by one. Rules that span several are left out."""

    schemas: Json
    required: set[str]
    others: Json | None
    """The schema of unlisted arguments, or None if it takes none."""


def arguments_of(document: Document) -> Arguments:
    """A function's arguments, through any `$ref`, `allOf` or union at the top of its schema."""
    seen = dict[int, Arguments]()

    def gather(schema: Any) -> Arguments:
        if not isinstance(schema, dict) or (len(seen) > _MAX_PARTS and id(schema) not in seen):
            return Arguments({}, set(), None if schema is False else {})
        if id(schema) not in seen:
            seen[id(schema)] = Arguments({}, set(), None)  # for a reference to itself
            parts = [document.resolve(schema["$ref"])] if "$ref" in schema else []
            every = [gather(part) for part in parts + member(schema, "allOf", list)]
            for keyword in ("anyOf", "oneOf"):
                if options := member(schema, keyword, list):
                    every.append(_union([gather(option) for option in options]))
            seen[id(schema)] = _intersection(schema, every)
        return seen[id(schema)]

    schemas, required, others = gather(document.root)
    unlisted = dict.fromkeys(sorted(required - schemas.keys()), others or {})
    return Arguments(schemas | unlisted, required, others)


def _intersection(schema: Json, parts: list[Arguments]) -> Arguments:
    """If an argument has several schemas, the first is used."""
    schemas, required = dict(member(schema, "properties", dict)), set(required_of(schema))
    for part in parts:
        schemas |= {key: own for key, own in part.schemas.items() if key not in schemas}
        required |= part.required
    if schema.get("patternProperties"):
        others = {}
    elif (given := schema.get("additionalProperties")) is not None:
        others = None if given is False else member(schema, "additionalProperties", dict)
    elif _adds_keys(schema | {"properties": schemas, "required": []}):
        others = {}
    elif parts:
        others = next((part.others for part in parts if part.others is not None), None)
    else:
        others = None if "properties" in schema else {}
    return Arguments(schemas, required, others)


def _union(options: list[Arguments]) -> Arguments:
    choices = dict[str, list[Any]]()
    for option in options:
        for key, own in option.schemas.items():
            choices.setdefault(key, []).append(own)
    others = [option.others for option in options if option.others is not None]
    extra = others if len(others) < 2 else [{}]
    return Arguments(
        {key: _any_of([*each, *extra]) for key, each in choices.items()},
        set[str].intersection(*(option.required for option in options)),
        extra[0] if extra else None,
    )


def _any_of(schemas: list[Any]) -> Any:
    """A flattened union. Nested unions that share options would double at every level."""
    flat = {id(o): o for each in schemas for o in member(each, "anyOf", list) or [each]}
    return (
        schemas[0] if all(each == schemas[0] for each in schemas) else {"anyOf": [*flat.values()]}
    )
