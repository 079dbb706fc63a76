"""Threads for work on long prompts, apart from those that streams use."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ..core.errors import overloaded

T = TypeVar("T")

_HUGE_CHARACTERS = 1 << 16
_LEAST_QUEUE = 64
_PIECE_LENGTH = 1 << 14


def pieces_of(items: Sequence[T]) -> Iterator[Sequence[T]]:
    """For a thread. One call on a whole long list would keep the GIL from the event loop."""
    return (items[start : start + _PIECE_LENGTH] for start in range(0, len(items), _PIECE_LENGTH))


class TextThreads:
    """Huge texts take turns on one thread, which bounds their memory and spares the others."""

    def __init__(self, max_queued: int) -> None:
        self._usual = ThreadPoolExecutor(2, "text")
        self._huge = ThreadPoolExecutor(1, "huge-text")
        self._num_queued = dict.fromkeys((self._usual, self._huge), 0)
        self._max_queued = max(max_queued, _LEAST_QUEUE)

    async def run(self, num_characters: int, work: Callable[[], T]) -> T:
        lane = self._huge if num_characters > _HUGE_CHARACTERS else self._usual
        if self._num_queued[lane] >= self._max_queued:
            raise overloaded(f"{self._max_queued} prompts are waiting to be tokenized.")
        self._num_queued[lane] += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(lane, work)
        finally:
            self._num_queued[lane] -= 1
