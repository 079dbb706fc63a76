"""The interface of a transport."""

import asyncio
import contextlib
from concurrent.futures import Future
from typing import Protocol

from .plan import Piece


class TransferError(Exception):
    """KV could not be moved."""


class Link(Protocol):
    """A reader's way into one owner's pool."""

    name: str

    async def read(self, lease_id: bytes, pieces: list[Piece]) -> None:
        """Copy the pieces. Even when cancelled, it ends only once no more bytes can arrive."""
        ...

    async def close(self) -> None: ...


async def outlast(queued: Future[None]) -> None:
    """Wait for a write on another thread. If it has begun, wait even when cancelled."""
    write = asyncio.wrap_future(queued)
    try:
        await asyncio.shield(write)
    except asyncio.CancelledError:
        if not queued.cancel():
            with contextlib.suppress(Exception):
                await write
        raise
