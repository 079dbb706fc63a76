"""The interface of a transport."""

import asyncio
import contextlib
from collections.abc import Awaitable, Iterable
from concurrent.futures import Future
from typing import Protocol, TypeVar

from .plan import Piece

T = TypeVar("T")


class TransferError(Exception):
    """KV could not be moved."""


class Transport(Protocol):
    """Reads from the pool of one source."""

    name: str

    async def read(self, lease_id: bytes, pieces: list[Piece]) -> None:
        """Copy the pieces. Even when cancelled, it ends only once no more bytes can arrive."""
        ...

    async def close(self) -> None: ...


async def gather_all(reads: Iterable[Awaitable[T]]) -> list[T]:
    """Like `gather`, but it fails or is cancelled only once all have ended: they still write."""
    results = []
    for result in await asyncio.gather(*reads, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results


async def wait_for_write(queued: Future[None]) -> None:
    """Wait for a write on another thread. If it has begun, wait even when cancelled."""
    write = asyncio.wrap_future(queued)
    try:
        await asyncio.shield(write)
    except asyncio.CancelledError:
        if not queued.cancel():
            with contextlib.suppress(Exception):
                await write
        raise
