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
        """In staging, it may run on through the next blocks."""
        memory = regions[self.group][self.destination_block :].view(-1)
        return memory[self.destination_offset :][: self.size_bytes]


class Blocks(NamedTuple):
    """Where one worker keeps a prompt. A negative id is a block that it lacks, or does not want."""

    tables: Sequence[Sequence[int]]
    tokens_per_block: int

    def place(self, group: int, token: int, token_bytes: int) -> tuple[int, int]:
        index, offset = divmod(token, self.tokens_per_block)
        return self.tables[group][index], offset * token_bytes


def plan_pull(
    source: Blocks, destination: Blocks, tokens: range, regions: Sequence[Region]
) -> list[Piece]:
    """A piece for each of the smaller blocks that has some of these tokens.

    Offsets count as if a block's tokens lay end to end. They do not, so between blocks of two
    sizes the pieces must go through staging.
    """
    step, pieces = min(source.tokens_per_block, destination.tokens_per_block), []
    for group, region in enumerate(regions):
        token_bytes = region.shape[1] // destination.tokens_per_block
        for token in range(tokens.start // step * step, tokens.stop if tokens else 0, step):
            theirs, ours = (side.place(group, token, token_bytes) for side in (source, destination))
            if theirs[0] >= 0 and ours[0] >= 0:
                pieces.append(Piece(group, *theirs, *ours, step * token_bytes))
    return pieces
