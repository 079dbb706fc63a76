"""Writing JSON."""

import asyncio
import json
from collections.abc import Callable
from typing import Any

from ..text_threads import pieces_of

to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


def event(data: Any, write: Callable[[Any], str] = to_json) -> str:
    return f"data: {write(data)}\n\n"


def in_pieces(value: Any, depth: int = 5) -> str:
    """`to_json` for a thread. One call of that holds the GIL, for seconds if the value is large.

    At this `depth` in any reply, a value is about one token.
    """
    if depth and isinstance(value, dict):
        pairs = [f"{to_json(key)}:{in_pieces(item, depth - 1)}" for key, item in value.items()]
        return "{" + ",".join(pairs) + "}"
    if depth and isinstance(value, list) and any(isinstance(x, dict | list) for x in value[:2]):
        return "[" + ",".join([in_pieces(item, depth - 1) for item in value]) + "]"
    if depth and isinstance(value, list):
        return "[" + ",".join([to_json(piece)[1:-1] for piece in pieces_of(value)]) + "]"
    return to_json(value)


async def write_aside(build: Callable[[], Any]) -> bytes:
    """Build and write a large reply, while the event loop goes on with the streams."""
    return await asyncio.to_thread(lambda: in_pieces(build()).encode())
