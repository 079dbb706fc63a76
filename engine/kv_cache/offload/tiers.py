"""Moving blocks between the pools and the tiers behind them, off the engine's thread.

A block is saved shortly before its turn to be evicted, and is not given out until then. So a step
never waits for a copy: at worst one sequence does, if it takes more blocks than were saved ahead.
"""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from ....core.utils.errors import first_line
from ...types.kv_connector import LoadState
from ...types.retention import Priority
from ...types.sequence import RequestStats
from ..blocks.entry import Changes, Entry, Level
from ..blocks.pool import BlockPool
from .tier import Data, Key, Tier

logger = logging.getLogger(__name__)

T = TypeVar("T")

_MOST_SAVED_AHEAD = 64
_MOST_AT_ONCE = 32  # so that a large eviction does not take its whole size in host memory


class PoolMemory(Protocol):
    """For any thread. Each copy has ended when its call returns."""

    def read(self, group: int, block: int) -> Data: ...

    def write(self, group: int, block: int, data: Data) -> None: ...


@dataclass(frozen=True)
class _Save:
    pool: BlockPool
    entries: dict[int, Entry]  # by block
    group: int
    copies: Future[list[Data]]


@dataclass(eq=False)
class TierFetch:
    sources: dict[Key, Tier]
    stats: RequestStats
    damaged: Future[list[Key]] = field(init=False)
    state: LoadState = LoadState.RUNNING
    is_cancelled: bool = False
    writing: threading.Lock = field(default_factory=threading.Lock)

    def poll(self) -> LoadState:
        return self.state

    def cancel(self) -> None:
        """It writes no more. So it has failed at once, unless it is in the middle of a block."""
        self.is_cancelled = True
        if self.state is LoadState.RUNNING and not self.writing.locked():
            self.state = LoadState.FAILED


