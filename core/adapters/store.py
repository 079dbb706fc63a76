"""A server's adapters: the catalog of their names, and their weights in host memory."""

import asyncio
import time
import weakref
from collections.abc import Callable, Iterator

from splitserve.v1.adapters_pb2 import AdapterEntry
from splitserve.v1.inference_pb2 import Request

from ..config.limits import MAX_ADAPTER_NAME_LENGTH, MAX_ADAPTER_NAMES, Limits
from ..config.server import LoraConfig
from ..protocol.checks import refuse_unknown_fields
from ..tenancy.shares import Shares
from ..tenancy.tenants import EVERYONE, Tenant
from ..utils.errors import RequestError, invalid
from .adapter import Adapter, check_fits_cache, not_found, read_inline

Key = str | tuple[str, int]
"""An operator's name, or a tenant's name and one of its task ids."""

_MAX_TASKS = 256  # for each tenant
_MAX_UNLOADED = 256


def key_of(entry: AdapterEntry) -> Key:
    return (entry.tenant, entry.task_id) if entry.HasField("task_id") else entry.name


class Catalog:
    """Maps adapter names and task ids to digests. Servers converge by merging their entries.

    An unloaded name keeps a tombstone, or a server that missed the unload would restore it.
    """

    def __init__(self) -> None:
        self._entries: dict[Key, AdapterEntry] = {}

    def __iter__(self) -> Iterator[AdapterEntry]:
        return iter(self._entries.values())

    def find(self, key: Key) -> AdapterEntry | None:
        entry = self._entries.get(key)
        return entry if entry is not None and entry.digest else None

    def names(self) -> list[str]:
        entries = list(self._entries.values())  # a request may be translated on another thread
        return sorted(entry.name for entry in entries if entry.name and entry.digest)

    def named_digests(self) -> set[bytes]:
        return {entry.digest for entry in self if entry.name and entry.digest}

    def next_version(self, key: Key) -> int:
        """A version above the key's last, even if that came from a server with a faster clock."""
        return max(time.time_ns(), self._entries.get(key, AdapterEntry()).version + 1)

    def update(self, entry: AdapterEntry) -> bool:
        """Store the entry if it is newer than the known one. Returns whether it was."""
        known = self._entries.get(key := key_of(entry))
        if known is not None and (entry.version, entry.digest) <= (known.version, known.digest):
            return False
        self._entries[key] = AdapterEntry.FromString(entry.SerializeToString())  # a copy of its own
        tasks = [e for e in self if e.HasField("task_id") and e.tenant == entry.tenant]
        self._keep_latest(tasks, _MAX_TASKS)
        self._keep_latest([e for e in self if not e.digest], _MAX_UNLOADED)
        return key in self._entries

    def check_new_name(self, name: str, model_name: str) -> None:
        if not 0 < len(name) <= MAX_ADAPTER_NAME_LENGTH or not name.isprintable():
            raise invalid(
                "lora_name", f"must be 1 to {MAX_ADAPTER_NAME_LENGTH} printable characters"
            )
        if name == model_name:
            raise invalid("lora_name", f"is {name!r}, which is the base model's")
        if self.find(name) is None and len(self.names()) >= MAX_ADAPTER_NAMES:
            raise invalid("lora_name", f"would be one more than the limit of {MAX_ADAPTER_NAMES}")

    def _keep_latest(self, entries: list[AdapterEntry], count: int) -> None:
        for entry in sorted(entries, key=lambda entry: entry.version)[:-count]:
            del self._entries[key_of(entry)]


