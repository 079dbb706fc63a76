"""A bounded store of evicted blocks. Its index belongs to the engine's thread."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from splitserve.v1.worker_pb2 import TierLoad

from ....core.config.limits import MAX_RETENTION_PRIORITY
from ...types.retention import Priority
from ..blocks.entry import Change, Changes, Entry, Level
from ..blocks.eviction import EvictionOrder

Data = NDArray[np.uint8]
"""One block's bytes, which nobody changes."""


class Key(NamedTuple):
    group: int
    hash: bytes


class Tier:
    """As it stands, the tier in host memory."""

    level = Level.HOST

    def __init__(
        self, capacity_bytes: int, block_sizes: list[int], state_group: int | None = None
    ) -> None:
        """It notes changes in the first group, and in that of recurrent states."""
        self.capacity_bytes = capacity_bytes
        self.changes: Changes = []
        self.wake: Callable[[], None] = lambda: None  # the engine, so that it calls `poll`
        self.problem = ""  # why it takes no more
        self._block_sizes = block_sizes  # what a block of each group takes here
        self._noted_groups = 0, state_group
        self._size_bytes = 0
        self._num_hits = 0
        self._order = EvictionOrder[Key]()
        self._data: dict[Key, Data] = {}

    def __contains__(self, key: Key) -> bool:
        return key in self._order

    @property
    def capacity_blocks(self) -> int:
        return self.capacity_bytes // sum(self._block_sizes)

    def put(self, key: Key, entry: Entry, data: Data) -> None:
        """It makes no room by evicting its own tenant's blocks of a higher priority."""
        size_bytes = self._block_sizes[key.group]
        while self._size_bytes + size_bytes > self.capacity_bytes:
            victim = next(iter(self._order), None)
            is_own = victim is None or self._order[victim].tenant == entry.tenant
            if not self._evict(entry.priority.value if is_own else MAX_RETENTION_PRIORITY):
                return
        self._store(key, data)
        self._enter(key, entry)

    def touch(self, key: Key, entry: Entry | None = None) -> None:
        """Make it the last of its priority to go. An `entry` may raise that priority."""
        old = self._order.remove(key)
        new = entry if entry is not None and entry.priority >= old.priority else old
        self._order.add(key, new)
        if new.priority != old.priority:
            self._note(key, new, is_present=True)

    def priority_of(self, key: Key) -> Priority:
        return self._order[key].priority

    def reader(self, key: Key) -> Callable[[], Data | None]:
        """For any thread. It gives None if the block turns out to be damaged."""
        data = self._data[key]
        return lambda: data

    def count_hit(self) -> None:
        self._num_hits += 1

    def remove(self, key: Key) -> None:
        self._size_bytes -= self._block_sizes[key.group]
        self._discard(key)
        self._note(key, self._order.remove(key), is_present=False)

    def poll(self) -> None:
        for key in self._order.expire_priorities():
            self._note(key, self._order[key], is_present=True)

    def evict_all(self) -> None:
        for key in list(self._order):
            self.remove(key)

    def flush(self) -> None:
        """It notes no changes."""
        self._order, self._data, self._size_bytes = EvictionOrder[Key](), {}, 0

    def settle(self) -> None:
        """Wait, on any thread, for the writes and deletions that have been started."""

    def load(self) -> TierLoad:
        return TierLoad(
            num_blocks=len(self._order),
            size_bytes=self._size_bytes,
            num_hits=self._num_hits,
            problem=self.problem,
        )

    def _evict(self, highest_priority: int) -> bool:
        victim = next(iter(self._order), None)
        if victim is None or self._order[victim].priority.value > highest_priority:
            return False
        self.remove(victim)
        return True

    def _enter(self, key: Key, entry: Entry) -> None:
        self._size_bytes += self._block_sizes[key.group]
        self._order.add(key, entry)
        self._note(key, entry, is_present=True)

    def _store(self, key: Key, data: Data) -> None:
        self._data[key] = data

    def _discard(self, key: Key) -> None:
        self._data.pop(key, None)

    def _note(self, key: Key, entry: Entry, is_present: bool) -> None:
        if key.group in self._noted_groups:
            self.changes.append(Change(self.level, entry, is_present))
