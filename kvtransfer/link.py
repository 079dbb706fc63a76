"""The interface of a transport, and the simplest one."""

from typing import Protocol

from .plan import Piece
from .state import Region


class TransferError(Exception):
    """KV could not be moved."""


class Link(Protocol):
    """A reader's way into one owner's pool."""

    name: str

    async def read(self, lease_id: bytes, pieces: list[Piece]) -> None:
        """Copy the pieces. Even when cancelled, it ends only once no more bytes can arrive."""
        ...

    async def close(self) -> None: ...


class LocalLink:
    """For a worker that is sent both phases of a request, one after the other."""

    name = "local"

    def __init__(self, regions: list[Region]) -> None:
        self._regions = regions

    async def read(self, lease_id: bytes, pieces: list[Piece]) -> None:
        for piece in pieces:
            piece.destination(self._regions)[:] = piece.source(self._regions)

    async def close(self) -> None:
        pass
