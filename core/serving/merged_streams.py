"""Reading many streams as one, without holding up the event loop to start or end them."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from typing import Generic, TypeVar

T = TypeVar("T")


class MergedStreams(Generic[T]):
    def __init__(self, count: int, max_at_once: int) -> None:
        """Of `count` streams, up to `max_at_once` start or end in each pass of the event loop."""
        self._num_open, self._max_at_once = count, max_at_once
        self._arrivals = asyncio.Queue[tuple[int, T] | Exception | None]()
        self._room = asyncio.Semaphore(count)  # a slow reader holds up streams, which are bounded
        self._tasks: list[asyncio.Task[None]] = []
        self._has_failed = False

    async def start(self, streams: Iterable[AsyncGenerator[T]]) -> None:
        """Returns once all have begun, or one has failed."""
        for index, stream in enumerate(streams):
            self._tasks.append(asyncio.create_task(self._pump(index, stream)))
            if (index + 1) % self._max_at_once == 0:
                await asyncio.sleep(0)
                if self._has_failed:
                    return
        await asyncio.sleep(0)

    async def take(self) -> tuple[int, T] | None:
        """The next item with its stream's index, or None at the end. Raises the first failure."""
        while self._num_open:
            if isinstance(arrival := await self._arrivals.get(), Exception):
                raise arrival
            if arrival is not None:
                self._room.release()
                return arrival
            self._num_open -= 1
        return None

    async def close(self) -> None:
        """The last go first, or they would take the room that the first ones leave."""
        running = [task for task in self._tasks if not task.done()]
        try:
            while last := running[-self._max_at_once :]:
                del running[-self._max_at_once :]
                for task in last:
                    task.cancel()
                await asyncio.wait(last)
        finally:
            for task in running:
                task.cancel()

    async def _pump(self, index: int, stream: AsyncGenerator[T]) -> None:
        try:
            async with aclosing(stream):
                async for item in stream:
                    await self._room.acquire()
                    self._arrivals.put_nowait((index, item))
            self._arrivals.put_nowait(None)
        except Exception as error:
            self._has_failed = True
            self._arrivals.put_nowait(error)
