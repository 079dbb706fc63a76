"""Who holds each block of one cache group, and which blocks can be found by hash."""

import itertools
import time
from collections import Counter
from collections.abc import Iterator, Sequence

from splitserve.v1.worker_pb2 import BlockCounts

from ...types.kv_connector import NO_BLOCK
from ...types.retention import Priority
from .entry import Change, Changes, Entry, Level
from .eviction import EvictionOrder
from .siblings import Siblings


class BlockPool:
    """Wherever it takes a list of blocks, it passes over `NO_BLOCK`."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.num_ever_used = 0  # they are the first ones
        self.siblings = Siblings()
        self.changes: Changes | None = None  # where to note them, if anyone is to know
        self.offered: set[int] = set()
        """Cached blocks that the tiers have had their chance to save."""
        self._num_holders = [0] * num_blocks
        self._num_leases: Counter[int] = Counter()
        self._entries: dict[int, Entry] = {}
        self._block_of: dict[bytes, int] = {}
        # Blocks that nobody holds. The empty ones are given out first, from the end.
        self._empty = list(reversed(range(num_blocks)))
        self._cached = EvictionOrder[int]()

    @property
    def num_available(self) -> int:
        return len(self._empty) + len(self._cached)

    @property
    def num_leased(self) -> int:
        return len(self._num_leases)

    def num_holders(self, block: int) -> int:
        return self._num_holders[block]

    def find(self, block_hash: bytes) -> int:
        return self._block_of.get(block_hash, NO_BLOCK)

    def is_published(self, block: int) -> bool:
        return block in self._entries

    def victims(self, count: int) -> Iterator[tuple[int, Entry]]:
        """The cached blocks that the next `count` allocations would evict."""
        for block in itertools.islice(self._cached, max(0, count - len(self._empty))):
            yield block, self._entries[block]

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
            self.num_ever_used = max(self.num_ever_used, block + 1)
        else:
            self._take_from_cache(block := next(iter(self._cached)))
            self._withdraw(block)
        self._num_holders[block] = 1
        return block

    def hold(self, blocks: Sequence[int]) -> None:
        """Share blocks that are held or cached."""
        for block in _real(blocks):
            if self._num_holders[block] == 0:
                self._take_from_cache(block)
            self._num_holders[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        now = time.monotonic()
        # Backwards, so that a prefix outlives the blocks that are useless without it.
        for block in reversed(_real(blocks)):
            assert self._num_holders[block] > 0, f"block {block} was released twice"
            self._num_holders[block] -= 1
            if self._num_holders[block] > 0:
                continue
            if block in self._entries:
                self._entries[block] = entry = self._entries[block]._replace(last_use=now)
                self._cached.add(block, entry)
            else:
                self._empty.append(block)

    def publish(self, block: int, entry: Entry) -> bool:
        """Offer a held block's KV for reuse. If the like is on offer, only raise its priority."""
        if entry.hash in self._block_of:
            self.raise_priority(entry.hash, entry.priority)
            return False
        if block in self._entries:  # it was on offer with fewer tokens
            self._withdraw(block)
        self._block_of[entry.hash] = block
        self._enter(block, entry)
        return True

    def raise_priority(self, block_hash: bytes, priority: Priority) -> None:
        block = self.find(block_hash)
        if block != NO_BLOCK and priority > self._entries[block].priority:
            self.set_priority(block, priority)

    def set_priority(self, block: int, priority: Priority) -> None:
        if entry := self._entries.get(block):
            self._enter(block, entry._replace(priority=priority, last_use=time.monotonic()))
            if block in self._cached:
                self._cached.change(block, self._entries[block])

    def expire_priorities(self) -> None:
        """End the priorities whose time is up."""
        for block in self._cached.expire_priorities():
            self._enter(block, self._cached[block])

    def evict_all(self) -> None:
        for block in list(self._cached):
            self._take_from_cache(block)
            self._withdraw(block)
            self._empty.append(block)

    def flush(self) -> None:
        """Offer nothing that is there now. It notes no changes."""
        self._empty += self._cached
        self._cached, self.siblings = EvictionOrder[int](), Siblings()
        self._entries, self._block_of, self.offered = {}, {}, set()

    def lease(self, blocks: Sequence[int]) -> None:
        self.hold(blocks)
        self._num_leases.update(_real(blocks))

    def end_lease(self, blocks: Sequence[int]) -> None:
        self._num_leases -= Counter(blocks)
        self.release(blocks)

    def counts(self) -> BlockCounts:
        leased = self.num_leased
        return BlockCounts(
            total=self.num_blocks,
            free=len(self._empty),
            cached=len(self._cached),
            in_use=self.num_blocks - self.num_available - leased,
            leased=leased,
        )

    def _take_from_cache(self, block: int) -> None:
        self._cached.remove(block)
        self.offered.discard(block)

    def _enter(self, block: int, entry: Entry) -> None:
        self._entries[block] = entry
        self._note(entry, is_present=True)

    def _withdraw(self, block: int) -> None:
        entry = self._entries.pop(block)
        del self._block_of[entry.hash]
        self.siblings.discard(entry.hash)
        self._note(entry, is_present=False)

    def _note(self, entry: Entry, is_present: bool) -> None:
        if self.changes is not None and entry.is_full:
            self.changes.append(Change(Level.POOL, entry, is_present))


def _real(blocks: Sequence[int]) -> list[int]:
    return [block for block in blocks if block != NO_BLOCK]
