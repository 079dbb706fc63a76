"""Threads for work on long prompts, apart from those that streams use."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from ...core.tenancy.shared_threads import SharedThreads
from ...core.tenancy.shares import Shares
from ...core.tenancy.tenants import current_tenant
from ...core.utils.errors import overloaded

T = TypeVar("T")

_HUGE_CHARACTERS = 1 << 16
_LEAST_QUEUE = 64
_PIECE_LENGTH = 1 << 14


def pieces_of(items: Sequence[T]) -> Iterator[Sequence[T]]:
    """For a thread. One call on a whole long list would keep the GIL from the event loop."""
    return (items[start : start + _PIECE_LENGTH] for start in range(0, len(items), _PIECE_LENGTH))


class TextThreads:
    """A tenant's huge texts take turns, which bounds their memory and spares the others."""

    def __init__(self, max_queued: int) -> None:
        self._usual = SharedThreads(2, "text"), Shares()
        self._huge = SharedThreads(1, "huge-text"), Shares()
        self._max_queued = max(max_queued, _LEAST_QUEUE)

    async def run(self, num_characters: int, work: Callable[[], T]) -> T:
        threads, places = self._huge if num_characters > _HUGE_CHARACTERS else self._usual
        if not places.has_room(tenant := current_tenant.get(), self._max_queued):
            raise overloaded(f"{self._max_queued} prompts are waiting to be tokenized.")
        places.add(tenant)
        try:
            return await threads.run(tenant, work)
        finally:
            places.remove(tenant)
