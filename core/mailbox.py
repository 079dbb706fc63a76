"""A queue whose reader takes everything that has arrived, so that load turns into batches."""

import asyncio
from typing import Generic, TypeVar

T = TypeVar("T")


class Mailbox(Generic[T]):
    """For one reader on one event loop."""

    def __init__(self) -> None:
        self._items: list[T] = []
        self._rung = asyncio.Event()

    def put(self, item: T) -> None:
        self._items.append(item)
        self._rung.set()

    def ring(self) -> None:
        """Make `take` return, even with nothing."""
        self._rung.set()

    async def take(self) -> list[T]:
        await self._rung.wait()
        self._rung.clear()
        items, self._items = self._items, []
        return items
