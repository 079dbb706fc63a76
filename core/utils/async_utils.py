"""Small helpers for asyncio: a batching queue, polling, and background tasks."""

import asyncio
import math
import time
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_POLL_S = 0.005
_background: set[asyncio.Task[Any]] = set()


class Mailbox(Generic[T]):
    """A queue for one reader, who takes all that has arrived, so that load turns into batches."""

    def __init__(self) -> None:
        self._items: list[T] = []
        self._is_ready = False
        self._reader: asyncio.Future[None] | None = None  # an `asyncio.Event` costs twice as much

    def put(self, item: T) -> None:
        self._items.append(item)
        self.wake()

    def wake(self) -> None:
        """Make `take` return, even with nothing."""
        self._is_ready = True
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)

    async def take(self) -> list[T]:
        if not self._is_ready:
            self._reader = asyncio.Future()
            await self._reader
        items, self._items, self._is_ready = self._items, [], False
        return items


async def until(condition: Callable[[], object], timeout_s: float = math.inf) -> bool:
    """Poll for a rare condition that has no event of its own. Returns False on a timeout."""
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(_POLL_S)
    return True


def run_in_background(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a task that nothing awaits. The event loop itself holds tasks only weakly."""
    _background.add(task := asyncio.create_task(work))
    task.add_done_callback(_background.discard)
    return task


async def run_shielded(work: Coroutine[Any, Any, T]) -> T:
    """Run work that must finish even if its caller is cancelled."""
    task = run_in_background(work)
    task.add_done_callback(lambda task: task.cancelled() or task.exception())
    return await asyncio.shield(task)
