"""Which bytes a pull moves, and where to."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

Region = Tensor
"""Equal blocks, as `[block, byte]`, on the host or on a GPU."""


class Piece(NamedTuple):
    """A run of bytes from a block of the owner's to a block of the reader's."""

    group: int
    source_block: int
    source_offset: int
    destination_block: int
    destination_offset: int
    size_bytes: int

    def destination(self, regions: Sequence[Region]) -> Region:
        block = regions[self.group][self.destination_block]
        return block[self.destination_offset :][: self.size_bytes]


def plan_pull(
    source_tables: Sequence[Sequence[int]],
    destination_tables: Sequence[Sequence[int]],
    first_block: int,
    regions: Sequence[Region],
) -> list[Piece]:
    """Between equal layouts: every block from `first_block` on, whole."""
    tables = zip(source_tables, destination_tables, regions, strict=True)
    return [
        Piece(group, source, 0, destination, 0, region.shape[1])
        for group, (sources, destinations, region) in enumerate(tables)
        for source, destination in zip(
            sources[first_block:], destinations[first_block:], strict=True
        )
    ]
