"""Maps adapter names and task ids to digests. Servers converge by merging their entries."""

import time
from collections.abc import Iterator

from splitserve.v1.adapters_pb2 import AdapterEntry

from ..config.limits import MAX_ADAPTER_NAME_LENGTH, MAX_ADAPTER_NAMES
from ..utils.errors import invalid

Key = str | tuple[str, int]
"""An operator's name, or a tenant's name and one of its task ids."""

_MAX_TASKS = 256  # for each tenant
_MAX_UNLOADED = 256


def key_of(entry: AdapterEntry) -> Key:
    return (entry.tenant, entry.task_id) if entry.HasField("task_id") else entry.name


class Catalog:
    """An unloaded name keeps a tombstone, or a server that missed the unload would restore it."""

    def __init__(self) -> None:
        self._entries: dict[Key, AdapterEntry] = {}

    def __iter__(self) -> Iterator[AdapterEntry]:
        return iter(self._entries.values())

    def find(self, key: Key) -> AdapterEntry | None:
        entry = self._entries.get(key)
        return entry if entry is not None and entry.digest else None

    def names(self) -> list[str]:
        return sorted(entry.name for entry in self if entry.name and entry.digest)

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
