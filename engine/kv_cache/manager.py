"""Sequences' block tables over the pools of all cache groups: admission, growth, heirs, windows."""

import enum
import math
from collections.abc import Iterator

from splitserve.v1.worker_pb2 import BlockCounts

from ...core.config.settings import WorkerSettings
from ..types.kv_connector import NO_BLOCK, BlockTables
from ..types.scheduler_output import BlockCopy
from ..types.sequence import Sequence
from .blocks.entry import Changes
from .blocks.pool import BlockPool
from .loads import Loads
from .offload.tiers import Tiers
from .prefix_cache import Prefix, PrefixCache


class AllocStatus(enum.Enum):
    FOUND = enum.auto()
    SOON = enum.auto()
    """There is, once the tiers have saved what is to be evicted. They then wake the engine."""
    NONE = enum.auto()


class KvCacheManager:
    """The pools are of one size, and the first has the widest window."""

    def __init__(
        self,
        pools: list[BlockPool],
        tiers: Tiers,
        tokens_per_block: int,
        root_hash: bytes,
        settings: WorkerSettings,
    ) -> None:
        self.pools = pools
        self.tiers = tiers
        self.tokens_per_block = tokens_per_block
        self.reuse = PrefixCache(
            pools, tiers, tokens_per_block, root_hash, settings.kv_cache_config
        )
        self.loads = Loads(pools, tiers, self.reuse)
        pools[0].changes = self._changes = tiers.changes
        self._kept: dict[Sequence, Prefix] = {}  # held for sequences that are not in the batch
        self._has_windows = any(pool.window.size for pool in pools)

        # Under a window a sequence gets its blocks two steps ahead, so it may outgrow the pool.
        self._reach: float = math.inf
        self.max_window_blocks = 0
        window = pools[0].window
        num_seen = self.blocks_for(window.num_sinks) + self.blocks_for(window.size) + 1
        num_ahead = min(
            self.blocks_for(2 * settings.max_num_tokens), pools[0].num_blocks - num_seen
        )
        if window.size and num_ahead > 0:
            self._reach = num_ahead * tokens_per_block
            self.max_window_blocks = num_seen + num_ahead

    @property
    def num_available(self) -> int:
        return min(pool.num_available for pool in self.pools)

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.tokens_per_block)

    def most_blocks(self, num_tokens: int) -> int:
        """That a sequence holds at once on its way to this length."""
        num_blocks = self.blocks_for(num_tokens)
        return min(num_blocks, self.max_window_blocks or num_blocks)

    def num_held(self, sequence: Sequence) -> int:
        num_hidden = sequence.block_tables[0].count(NO_BLOCK) if self._has_windows else 0
        return sequence.num_blocks - num_hidden

    def is_outgrown(self, sequence: Sequence) -> bool:
        """Whether it has tokens that its blocks cannot take."""
        num_slots = len(sequence.block_tables[0]) * self.tokens_per_block
        return len(sequence.token_ids) + sequence.num_awaited > num_slots

    def room_of(self, sequence: Sequence) -> int:
        """How many more tokens its blocks can take."""
        num_used = sequence.num_computed + sequence.num_in_flight
        return sequence.num_blocks * self.tokens_per_block - num_used

    def num_stored(self, sequence: Sequence) -> int:
        """Its tokens whose KV is in every group."""
        if self.pools[-1].may_lag:
            return min(sequence.num_computed, sequence.num_drafter_computed)
        return sequence.num_computed

    def admit(
        self, sequence: Sequence, num_offered: int, num_wanted: int, copies: list[BlockCopy]
    ) -> AllocStatus:
        """Give a sequence its blocks, kept or cached ones first, and start to fill the others.

        Its job's source has `num_offered` tokens. It gets nothing unless it could have
        `num_wanted` blocks. A part-filled block that it shares is replaced, and the copy to make
        is added to `copies`, which then holds both blocks.
        """
        kept = self._kept.get(sequence)
        may_copy = self.num_available > num_wanted  # else there may never be a block to spare
        may_copy = may_copy and not num_offered  # the size of its pull would tell of the match
        cached = prefix = kept or self.reuse.match(sequence, may_copy)
        if needs_source := num_offered > cached.num_tokens:
            prefix = self.reuse.look_up(sequence, num_offered)
        copied = self._groups_to_copy(prefix, is_kept=kept is not None)
        if not self._fits(prefix, copied, num_wanted):
            return AllocStatus.NONE

        missing, tables = self.reuse.missing(prefix), self.hold(prefix.tables)
        num_new = self._blocks_in_reach(sequence, prefix.num_tokens) - len(tables[0])
        places = [group for group, _ in missing] + copied
        if not self._is_saved([num_new + places.count(group) for group in range(len(tables))]):
            self.release(tables)
            return AllocStatus.SOON
        self.forget(sequence)
        for group in copied:
            pool, table = self.pools[group], tables[group]
            copies.append(BlockCopy(group, table[-1], pool.allocate()))
            table[-1] = copies[-1].destination
            pool.hold(table[-1:])
        for group, index in missing:
            tables[group][index] = self.pools[group].allocate()
        sequence.block_tables = tables
        self._extend(sequence, num_new)
        sequence.num_published_blocks = prefix.num_tokens // self.tokens_per_block if kept else 0
        if not kept:
            sequence.num_drafter_computed = prefix.num_tokens
        size = self.tokens_per_block
        sequence.num_copied = 0 if kept or num_offered else cached.num_tokens % size
        if sequence.job.stats.first_scheduled_time is None and not kept:
            sequence.job.stats.num_cached_tokens = min(cached.num_tokens, sequence.prompt_len)
            sequence.job.stats.tokens_per_block = size
        source = sequence.job.source if num_offered else None
        self.loads.start(sequence, missing, prefix.num_tokens, source, needs_source)
        return AllocStatus.FOUND

    def grow(self, sequence: Sequence) -> AllocStatus:
        """Make sure that the sequence has blocks for its next tokens, if there is room."""
        num_new = self._blocks_in_reach(sequence, sequence.num_computed) - sequence.num_blocks
        if num_new > self.num_available:
            return AllocStatus.NONE
        if num_new > 0 and not self._is_saved([num_new] * len(self.pools)):
            return AllocStatus.SOON
        self._extend(sequence, num_new)
        return AllocStatus.FOUND

    def stretch(self, sequence: Sequence, num_tokens: int) -> int:
        """Give it blocks for so many tokens, if they are to be had now. Returns how many fit."""
        num_new = self.blocks_for(num_tokens) - sequence.num_blocks
        if 0 < num_new <= self.num_available and self._is_saved([num_new] * len(self.pools)):
            self._extend(sequence, num_new)
        return min(num_tokens, sequence.num_blocks * self.tokens_per_block)

    def advance(self, sequence: Sequence) -> None:
        """After a step: offer the blocks that it filled, and free those behind the window."""
        self.reuse.publish(sequence)
        if self._has_windows:
            for pool, table in self._by_pool(sequence.block_tables):
                hidden = pool.window.hidden_blocks(sequence.num_computed, self.tokens_per_block)
                first = hidden.stop
                while first > hidden.start and table[first - 1] != NO_BLOCK:
                    first -= 1
                pool.release(table[first : hidden.stop])
                table[first : hidden.stop] = [NO_BLOCK] * (hidden.stop - first)

    def let_go(self, sequence: Sequence) -> None:
        self.reuse.publish_rest(sequence)
        self.release(sequence.block_tables)
        sequence.block_tables = []

    def keep(self, sequence: Sequence, tables: BlockTables, num_tokens: int) -> None:
        """Hold these blocks for a sequence, until it is admitted or forgotten."""
        needed = [table[: self.blocks_for(num_tokens)] for table in tables]
        self._kept[sequence] = Prefix(self.hold(needed), num_tokens)

    def keeps(self, sequence: Sequence) -> bool:
        return sequence in self._kept

    def kept_for(self, sequence: Sequence) -> BlockTables:
        return self._kept[sequence].tables

    def bequeath(self, parent: Sequence, heir: Sequence) -> None:
        if prefix := self._kept.get(parent):
            self.keep(heir, *prefix)

    def forget(self, sequence: Sequence) -> None:
        if prefix := self._kept.pop(sequence, None):
            self.release(prefix.tables)

    def forget_all(self) -> None:
        for sequence in list(self._kept):
            self.forget(sequence)

    def hold(self, tables: BlockTables) -> BlockTables:
        """Take a hold of one's own on these blocks. Returns a copy of the tables."""
        for pool, blocks in self._by_pool(tables):
            pool.hold(blocks)
        return [list(blocks) for blocks in tables]

    def release(self, tables: BlockTables) -> None:
        for pool, blocks in self._by_pool(tables):
            pool.release(blocks)

    def lease(self, tables: BlockTables) -> BlockTables:
        for pool, blocks in self._by_pool(tables):
            pool.lease(blocks)
        return [list(blocks) for blocks in tables]

    def end_lease(self, tables: BlockTables) -> None:
        for pool, blocks in self._by_pool(tables):
            pool.end_lease(blocks)

    def tidy(self) -> None:
        """Before a step: take in what the tiers have finished, and what time has done."""
        for pool in self.pools:
            pool.lapse()
        self.tiers.tidy()

    def flush(self) -> None:
        for pool in self.pools:
            pool.flush()
        self.tiers.flush()
        self._changes.append(None)

    def vacate(self) -> None:
        """Keep no KV in memory. What is on disk stays."""
        for pool in self.pools:
            pool.evict_all()
        self.tiers.vacate()

    def take_changes(self) -> Changes:
        changes = self._changes[:]
        del self._changes[:]
        return changes

    def counts(self) -> BlockCounts:
        """Those of the fullest group."""
        return min(self.pools, key=lambda pool: pool.num_available).counts()

    def _groups_to_copy(self, prefix: Prefix, is_kept: bool) -> list[int]:
        """Only a block's last heir may write on in it."""
        if prefix.num_tokens % self.tokens_per_block == 0:
            return []
        return [
            group
            for group, (pool, table) in enumerate(self._by_pool(prefix.tables))
            if table[-1] != NO_BLOCK and (not is_kept or pool.num_holders(table[-1]) > 1)
        ]

    def _fits(self, prefix: Prefix, copied: list[int], num_wanted: int) -> bool:
        for group, (pool, table) in enumerate(self._by_pool(prefix.tables)):
            num_shared = sum(block != NO_BLOCK and pool.num_holders(block) > 0 for block in table)
            if num_wanted - num_shared + (group in copied) > pool.num_available:
                return False
        return True

    def _blocks_in_reach(self, sequence: Sequence, num_computed: int) -> int:
        length = len(sequence.token_ids) + sequence.num_awaited
        return self.blocks_for(int(min(length, num_computed + self._reach)))

    def _is_saved(self, counts: list[int]) -> bool:
        """Whether each pool can give out so many blocks now, and lose nothing that a tier wants."""
        each = [self.tiers.save(g, pool, counts[g]) for g, pool in enumerate(self.pools)]
        return all(each)

    def _extend(self, sequence: Sequence, num_blocks: int) -> None:
        for pool, table in self._by_pool(sequence.block_tables):
            table.extend(pool.allocate() for _ in range(num_blocks))

    def _by_pool(self, tables: BlockTables) -> Iterator[tuple[BlockPool, list[int]]]:
        return zip(self.pools, tables, strict=True)
