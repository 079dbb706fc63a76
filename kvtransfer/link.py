"""The interface of a transport."""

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
