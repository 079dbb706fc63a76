"""The seam for KV that is fetched and not computed: a pull from another worker, a cache tier."""

import enum
from typing import Protocol

BlockTables = list[list[int]]
"""Block ids in token order, one list for each cache group."""


class LoadState(enum.Enum):
    RUNNING = enum.auto()
    DONE = enum.auto()
    FAILED = enum.auto()
    OVERDUE = enum.auto()
    """Given up on, but it may still write. Its blocks stay out of use until it has FAILED."""


class KvSource(Protocol):
    """Called on the engine's thread, so nothing here may block.

    An idle engine does not poll: a source wakes it whenever one of its answers changes.
    """

    def match(self) -> int | None:
        """How many of the prompt's leading tokens it has KV for. None while it cannot tell."""
        ...

    def start(self, block_tables: BlockTables, first_block: int) -> None:
        """Begin to fill the blocks from index `first_block` on. The engine has the others."""
        ...

    def poll(self) -> LoadState: ...