class AdapterStore:
    """An LRU cache that evicts unnamed adapters first, so clients cannot evict an operator's.

    Among unnamed ones, the tenant with the most loses one. An evicted adapter can still be found
    while a request holds it.
    """

    def __init__(self, config: LoraConfig, on_change: Callable[[], None] = lambda: None) -> None:
        self.catalog = Catalog()
        self.max_bytes: int = config.host_cache_size
        self._max_adapters = config.max_cpu_loras
        self._on_change = on_change
        self._cached: dict[bytes, Adapter] = {}  # the least recently used first
        self._alive = weakref.WeakValueDictionary[bytes, Adapter]()

    @property
    def is_full(self) -> bool:
        return len(self._cached) >= self._max_adapters or 2 * self._size_bytes > self.max_bytes

    def digests(self) -> list[bytes]:
        return list(self._cached)

    def get(self, digest: bytes) -> Adapter | None:
        adapter = self._alive.get(digest)
        return adapter and self.put(adapter)

    def put(self, adapter: Adapter) -> Adapter:
        """Cache it. Returns the instance to use, which may be an equal one that was there."""
        adapter = self._alive.setdefault(adapter.digest, adapter)
        is_new = self._cached.pop(adapter.digest, None) is None
        if is_new:
            self._make_room(len(adapter.data))
        self._cached[adapter.digest] = adapter
        if is_new:
            self._on_change()
        return adapter

    def update(self, entry: AdapterEntry) -> bool:
        """Update the catalog, and drop the adapter that it replaces. Returns whether it changed."""
        old = self.catalog.find(key_of(entry))
        if is_newer := self.catalog.update(entry):
            if old is not None and all(old.digest != each.digest for each in self.catalog):
                self._cached.pop(old.digest, None)
            self._on_change()
        return is_newer

    async def resolve(self, request: Request, limits: Limits) -> None:
        """Reduce a client's `lora_config` to its key and catalog `entry`, caching any weights."""
        lora = request.lora_config
        refuse_unknown_fields(lora, "lora_config")
        if lora.HasField("entry"):
            raise invalid("lora_config.entry", "is for servers to set")
        if lora.WhichOneof("key") is None:
            raise invalid("lora_config", "needs a task_id or a name")
        key = (request.tenant.name, lora.task_id) if lora.HasField("task_id") else lora.name
        if lora.HasField("weights") or lora.HasField("config"):
            if isinstance(key, str):
                raise invalid("lora_config.weights", "go with a task_id, and not with a name")
            self._add_task(*key, await asyncio.to_thread(read_inline, lora, limits))
            lora.ClearField("weights")
            lora.ClearField("config")
        if (entry := self.catalog.find(key)) is None:
            raise unknown_adapter(key, self.catalog)
        lora.entry.CopyFrom(entry)

    @property
    def _size_bytes(self) -> int:
        return sum(len(adapter.data) for adapter in self._cached.values())

    def _add_task(self, tenant: str, task_id: int, adapter: Adapter) -> None:
        check_fits_cache("lora_config.weights", len(adapter.data), self.max_bytes)
        self.put(adapter)
        known = self.catalog.find((tenant, task_id))
        if known is None or known.digest != adapter.digest:
            version = self.catalog.next_version((tenant, task_id))
            self.update(
                AdapterEntry(tenant=tenant, task_id=task_id, digest=adapter.digest, version=version)
            )

    def _make_room(self, size_bytes: int) -> None:
        while self._cached:
            lacks_bytes = self._size_bytes + size_bytes > self.max_bytes
            if not lacks_bytes and len(self._cached) < self._max_adapters:
                return
            del self._cached[self._next_to_evict(lacks_bytes)]

    def _next_to_evict(self, lacks_bytes: bool) -> bytes:
        named, shares = self.catalog.named_digests(), Shares()
        owners = {entry.digest: Tenant(entry.tenant) for entry in self.catalog}
        unnamed = {d: owners.get(d, EVERYONE) for d in self._cached if d not in named}
        for digest, tenant in unnamed.items():
            shares.add(tenant, len(self._cached[digest].data) if lacks_bytes else 1)
        heaviest = shares.heaviest() if shares else None
        return next((d for d in unnamed if unnamed[d] == heaviest), next(iter(self._cached)))


def unknown_adapter(key: Key, catalog: Catalog) -> RequestError:
    if isinstance(key, tuple):
        return not_found(
            f"lora_config.task_id {key[1]} is not cached. Send its weights and config."
        )
    loaded = ", ".join(catalog.names()) or "none"
    return not_found(f"The adapter {key[:200]!r} is not loaded. Loaded: {loaded[:1000]}")
