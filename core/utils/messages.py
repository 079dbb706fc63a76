"""Protobuf messages as keyword arguments, or as plain data for JSON."""

from collections.abc import Container
from typing import Any

from google.protobuf.message import Message


def fields_of(message: Message, only: Container[str] | None = None) -> dict[str, Any]:
    """The fields that are set, as keyword arguments for another message."""
    return {f.name: value for f, value in message.ListFields() if only is None or f.name in only}


def to_dict(message: Message) -> dict[str, Any]:
    """Every field, with None for one that is unset. protobuf's own JSON writes ids as strings."""
    data = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.is_repeated:
            value = list(map(to_dict, value)) if field.message_type else value[:]
        elif field.has_presence and not message.HasField(field.name):
            value = None
        elif field.message_type:
            value = to_dict(value)
        data[field.name] = value
    return data
