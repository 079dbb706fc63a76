"""JSON that travels as text, in a request's fields or in a model's output."""

import json
from typing import Any

from .errors import first_line, invalid

JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""For llguidance. Left free to write whitespace, a small model may never write anything else."""


def json_rule(schema: dict[str, Any]) -> str:
    """In Lark's syntax."""
    return f"%json {json.dumps({'x-guidance': JSON_STYLE} | schema)}"


def encodable(text: str) -> str:
    """JSON may hold half a character, which UTF-8 cannot. That is spelt as its escape."""
    return text.encode(errors="backslashreplace").decode()


def parse_object(param: str, text: str) -> dict[str, Any]:
    """An empty text is an empty object."""
    try:
        value = json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        raise invalid(param, f"is not valid JSON: {first_line(error)}") from None
    if not isinstance(value, dict):
        raise invalid(param, "must be a JSON object")
    return value
