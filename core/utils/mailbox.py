"""A queue whose reader takes everything that has arrived, so that load turns into batches."""

import asyncio
from typing import Generic, TypeVar

T = TypeVar("T")


class Mailbox(Generic[T]):
    """For one reader on one event loop."""

    def __init__(self) -> None:
        self._items: list[T] = []
        self._has_rung = False
        self._reader: asyncio.Future[None] | None = None  # an `asyncio.Event` costs twice as much

    def put(self, item: T) -> None:
        self._items.append(item)
        self.wake()

    def wake(self) -> None:
        """Make `take` return, even with nothing."""
        self._has_rung = True
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)

    async def take(self) -> list[T]:
        if not self._has_rung:
            self._reader = asyncio.Future()
            await self._reader
        items, self._items, self._has_rung = self._items, [], False
        return items