class Tiers:
    """False if there are none."""

    def __init__(
        self,
        tiers: list[Tier] | None = None,
        memory: PoolMemory | None = None,
        min_priority: int = 0,
    ) -> None:
        self.all = tiers or []  # the fastest first
        self.wake: Callable[[], None] = lambda: None
        self.changes: Changes = [change for tier in self.all for change in tier.changes]
        for tier in self.all:
            tier.changes, tier.wake = self.changes, lambda: self.wake()
        self.saver: Executor = ThreadPoolExecutor(1, thread_name_prefix="save")
        self.fetcher: Executor = ThreadPoolExecutor(1, thread_name_prefix="fetch")
        # Another, so that no hit in host memory waits for a disk.
        self._disk_fetcher: Executor = ThreadPoolExecutor(1, thread_name_prefix="fetch")
        self._memory = memory
        self._min_priority = min_priority
        self._saves: dict[int, _Save] = {}  # one at a time for each group
        self._fetches: list[TierFetch] = []

    def __bool__(self) -> bool:
        return bool(self.all)

    def __contains__(self, key: Key) -> bool:
        return any(key in tier for tier in self.all)

    def priority_of(self, key: Key) -> Priority:
        return max(tier.priority_of(key) for tier in self.all if key in tier)

    def save(self, group: int, pool: BlockPool, count: int) -> bool:
        """Start on the blocks that are next to go. Returns whether `count` may be given out now."""
        if not self.all:
            return True
        under_way = self._saves[group].entries if group in self._saves else {}
        wanted: dict[int, Entry] = {}
        for block, entry in pool.victims(count + min(_MOST_SAVED_AHEAD, pool.num_blocks // 8)):
            if block in pool.offered or block in under_way:
                continue
            key = Key(group, entry.hash)
            is_worth_it = entry.is_full and entry.priority.value >= self._min_priority
            if not (is_worth_it and self._takers(key)):
                self._offer(key, entry, None)
                pool.offered.add(block)
            elif not under_way and len(wanted) < _MOST_AT_ONCE:
                wanted[block] = entry
        if wanted:
            copies = self._submit(self.saver, lambda: [self._read(group, b) for b in wanted])
            self._saves[group] = _Save(pool, wanted, group, copies)
        return all(b in pool.offered and b not in under_way for b, _ in pool.victims(count))

    def fetch(self, blocks: dict[Key, int], stats: RequestStats) -> TierFetch:
        """Start to copy these into their blocks, which the caller holds."""
        sources = {key: next(tier for tier in self.all if key in tier) for key in blocks}
        readers = {key: tier.reader(key) for key, tier in sources.items()}
        for key in reversed(blocks):  # so that a prefix outlives the rest
            self._offer(key, None, None)

        fetch = TierFetch(sources, stats)

        def copy() -> list[Key]:
            """It goes on past a damaged block, so that all are found at once."""
            damaged = []
            for index, (key, read) in enumerate(readers.items()):
                if fetch.is_cancelled:
                    break
                try:
                    data = read()
                except TimeoutError:  # the rest of that tier's are no use, and may be as late
                    return damaged + [k for k in list(blocks)[index:] if sources[k] is sources[key]]
                if data is None:
                    damaged.append(key)
                with fetch.writing:  # which `cancel` sees, unless this sees that it was called
                    if data is not None and not damaged and not fetch.is_cancelled:
                        self._write(key.group, blocks[key], data)
            return damaged

        needs_disk = any(tier.level is Level.DISK for tier in sources.values())
        fetch.damaged = self._submit(self._disk_fetcher if needs_disk else self.fetcher, copy)
        self._fetches.append(fetch)
        return fetch

    def poll(self) -> None:
        if not self.all:
            return
        for save in [save for save in self._saves.values() if save.copies.done()]:
            self._end_save(self._saves.pop(save.group))
        for fetch in [fetch for fetch in self._fetches if fetch.damaged.done()]:
            self._fetches.remove(fetch)
            self._end_fetch(fetch)
        for tier in self.all:
            tier.poll()

    def flush(self) -> None:
        self._saves.clear()
        for tier in self.all:
            tier.flush()

    def evict_all(self) -> None:
        self._saves.clear()
        for tier in self.all:
            if tier.level is Level.HOST:
                tier.evict_all()

    def _takers(self, key: Key) -> list[Tier]:
        return [tier for tier in self.all if key not in tier and not tier.problem]

    def _offer(self, key: Key, entry: Entry | None, data: Data | None) -> None:
        """Tiers that have the block count it as used, and the others take `data` if it is given."""
        for tier in self.all:
            if key in tier:
                tier.touch(key, entry)
            elif entry is not None and data is not None and not tier.problem:
                tier.put(key, entry, data)

    def _end_save(self, save: _Save) -> None:
        copies = _result(save.copies, [])
        for entry, data in zip(save.entries.values(), copies, strict=False):
            self._offer(Key(save.group, entry.hash), entry, data)
        save.pool.offered.update(b for b in save.entries if not save.pool.num_holders(b))

    def _end_fetch(self, fetch: TierFetch) -> None:
        damaged = _result(fetch.damaged, list(fetch.sources))
        has_failed = bool(damaged) or fetch.is_cancelled
        fetch.state = LoadState.FAILED if has_failed else LoadState.DONE
        for key in damaged:
            if key in fetch.sources[key]:
                fetch.sources[key].remove(key)
        for key, tier in () if has_failed else fetch.sources.items():
            tier.count_hit()
            if key.group == 0 and fetch.stats.first_scheduled_time is None:
                fetch.stats.num_blocks_from_host += tier.level is Level.HOST
                fetch.stats.num_blocks_from_disk += tier.level is Level.DISK

    def _submit(self, thread: Executor, work: Callable[[], T]) -> Future[T]:
        future = thread.submit(work)
        future.add_done_callback(lambda _: self.wake())
        return future

    def _read(self, group: int, block: int) -> Data:
        assert self._memory is not None
        return self._memory.read(group, block)

    def _write(self, group: int, block: int, data: Data) -> None:
        assert self._memory is not None
        self._memory.write(group, block, data)


def _result(future: Future[T], otherwise: T) -> T:
    """A cache that fails costs time, and never a request."""
    if (error := future.exception()) is None:
        return future.result()
    logger.warning("Blocks could not be copied to or from a cache tier: %s.", first_line(error))
    return otherwise
