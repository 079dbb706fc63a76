"""JSON that travels as text, in a request's fields or in a model's output."""

import json
from typing import Any

from .errors import first_line, invalid

JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""For llguidance. If whitespace is free, a small model may never write anything else."""


def json_rule(schema: dict[str, Any]) -> str:
    """A rule in Lark's syntax that matches this schema."""
    return f"%json {json.dumps({'x-guidance': JSON_STYLE} | schema)}"


def encodable(text: str) -> str:
    """Escape any lone surrogate, which JSON may hold and UTF-8 cannot."""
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
