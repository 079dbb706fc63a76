"""Carrying fields from one protobuf message to another that has the same names."""

from collections.abc import Container
from typing import Any

from google.protobuf.message import Message


def fields_of(message: Message, only: Container[str] | None = None) -> dict[str, Any]:
    """Those that are set, as keyword arguments."""
    return {f.name: value for f, value in message.ListFields() if only is None or f.name in only}
