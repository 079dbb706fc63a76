"""A manager for each kind of cache group. It owns the group's pool, and knows its block size."""

import itertools
from collections.abc import Callable

from ...core.config.window import Window
from ...core.protocol.cache_state import TOKENS_PER_STATE
from ..types.kv_connector import NO_BLOCK
from .blocks.pool import BlockPool

IsCached = Callable[[int], bool]
"""Whether the group has the block that ends after so many of a sequence's tokens."""


class GroupManager:
    """For full attention, where a sequence needs every block that it has filled."""

    may_lag = False
    is_recurrent = False

    def __init__(self, pool: BlockPool, tokens_per_block: int) -> None:
        self.pool = pool
        self.tokens_per_block = tokens_per_block

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.tokens_per_block)

    def num_visible_blocks(self) -> int | None:
        """The most blocks that one token attends to, if there is a limit."""
        return None

    def hidden_blocks(self, num_tokens: int) -> range:
        """The blocks that no token after the first `num_tokens` attends to."""
        return range(0)

    def num_held(self, table: list[int]) -> int:
        return len(table)

    def reusable_ends(self, num_tokens: int) -> range:
        """Where each block ends that the cache may have, for a sequence to go on from there."""
        return range(self.tokens_per_block, num_tokens + 1, self.tokens_per_block)

    def longest_hit(self, is_cached: IsCached, num_tokens: int) -> int:
        """The most tokens, up to `num_tokens`, after which a sequence can go on from the cache."""
        return max(itertools.takewhile(is_cached, self.reusable_ends(num_tokens)), default=0)

    def blocks_to_load(self, table: list[int], num_tokens: int) -> list[int]:
        """The indices that a pull or a tier must fill, for a sequence to go on from there."""
        hidden = self.hidden_blocks(num_tokens)
        return [i for i, block in enumerate(table) if block == NO_BLOCK and i not in hidden]

    def must_copy_last(self, table: list[int], num_tokens: int, is_fork: bool) -> bool:
        """A part-filled block is copied before it is written on, except by its last child."""
        if num_tokens % self.tokens_per_block == 0 or table[-1] == NO_BLOCK:
            return False
        return not is_fork or self.pool.num_holders(table[-1]) > 1

    def free_hidden(self, table: list[int], num_tokens: int) -> None:
        """Release the blocks that the sequence has no more use for."""


class SlidingWindowManager(GroupManager):
    """A table has `NO_BLOCK` between the attention sinks and the window."""

    def __init__(self, pool: BlockPool, tokens_per_block: int, window: Window) -> None:
        super().__init__(pool, tokens_per_block)
        self._window = window

    def num_visible_blocks(self) -> int:
        return self.blocks_for(self._window.num_sinks) + self.blocks_for(self._window.size) + 1

    def hidden_blocks(self, num_tokens: int) -> range:
        return self._window.hidden_blocks(num_tokens, self.tokens_per_block)

    def num_held(self, table: list[int]) -> int:
        return len(table) - table.count(NO_BLOCK)

    def longest_hit(self, is_cached: IsCached, num_tokens: int) -> int:
        size = self.tokens_per_block
        end = hit = num_tokens // size * size
        sinks_end = min(hit, self.blocks_for(self._window.num_sinks) * size)
        if (num_cached := super().longest_hit(is_cached, sinks_end)) < sinks_end:
            return num_cached
        while end > 0 and end // size - 1 not in self.hidden_blocks(hit):
            if not is_cached(end):
                hit = end - size
            end -= size
        return hit

    def free_hidden(self, table: list[int], num_tokens: int) -> None:
        hidden = self.hidden_blocks(num_tokens)
        first = hidden.stop
        while first > hidden.start and table[first - 1] != NO_BLOCK:
            first -= 1
        self.pool.release(table[first : hidden.stop])
        table[first : hidden.stop] = [NO_BLOCK] * (hidden.stop - first)


class RecurrentManager(GroupManager):
    """A table has one block, with the state after all of the sequence's tokens.

    The cache has snapshots of states, each where one of the first group's blocks ends.
    """

    is_recurrent = True

    def __init__(self, pool: BlockPool, kv_block_size: int) -> None:
        super().__init__(pool, TOKENS_PER_STATE)
        self._kv_block_size = kv_block_size

    def reusable_ends(self, num_tokens: int) -> range:
        is_at_end = num_tokens > 0 and num_tokens % self._kv_block_size == 0
        return range(num_tokens, num_tokens + is_at_end)

    def longest_hit(self, is_cached: IsCached, num_tokens: int) -> int:
        size = self._kv_block_size
        return next(filter(is_cached, range(num_tokens // size * size, 0, -size)), 0)

    def must_copy_last(self, table: list[int], num_tokens: int, is_fork: bool) -> bool:
        is_snapshot = any(map(self.pool.is_published, table))
        return is_snapshot or super().must_copy_last(table, num_tokens, is_fork)


class DraftManager(GroupManager):
    """A draft model's KV may lag: a prefix hits without it, and the drafter fills the gap.

    The gap may lie behind the draft model's window, so it keeps all of its blocks.
    """

    may_lag = True
