"""Writing JSON without blocking the event loop.

A large value is lazy, so that only a piece of it exists at a time. Besides JSON's own types, it may
hold an iterator of small items for a list, a `LongString`, or a function that returns a value.
"""

import asyncio
import codecs
import itertools
import json
import time
import weakref
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import aclosing
from typing import Any

import msgspec
import numpy as np
from fastapi.responses import Response
from numpy.typing import NDArray
from starlette.types import Receive, Scope, Send

from ....core.utils.errors import internal

SLICE_BYTES = 256 << 10
_SLICE_S = 0.002
_PIECE_BYTES = 8 << 10
_FEW_ITEMS = 16
_locks = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock]()


class LongString:
    def __init__(self, pieces: Iterable[str]) -> None:
        """They must hold nothing that JSON escapes."""
        self.pieces = pieces


def _evaluate(value: Any) -> Any:
    if isinstance(value, LongString):
        return "".join(value.pieces)
    if isinstance(value, Iterator):
        return list(value)
    return value()


def _escape(error: Any) -> tuple[str, int]:
    return json.dumps(error.object[error.start : error.end])[1:-1], error.end


codecs.register_error("json_escape", _escape)
_encode = msgspec.json.Encoder(enc_hook=_evaluate).encode


def to_json(value: Any) -> str:
    """In ASCII, since some clients would end an event's line at one of Unicode's separators.

    A number that is not finite becomes null, and a lone surrogate is an error.
    """
    text = _encode(value).decode()
    return text if text.isascii() else text.encode("ascii", "json_escape").decode()


def serialized(value: Any) -> msgspec.Raw:
    """A value that is written many times, and then costs only a copy."""
    return msgspec.Raw(to_json(value).encode())


def numbers(array: NDArray[Any]) -> list[float]:
    """Raises rather than have null stand for a number."""
    if not np.isfinite(array).all():
        raise ValueError("JSON has no number for NaN or infinity")
    return array.tolist()


def event(data: Any) -> str:
    return f"data: {to_json(data)}\n\n"


def event_pieces(data: Any) -> Iterator[str]:
    return itertools.chain(["data: "], json_pieces(data), ["\n\n"])


def json_pieces(value: Any) -> Iterator[str]:
    """`to_json`'s text in pieces. One call on a large value would hold the GIL for seconds."""
    if callable(value):
        value = value()
    if isinstance(value, dict):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else ''}{to_json(str(key))}:"
            yield from json_pieces(item)
        yield "}"
    elif isinstance(value, list) and any(map(_may_be_large, value[:2])):
        for index, item in enumerate(value):
            yield "," if index else "["
            yield from json_pieces(item)
        yield "]"
    elif isinstance(value, list | Iterator):
        yield from _small_items(iter(value))
    elif isinstance(value, LongString):
        yield from itertools.chain('"', value.pieces, '"')
    else:
        yield to_json(value)


def _may_be_large(value: Any) -> bool:
    return isinstance(value, dict | list | Iterator) or callable(value)


def _small_items(items: Iterator[Any]) -> Iterator[str]:
    count, before = 1, ""
    yield "["
    while batch := list(itertools.islice(items, count)):
        text = to_json(batch)[1:-1]
        yield before + text
        count, before = max(1, min(_FEW_ITEMS * count, count * _PIECE_BYTES // len(text))), ","
    yield "]"


def join_json_pieces(value: Any) -> str:
    """`to_json` for use on a thread, where it lets the event loop have the GIL."""
    return "".join(json_pieces(value))


async def to_json_in_thread(build: Callable[[], Any]) -> bytes:
    """Build and serialize a large reply on a thread, so that streams keep flowing."""
    return await asyncio.to_thread(lambda: join_json_pieces(build()).encode())


async def in_slices(pieces: Iterator[str], has_more: bool = True) -> AsyncGenerator[str]:
    while has_more:
        await wait_for_turn()
        text, has_more = _next_slice(pieces)
        yield text


def _next_slice(pieces: Iterator[str]) -> tuple[str, bool]:
    taken, size, deadline = [], 0, time.monotonic() + _SLICE_S
    for piece in pieces:
        taken.append(piece)
        size += len(piece)
        if size >= SLICE_BYTES or time.monotonic() > deadline:
            return "".join(taken), True
    return "".join(taken), False


class LargeJson(Response):
    """A response that is serialized as the client reads it. A small one has a `content-length`."""

    media_type = "application/json"

    def __init__(self, value: Any) -> None:
        self._pieces = json_pieces(value)
        self.status_code = 200
        self.init_headers()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, has_more = _next_slice(self._pieces)  # a small one waits for no turn
        async with aclosing(in_slices(self._pieces, has_more)) as slices:
            async for text in slices:
                if len(start := start + text) >= SLICE_BYTES:
                    break
            else:
                await Response(start, media_type=self.media_type)(scope, receive, send)
                return
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await _send_more(send, start)
            try:
                async for text in slices:
                    await _send_more(send, text)
            except Exception as error:  # it is too late for a status, so the body stays unfinished
                internal(error)
                return
        await send({"type": "http.response.body"})


async def _send_more(send: Send, text: str) -> None:
    await send({"type": "http.response.body", "body": text.encode(), "more_body": True})


async def wait_for_turn() -> None:
    """One waiter continues in each pass of the event loop, so large bodies never hog it."""
    async with _locks.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
        await asyncio.sleep(0)
