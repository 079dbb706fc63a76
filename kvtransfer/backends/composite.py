"""Transports that are made of several others."""

import asyncio
import functools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from ...core.config.transports import slowest
from ..layout.plan import Piece
from ..layout.reshape import Run
from ..layout.transport import Transport, gather_all

_LEAST_PART_BYTES, _PARTS_PER_READ = 1 << 20, 16


class StripedTransport:
    """Divides the bytes among several transports to one source, which copy in parallel."""

    def __init__(self, transports: list[Transport]) -> None:
        self.name = transports[0].name
        self._transports = transports

    async def read(self, lease_id: bytes, pieces: list[Piece]) -> None:
        total_bytes, done_bytes = sum(piece.size_bytes for piece in pieces), 0
        shares = defaultdict[int, list[Piece]](list)
        for piece in _in_parts(pieces, max(_LEAST_PART_BYTES, total_bytes // _PARTS_PER_READ)):
            shares[done_bytes * len(self._transports) // total_bytes].append(piece)
            done_bytes += piece.size_bytes
        await gather_all(self._transports[i].read(lease_id, own) for i, own in shares.items())

    async def close(self) -> None:
        await asyncio.gather(*(transport.close() for transport in self._transports))


def _in_parts(pieces: list[Piece], most_bytes: int) -> Iterator[Piece]:
    """One recurrent state may be most of a read."""
    for piece in pieces:
        group, source, first, destination, offset, size = piece
        if size <= most_bytes:
            yield piece
            continue
        for start in range(0, size, most_bytes):
            length = min(most_bytes, size - start)
            yield Piece(group, source, first + start, destination, offset + start, length)


class ReshapedTransport:
    """Reads from several source ranks as if one had blocks with this rank's heads and layers."""

    def __init__(
        self,
        transports: Mapping[int, Transport],
        runs: Sequence[Sequence[Run]],
        cell_sizes: Sequence[int],
    ) -> None:
        """`transports` are by rank. `runs` and the source's `cell_sizes` are by group."""
        self.name = slowest(transport.name for transport in transports.values())
        self._transports = transports
        self._spans = [
            [(rank, *(size * count for count in counts)) for rank, *counts in group]
            for group, size in zip(runs, cell_sizes, strict=True)
        ]
        self._cut = functools.cache(self._cut)  # all blocks are cut alike

    async def read(self, lease_id: bytes, pieces: list[Piece]) -> None:
        by_rank = defaultdict[int, list[Piece]](list)
        for group, source, first, destination, offset, size in pieces:
            for rank, theirs, ours, length in self._cut(group, first, size):
                piece = Piece(group, source, theirs, destination, offset + ours, length)
                by_rank[rank].append(piece)
        await gather_all(self._transports[r].read(lease_id, own) for r, own in by_rank.items())

    async def close(self) -> None:
        await asyncio.gather(*(transport.close() for transport in self._transports.values()))

    def _cut(self, group: int, first: int, size: int) -> list[tuple[int, int, int, int]]:
        """Split a byte range into (rank, offset on that rank, offset in the range, length)."""
        parts = []
        for rank, theirs, ours, length in self._spans[group]:
            start, end = max(first, ours), min(first + size, ours + length)
            if start < end:
                parts.append((rank, theirs + start - ours, start - first, end - start))
        return parts
