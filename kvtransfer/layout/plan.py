"""Which bytes a pull moves, and where to."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

Region = Tensor
"""Equal blocks, as `[block, byte]`, on the host or on a GPU."""


class Piece(NamedTuple):
    """A run of bytes to copy from a source block to a destination block."""

    group: int
    source_block: int
    source_offset: int
    destination_block: int
    destination_offset: int
    size_bytes: int

    def destination(self, regions: Sequence[Region]) -> Region:
        """The bytes to fill. In staging, they may run on through the next blocks."""
        memory = regions[self.group][self.destination_block :].view(-1)
        return memory[self.destination_offset :][: self.size_bytes]


class BlockTable(NamedTuple):
    """Where a worker keeps one group's KV of a prompt."""

    block_ids: Sequence[int]  # negative for a block that the worker lacks, or does not want
    tokens_per_block: int

    def locate(self, token: int, token_bytes: int) -> tuple[int, int]:
        index, offset = divmod(token, self.tokens_per_block)
        return self.block_ids[index], offset * token_bytes


def plan_pull(
    source: Sequence[BlockTable],
    destination: Sequence[BlockTable],
    tokens: range,
    regions: Sequence[Region],
) -> list[Piece]:
    """For each group, a piece for each of the smaller blocks that has some of these tokens.

    Offsets count as if a block's tokens lay end to end. They do not, so between blocks of two
    sizes the pieces must go through staging.
    """
    pieces = []
    for group, region in enumerate(regions):
        tables = source[group], destination[group]
        step = min(table.tokens_per_block for table in tables)
        block_bytes, block_size = region.shape[1], destination[group].tokens_per_block
        token_bytes, piece_bytes = block_bytes // block_size, block_bytes * step // block_size
        for token in range(tokens.start // step * step, tokens.stop if tokens else 0, step):
            theirs, ours = (table.locate(token, token_bytes) for table in tables)
            if theirs[0] >= 0 and ours[0] >= 0:
                pieces.append(Piece(group, *theirs, *ours, piece_bytes))
    return pieces
