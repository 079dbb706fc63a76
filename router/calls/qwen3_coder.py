"""Qwen3-Coder's format. A string is written bare, so only the schema can tell "1" from 1.

<tool_call>
<function=add>
<parameter=a>
1
</parameter>
</function>
</tool_call>
"""

import contextlib
import json
import re
from typing import Any

from ...core.errors import invalid
from .format import NAME, Call, CallFormat, Json, Spell, json_rule, parse_json

_END = "</parameter>"
_FUNCTION = re.compile(r"\s*<function=([\w.-]+)>\s*(.*)</function>\s*", re.DOTALL)
# A value may have the closing tag in it, if what follows is not the next parameter.
_PARAMETER = re.compile(rf"<parameter=([^>\n]+)>\n?(.*?)\n?{_END}\s*(?=<parameter=|\Z)", re.DOTALL)
_PYTHON_WORDS = {"True": True, "False": False, "None": None}  # as its template writes them
_NOTES = {"type", "title", "description", "default", "examples", "$comment"}
_OF_AN_OBJECT = _NOTES | {"properties", "required", "additionalProperties", "$schema"}
_DEFINITIONS = ("$defs", "definitions")
_TYPE_NAMES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
    str: {"string"},
}


class _Qwen3Coder(CallFormat):
    def write_arguments(self, arguments: Json) -> str:
        texts = {
            key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for key, value in arguments.items()
        }
        return "".join(f"<parameter={key}>\n{text}\n{_END}\n" for key, text in texts.items())

    def argument_rules(self, rule: str, schema: Json, spell: Spell) -> list[str]:
        """Parameters come in the schema's order. A string with any constraint is quoted."""
        if others := schema.keys() - _OF_AN_OBJECT - {*_DEFINITIONS}:
            problem = f"has {min(others)} at the top of a schema"
            raise invalid("tools", f"{problem}, which this model's format cannot be held to")
        bare = f"{rule}_bare[lazy]: TEXT {json.dumps(chr(10) + _END)}"
        if not isinstance(properties := schema.get("properties"), dict):
            return [f'{rule}: ("<parameter=" /[^>\\n]+/ ">\\n" {rule}_bare "\\n")*', bare]
        shared, parts, rules = {k: schema[k] for k in _DEFINITIONS if k in schema}, [], [bare]
        required = schema.get("required")
        for index, (key, own) in enumerate(properties.items()):
            own, value = own if isinstance(own, dict) else {}, f"{rule}_bare"
            if words := _words(own):
                value = f"({' | '.join(spell(f'{word}{chr(10)}{_END}') for word in words)})"
            elif not _is_bare(own):
                rules.append(f"{rule}_{index}: {json_rule(own | shared)}")
                value = f"{rule}_{index} {spell(chr(10) + _END)}"
            is_required = isinstance(required, list) and key in required
            head = spell(f"<parameter={key}>\n")
            parts.append(f'({head} {value} "\\n"){"" if is_required else "?"}')
        return [f"{rule}: {' '.join(parts)}", *rules]

    def find_end(self, text: str) -> int | None:
        is_in_value = False
        for match in re.finditer(f"<parameter=|{_END}|{self.closing}", text):
            if match[0] == self.closing and not is_in_value:
                return match.end()
            is_in_value = match[0] != _END
        return None

    def read(self, group: str) -> list[Call]:
        if not (function := _FUNCTION.fullmatch(group.removesuffix(self.closing))):
            return []
        body, arguments, end = function[2], {}, 0
        while parameter := _PARAMETER.match(body, end):
            arguments[parameter[1]], end = parameter[2], parameter.end()
        return [(function[1], arguments)] if end == len(body) else []

    def typed(self, arguments: Json, schema: str, is_enforced: bool) -> Json:
        root = json.loads(schema or "{}")
        properties = root.get("properties", {})
        return {
            key: _typed(text, properties.get(key), root, is_enforced and key in properties)
            for key, text in arguments.items()
        }


def _is_bare(schema: Json) -> bool:
    return schema.get("type") == "string" and schema.keys() <= _NOTES


def _words(schema: Json) -> list[str]:
    """The strings that are all it allows, if so."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    is_words = isinstance(values, list) and all(isinstance(value, str) for value in values)
    return values if is_words and values else []


def _typed(text: str, schema: Any, root: Json, is_enforced: bool) -> Any:
    """Text that is no other value that the schema takes is a string. Only a grammar quotes one."""
    schema = schema if isinstance(schema, dict) else {}
    if not _is_bare(schema) and not _words(schema):
        with contextlib.suppress(ValueError):
            value = _PYTHON_WORDS[text] if text in _PYTHON_WORDS else parse_json(text)
            if is_enforced or _types(schema, root) & _TYPE_NAMES[type(value)] - {"string"}:
                return value
    return text


def _types(schema: Any, root: Json, depth: int = 4) -> set[str]:
    """All of them, if it does not say."""
    match schema if depth else None:
        case {"type": kind}:
            kinds = {kind} if isinstance(kind, str) else set(kind)
            return kinds | {"number"} if "integer" in kinds else kinds  # which may be written 1.0
        case {"const": value}:
            return _TYPE_NAMES[type(value)]
        case {"enum": values}:
            return {kind for value in values for kind in _TYPE_NAMES[type(value)]}
        case {"$ref": str(path)} if named := re.fullmatch(r"#/([^/]+)/([^/]+)", path):
            return _types(root.get(named[1], {}).get(named[2]), root, depth - 1)
        case {"anyOf": options} | {"oneOf": options} | {"allOf": [_] as options}:
            return {kind for option in options for kind in _types(option, root, depth - 1)}
    return set().union(*_TYPE_NAMES.values())


QWEN3_CODER = _Qwen3Coder(
    ("<tool_call>", "</tool_call>"),
    opening="<tool_call>",
    head=f"\n<function={NAME}>\n",
    tail="</function>\n",
    closing="</tool_call>",
    between="\n",
)
