"""Sequences' block tables: admission, growth, forks and leases, over all cache groups at once."""

import enum
import math
import sys
from collections.abc import Collection, Iterator

from splitserve.v1.worker_pb2 import BlockCounts

from ...core.config.settings import WorkerSettings
from ..types.kv_connector import NO_BLOCK, BlockTables
from ..types.scheduler_output import BlockCopy
from ..types.sequence import Sequence
from .blocks.entry import Changes
from .group_managers import GroupManager
from .loads import Loads
from .offload.tiers import Tiers
from .prefix_cache import Prefix, PrefixCache
from .recurrent_states import NUM_SPARE, PROMPT_SNAPSHOTS, RecurrentStates


class AllocStatus(enum.Enum):
    OK = enum.auto()
    LATER = enum.auto()
    """There is room once the tiers have saved what is to be evicted. They then wake the engine."""
    NO_SPACE = enum.auto()


class KvCacheManager:
    """It combines the answers of the groups' managers, whose pools and blocks may differ in size.

    Cache events, stats and estimates count the first group's blocks. That group has the widest
    window, and a block size that divides the others'. Recurrent states are counted apart from the
    blocks of KV, since a sequence takes one however long it is.
    """

    def __init__(
        self, groups: list[GroupManager], tiers: Tiers, root_hash: bytes, settings: WorkerSettings
    ) -> None:
        self.groups = groups
        self.pools = [group.pool for group in groups]
        self.tiers = tiers
        self.tokens_per_block = groups[0].tokens_per_block
        self.prefix_cache = PrefixCache(groups, tiers, root_hash, settings.kv_cache_config)
        self.loads = Loads(groups, tiers, self.prefix_cache)
        self.pools[0].changes = self._changes = tiers.changes
        self.states: RecurrentStates | None = None
        for index, group in enumerate(groups):
            if group.is_recurrent:
                self.states = RecurrentStates(index, group, tiers, self.prefix_cache)
                group.pool.changes = self._changes
        self._kv_pools = {i: g.pool for i, g in enumerate(groups) if not g.is_recurrent}
        self._retained: dict[Sequence, Prefix] = {}  # for sequences that are not in the batch
        self._has_windows = any(group.num_visible_blocks() for group in groups)

        # If every group of KV has a window, a sequence gets its blocks only two steps ahead, and
        # so may be longer than the pool.
        self.reach: float = math.inf
        self._limits = [sys.maxsize] * len(groups)  # on the blocks that one sequence holds
        self.max_window_blocks = 0
        visible = [group.num_visible_blocks() or group.pool.num_blocks for group in groups]
        reach = min(
            min(group.blocks_for(2 * settings.max_num_tokens), group.pool.num_blocks - count)
            * group.tokens_per_block
            for group, count in zip(groups, visible, strict=True)
            if not group.is_recurrent
        )
        if reach > 0:
            self.reach = reach
            self._limits = [n + g.blocks_for(reach) for g, n in zip(groups, visible, strict=True)]
            self.max_window_blocks = self._limits[0]

    @property
    def num_available(self) -> int:
        return min(pool.num_available for pool in self._kv_pools.values())

    def most_blocks(self, num_tokens: int) -> int:
        """That a sequence holds at once in the first group, on its way to this length."""
        return min(self.groups[0].blocks_for(num_tokens), self._limits[0])

    def num_held(self, sequence: Sequence) -> int:
        return self.groups[0].num_held(sequence.block_tables[0])

    def blocks_needed(self, sequences: Collection[Sequence], with_output: bool) -> list[int]:
        """In each group, beyond what they hold: for their tokens, or for all that they may get."""
        counts = [0] * len(self.groups)
        for sequence in sequences:
            length = max(len(sequence.token_ids), sequence.max_len - 1 if with_output else 0)
            for index, group in enumerate(self.groups):
                counts[index] += min(group.blocks_for(length), self._limits[index])
                if sequence.block_tables:
                    counts[index] -= group.num_held(sequence.block_tables[index])
        return counts

    def num_spare(self, needed: list[int]) -> int:
        """The blocks left in the tightest group once these are taken. It may be negative."""
        return min(pool.num_available - needed[group] for group, pool in self._kv_pools.items())

    def num_stored(self, sequence: Sequence) -> int:
        """Its tokens whose KV is in every group."""
        if self.groups[-1].may_lag:
            return min(sequence.num_computed, sequence.num_draft_computed)
        return sequence.num_computed

    def finished_tables(self, sequence: Sequence) -> BlockTables:
        """A copy of a running sequence's tables, without the state that its steps write over."""
        tables = self._by_group(sequence.block_tables)
        return [[NO_BLOCK] if group.is_recurrent else list(table) for group, table in tables]

    def admit(
        self, sequence: Sequence, num_offered: int, needed: list[int], copies: list[BlockCopy]
    ) -> AllocStatus:
        """Give a sequence its blocks, retained or cached ones first, and start to fill the others.

        Its request's source has `num_offered` tokens. It gets nothing unless the groups have the
        `needed` blocks. A part-filled block that it shares is replaced, and the copy to make is
        added to `copies`, which then holds both blocks. A state is not copied: the first chunk
        reads one block, and writes another.
        """
        retained, state = self._retained.get(sequence), sequence.state
        may_copy = self.num_spare(needed) > 0  # else there may never be a block for the copy
        may_copy = may_copy and not num_offered  # the size of its pull would reveal the match
        cached = prefix = retained or self.prefix_cache.match(sequence, may_copy)
        if needs_source := num_offered > cached.num_tokens:
            prefix = self.prefix_cache.look_up(sequence, num_offered)
        copied = [
            index
            for index, (group, table) in enumerate(self._by_group(prefix.tables))
            if group.must_copy_last(table, prefix.num_tokens, is_fork=retained is not None)
        ]
        if not self._fits(prefix, copied, needed):
            return AllocStatus.NO_SPACE

        missing, tables = self.prefix_cache.missing(prefix), self._hold(prefix.tables)
        new = self._num_new(tables, self._length_in_reach(sequence, prefix.num_tokens))
        replaced = [group for group, _ in missing] + copied
        if self.states and not retained:  # or its snapshots would find no room
            replaced += [self.states.group] * PROMPT_SNAPSHOTS
        if not self._is_saved([count + replaced.count(group) for group, count in enumerate(new)]):
            self._release(tables)
            return AllocStatus.LATER

        self.drop_retained(sequence)
        for group in copied:
            pool, table = self.pools[group], tables[group]
            if self.groups[group].is_recurrent:
                sequence.next_state = pool.allocate()
                continue
            copies.append(BlockCopy(group, table[-1], pool.allocate()))
            table[-1] = copies[-1].destination
            pool.hold(table[-1:])
        for group, index in missing:
            tables[group][index] = self.pools[group].allocate()
        sequence.block_tables, sequence.first_unsent = tables, [0] * len(tables)
        self.extend(sequence, new)

        size = self.tokens_per_block
        sequence.num_published = prefix.num_tokens // size * size if retained else 0
        sequence.num_copied = 0 if retained or num_offered else cached.num_tokens % size
        if not retained:
            sequence.num_draft_computed = prefix.num_tokens
            if self.states:
                self.states.plan_snapshots(sequence, prefix.num_tokens)
        if state.stats.first_scheduled_time is None and not retained:
            state.stats.num_cached_tokens = min(cached.num_tokens, sequence.prompt_len)
            state.stats.tokens_per_block = size
        source = state.source if num_offered else None
        self.loads.start(sequence, missing, prefix.num_tokens, source, needs_source)
        return AllocStatus.OK

    def grow(self, sequence: Sequence) -> AllocStatus:
        """Give a running sequence blocks for its next tokens, if there is room."""
        return self.reserve(sequence, self._length_in_reach(sequence, sequence.num_computed))

    def reserve(self, sequence: Sequence, num_tokens: int) -> AllocStatus:
        """Give a running sequence slots for so many tokens, or else nothing."""
        if num_tokens <= sequence.num_slots:
            return AllocStatus.OK
        new = self._num_new(sequence.block_tables, num_tokens)
        if self.num_spare(new) < 0:
            return AllocStatus.NO_SPACE
        if not self._is_saved(new):
            return AllocStatus.LATER
        self.extend(sequence, new)
        return AllocStatus.OK

    def extend(self, sequence: Sequence, counts: list[int]) -> None:
        """Add so many blocks to each of its tables. The caller knows that they are available."""
        tables = sequence.block_tables
        sequence.first_unsent = sequence.first_unsent or list(map(len, tables))
        for pool, table, count in zip(self.pools, tables, counts, strict=True):
            table.extend(pool.allocate() for _ in range(count))
        sequence.num_slots = min(len(t) * g.tokens_per_block for g, t in self._by_group(tables))

    def advance(self, sequence: Sequence) -> None:
        """After a step: cache the blocks that it filled, and free those behind the window."""
        self.prefix_cache.publish(sequence)
        if self._has_windows:
            for group, table in self._by_group(sequence.block_tables):
                group.free_hidden(table, sequence.num_computed)

    def free(self, sequence: Sequence) -> None:
        self.prefix_cache.publish_rest(sequence)
        self._release(sequence.block_tables)
        if self.states:
            self.states.free(sequence)
        sequence.block_tables, sequence.num_slots = [], 0

    def retain(self, sequence: Sequence, tables: BlockTables, num_tokens: int) -> None:
        """Hold these blocks for a sequence outside the batch, until it is admitted."""
        needed = [table[: group.blocks_for(num_tokens)] for group, table in self._by_group(tables)]
        self._retained[sequence] = Prefix(self._hold(needed), num_tokens)

    def retains(self, sequence: Sequence) -> bool:
        return sequence in self._retained

    def share_blocks(self, parent: Sequence, child: Sequence) -> None:
        if prefix := self._retained.get(parent):
            self.retain(child, *prefix)

    def drop_retained(self, sequence: Sequence) -> None:
        if prefix := self._retained.pop(sequence, None):
            self._release(prefix.tables)

    def drop_all_retained(self) -> None:
        for sequence in list(self._retained):
            self.drop_retained(sequence)

    def lease(self, sequence: Sequence) -> BlockTables:
        """Hold the blocks that are retained for it, until `end_lease`."""
        tables = self._retained[sequence].tables
        for group, table in self._by_group(tables):
            group.pool.lease(table)
        return [list(table) for table in tables]

    def end_lease(self, tables: BlockTables) -> None:
        for group, table in self._by_group(tables):
            group.pool.end_lease(table)

    def poll(self) -> None:
        """Before a step: expire priorities, and take in the copies that the tiers have finished."""
        for pool in self.pools:
            pool.expire_priorities()
        self.tiers.poll()

    def flush(self) -> None:
        for pool in self.pools:
            pool.flush()
        self.tiers.flush()
        self._changes.append(None)

    def evict_all(self) -> None:
        """Keep no KV in memory. What is on disk stays."""
        for pool in self.pools:
            pool.evict_all()
        self.tiers.evict_all()

    def take_changes(self) -> Changes:
        changes = self._changes[:]
        del self._changes[:]
        return changes

    def counts(self) -> BlockCounts:
        """Those of the fullest group of KV."""
        return min(self._kv_pools.values(), key=lambda pool: pool.num_available).counts()

    def _fits(self, prefix: Prefix, copied: list[int], needed: list[int]) -> bool:
        for group, (pool, table) in enumerate(zip(self.pools, prefix.tables, strict=True)):
            num_shared = sum(block != NO_BLOCK and pool.num_holders(block) > 0 for block in table)
            num_left = NUM_SPARE if self.groups[group].is_recurrent else 0
            if needed[group] - num_shared + (group in copied) + num_left > pool.num_available:
                return False
        return True

    def _length_in_reach(self, sequence: Sequence, num_computed: int) -> int:
        return int(min(len(sequence.token_ids) + sequence.num_awaited, num_computed + self.reach))

    def _num_new(self, tables: BlockTables, num_tokens: int) -> list[int]:
        return [
            max(0, g.blocks_for(num_tokens) - len(table)) for g, table in self._by_group(tables)
        ]

    def _is_saved(self, counts: list[int]) -> bool:
        """Whether each pool can give out so many blocks now, and lose nothing that a tier wants."""
        each = [self.tiers.save(g, pool, counts[g]) for g, pool in enumerate(self.pools)]
        return all(each)

    def _hold(self, tables: BlockTables) -> BlockTables:
        """Take a reference to these blocks. Returns a copy of the tables."""
        for group, table in self._by_group(tables):
            group.pool.hold(table)
        return [list(table) for table in tables]

    def _release(self, tables: BlockTables) -> None:
        for group, table in self._by_group(tables):
            group.pool.release(table)

    def _by_group(self, tables: BlockTables) -> Iterator[tuple[GroupManager, list[int]]]:
        return zip(self.groups, tables, strict=True)
