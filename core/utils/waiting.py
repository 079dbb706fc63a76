"""Waiting for what is rare, and has no signal of its own."""

import asyncio
import math
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_POLL_S = 0.005
_unwatched: set[asyncio.Task[Any]] = set()


async def until(condition: Callable[[], object], timeout_s: float = math.inf) -> bool:
    """False if the time ran out."""
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(_POLL_S)
    return True


async def run_shielded(work: Coroutine[Any, Any, T]) -> T:
    """For what must not be left half done when its caller hangs up."""
    _unwatched.add(task := asyncio.create_task(work))
    task.add_done_callback(_unwatched.discard)
    task.add_done_callback(lambda task: task.cancelled() or task.exception())
    return await asyncio.shield(task)
