"""The order in which a pool or a tier gives blocks up."""

import heapq
import itertools
import math
import time
from collections.abc import Iterator
from typing import Generic, TypeVar

from sortedcontainers import SortedList

from ....core.tenancy.tenants import Tenant
from ...types.retention import DEFAULT_PRIORITY
from .entry import Entry

Key = TypeVar("Key")

IDLE_S = 300  # after which a tenant has no share, so that one alone has the whole cache


class EvictionOrder(Generic[Key]):
    """Idle tenants' blocks first, and then those of the tenant that has most, for its weight.

    Of a tenant's, the lowest priority goes first, and of equals the one that was added first.
    Time changes the order only in `expire_priorities`.
    """

    def __init__(self) -> None:
        self._turns = itertools.count()
        self._members: dict[Key, tuple[Entry, int]] = {}
        self._orders: dict[Tenant, SortedList] = {}  # of (priority, turn, key)
        self._last_uses: dict[Tenant, float] = {}  # of those that are not idle, the oldest first
        self._deadlines = SortedList()  # of (time, turn, key)

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, key: Key) -> bool:
        return key in self._members

    def __iter__(self) -> Iterator[Key]:
        if len(self._orders) > 1:
            return (key for _, key in heapq.merge(*map(self._ranked, self._orders)))
        return (key for order in self._orders.values() for _, _, key in order)

    def __getitem__(self, key: Key) -> Entry:
        return self._members[key][0]

    def add(self, key: Key, entry: Entry) -> None:
        self._last_uses.pop(entry.tenant, None)
        self._last_uses[entry.tenant] = time.monotonic()
        self._insert(key, entry, next(self._turns))

    def remove(self, key: Key) -> Entry:
        entry, turn = self._members.pop(key)
        (order := self._orders[entry.tenant]).remove((entry.priority.value, turn, key))
        if not order:
            del self._orders[entry.tenant]
        if entry.priority.duration_s < math.inf:
            self._deadlines.remove((_deadline(entry), turn, key))
        return entry

    def change(self, key: Key, entry: Entry) -> None:
        """It keeps its turn."""
        _, turn = self._members[key]
        self.remove(key)
        self._insert(key, entry, turn)

    def expire_priorities(self) -> list[Key]:
        """Give the default priority to those whose own has run out, and return them."""
        uses, now = self._last_uses, time.monotonic()
        while uses and uses[oldest := next(iter(uses))] < now - IDLE_S:
            del uses[oldest]
        if not self._deadlines:
            return []
        keys = [key for _, _, key in self._deadlines.irange(maximum=(now, math.inf))]
        for key in keys:
            self.change(key, self[key]._replace(priority=DEFAULT_PRIORITY))
        return keys

    def _ranked(self, tenant: Tenant) -> Iterator[tuple[tuple[bool, float, Tenant], Key]]:
        """Each key with how its tenant would stand when its turn came."""
        order, is_active = self._orders[tenant], tenant in self._last_uses
        for index, (_, _, key) in enumerate(order):
            yield (is_active, (index - len(order)) / tenant.weight, tenant), key

    def _insert(self, key: Key, entry: Entry, turn: int) -> None:
        self._members[key] = (entry, turn)
        if entry.tenant not in self._orders:
            self._orders[entry.tenant] = SortedList()
        self._orders[entry.tenant].add((entry.priority.value, turn, key))
        if entry.priority.duration_s < math.inf:
            self._deadlines.add((_deadline(entry), turn, key))


def _deadline(entry: Entry) -> float:
    return entry.last_use + entry.priority.duration_s
