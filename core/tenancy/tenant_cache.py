"""An LRU cache with separate entries for each tenant, so timing reveals no other's work."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

from .shares import Shares
from .tenants import Tenant

T = TypeVar("T")


class TenantCache(Generic[T]):
    """When it is full, the tenant furthest over its share loses its least recently used entry.

    Any thread may use it.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._lock = threading.Lock()
        self._entries: dict[Tenant, OrderedDict[Hashable, tuple[T, int]]] = {}
        self._sizes = Shares()

    def get(self, tenant: Tenant, key: Hashable) -> T | None:
        with self._lock:
            if (own := self._entries.get(tenant)) is None or key not in own:
                return None
            own.move_to_end(key)
            return own[key][0]

    def put(self, tenant: Tenant, key: Hashable, value: T, size: int = 1) -> T:
        """Returns the value. `size` is in the capacity's unit, and above 0."""
        with self._lock:
            if size <= self._capacity and key not in self._entries.get(tenant, ()):
                self._entries.setdefault(tenant, OrderedDict())[key] = value, size
                self._sizes.add(tenant, size)
            while self._sizes.total > self._capacity:
                entries = self._entries[heaviest := self._sizes.heaviest()]
                _, (_, freed) = entries.popitem(last=False)
                self._sizes.remove(heaviest, freed)
                if not entries:
                    del self._entries[heaviest]
        return value

    def clear(self) -> None:
        with self._lock:
            self._entries, self._sizes = {}, Shares()
