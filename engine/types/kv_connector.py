"""How a request's KV and first tokens cross between workers, as far as the engine sees it."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from .sampler_output import SamplerOutput

BlockTables = list[list[int]]
"""Block ids in token order, one list for each cache group."""

NO_BLOCK = -1
"""In a table, stands for a block that is behind the window, or that is not to be filled."""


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

    def start(self, block_tables: BlockTables, dp_rank: int) -> None:
        """Begin to fill these blocks. Where the tables have `NO_BLOCK`, the engine needs none."""
        ...

    def has_gaps(self, group: int, index: int) -> bool:
        """Whether it leaves out some of this block's tokens, which are behind the window."""
        ...


@dataclass(eq=False)
class KvConnector:
    """Both sides of a hand-off. With the defaults, a request runs both phases on one engine."""

    # The sending side, on a context server.
    hands_off: bool = False
    """Stop after the first tokens and, if there is more to generate, lease the prompt's blocks."""
    on_progress: Callable[[BlockTables, int, int, int], object] | None = None
    """Called on the engine's thread as the prompt's blocks fill, with the tables, the tokens in
    them, the number of admissions so far and the DP rank. A new admission voids earlier calls."""

    # The receiving side, on a generation server.
    source: KvSource | None = None
    """It is tried once. If it fails, the prompt is computed."""
    is_due: Callable[[], bool] | None = None
    """Whether the source is about to be done, so that a step should wait to include the request.
    Whatever makes it false wakes the engine."""
    local_blocks: BlockTables | None = None
    """In place of a source: the prompt's KV on a lease of this engine's own, which it ends."""
    dp_rank: int = 0  # whose pool has `local_blocks`
    first_tokens: SamplerOutput | None = None  # they are reported again
    draft_token_ids: Sequence[int] = ()
    awaits_first_tokens: bool = False
    """The two above are set before the source is done. If it fails, they are sampled here."""
