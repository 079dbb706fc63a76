"""Several links to one owner, as one."""

import asyncio

from ..layout.plan import Piece
from ..layout.transport import Transport, gather_all


class StripedTransport:
    """Gives each link a run of the pieces, to copy side by side."""

    def __init__(self, links: list[Transport]) -> None:
        self.name = links[0].name
        self._links = links

    async def read(self, lease_id: bytes, pieces: list[Piece]) -> None:
        length = max(1, -(-len(pieces) // len(self._links)))
        runs = [pieces[start : start + length] for start in range(0, len(pieces), length)]
        reads = [link.read(lease_id, run) for link, run in zip(self._links, runs, strict=False)]
        await gather_all(reads)

    async def close(self) -> None:
        await asyncio.gather(*(link.close() for link in self._links))
