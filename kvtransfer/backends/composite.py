"""Links to several of an owner's ranks, as one link to blocks that have the reader's own cells."""

import asyncio
import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence

from ...core.config.transports import slowest
from ..layout.plan import Piece
from ..layout.reshape import Run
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


class ReshapedTransport:
    def __init__(
        self,
        links: Mapping[int, Transport],
        runs: Sequence[Sequence[Run]],
        cell_sizes: Sequence[int],
    ) -> None:
        """`links` are by rank. A group has its runs, and the size of one of the owner's cells."""
        self.name = slowest(link.name for link in links.values())
        self._links = links
        self._spans = [
            [(rank, *(size * count for count in counts)) for rank, *counts in group]
            for group, size in zip(runs, cell_sizes, strict=True)
        ]
        self._cut = functools.cache(self._cut)  # all blocks are cut alike

    async def read(self, lease_id: bytes, pieces: list[Piece]) -> None:
        by_rank = defaultdict[int, list[Piece]](list)
        for group, source, first, destination, offset, size in pieces:
            for rank, theirs, ours, length in self._cut(group, first, size):
                by_rank[rank].append(
                    Piece(group, source, theirs, destination, offset + ours, length)
                )
        await gather_all(self._links[rank].read(lease_id, own) for rank, own in by_rank.items())

    async def close(self) -> None:
        await asyncio.gather(*(link.close() for link in self._links.values()))

    def _cut(self, group: int, first: int, size: int) -> list[tuple[int, int, int, int]]:
        """The parts of these bytes: each one's rank, its place there and among them, and length."""
        parts = []
        for rank, theirs, ours, length in self._spans[group]:
            start, end = max(first, ours), min(first + size, ours + length)
            if start < end:
                parts.append((rank, theirs + start - ours, start - first, end - start))
        return parts
