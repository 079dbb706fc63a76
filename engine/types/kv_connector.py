"""The seam for KV that is fetched and not computed."""

import enum
from typing import Protocol

BlockTables = list[list[int]]
"""Block ids in token order, one list for each cache group."""

NO_BLOCK = -1
"""In a table, stands for a block that is behind the window, or is somebody else's business."""


class LoadState(enum.Enum):
    RUNNING = enum.auto()
    DONE = enum.auto()
    FAILED = enum.auto()
    OVERDUE = enum.auto()
    """Given up on, but it may still write. Its blocks stay out of use until it has FAILED."""


class Fetch(Protocol):
    """Blocks that are being filled, by another worker or from a cache tier.

    An idle engine does not poll: whatever fetches wakes it when the answer changes.
    """

    def poll(self) -> LoadState: ...


class KvSource(Fetch, Protocol):
    """A prompt's KV on another worker. Called on the engine's thread, so nothing here may block."""

    def match(self) -> int | None:
        """How many of the prompt's leading tokens it has KV for. None while it cannot tell."""
        ...

    def start(self, block_tables: BlockTables) -> None:
        """Begin to fill these blocks. Where the tables have `NO_BLOCK`, the engine needs none."""
        ...

    def has_gaps(self, group: int, index: int) -> bool:
        """Whether it leaves out some of this block's tokens, which are behind the window."""
        ...
