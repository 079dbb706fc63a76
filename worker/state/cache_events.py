"""A worker's KV cache events: a numbered log, and a snapshot for a subscriber that missed some."""

import asyncio
import itertools
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass, field
from typing import Literal

from splitserve.v1.cache_pb2 import (
    BlocksRemoved,
    BlocksStored,
    BlocksUpdated,
    CacheCreated,
    CacheEvent,
)

from ...core.utils.hashing import short_hash
from ...engine.kv_cache.blocks.entry import Change, Changes, Level

_DEFAULT_BUFFER_SIZE = 4096
_MAX_BLOCKS = 1 << 13  # in one event

_Kind = Literal["created", "stored", "removed", "updated"]
_Location = tuple[int, int]
"""A block's fastest level, and its priority there."""


@dataclass(slots=True)
class _Block:
    parent: int
    tenant: str
    priorities: list[int | None]  # by level; None where it is not

    @property
    def location(self) -> _Location | None:
        return next(((i, p) for i, p in enumerate(self.priorities) if p is not None), None)


@dataclass(slots=True)
class _Event:
    """Most are never asked for, so they become messages only then."""

    kind: _Kind
    location: _Location = (0, 0)
    tenant: str | None = None  # whose blocks they are
    hashes: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)

    def is_visible_to(self, tenant: str | None) -> bool:
        return tenant is None or self.tenant in (None, tenant)


class CacheEvents:
    def __init__(self, created: CacheCreated, buffer_size: int) -> None:
        self.last_id = 1
        self._created = created
        self._blocks: dict[int, _Block] = {}
        self._latest = deque([_Event("created")], maxlen=buffer_size or _DEFAULT_BUFFER_SIZE)
        self._changed = asyncio.Event()

    def add_changes(self, changes: Changes) -> None:
        """Consecutive changes of one kind become one event."""
        events: list[_Event] = []
        for change in changes:
            if change is None:
                self._blocks.clear()
                events.append(_Event("created"))
            else:
                self._apply(change, events)
        self._latest += events
        self.last_id += len(events)
        self._changed.set()  # it wakes all who wait, although it is cleared at once
        self._changed.clear()

    def since(self, event_id: int, tenant: str | None = None) -> list[CacheEvent]:
        """The events after that one. A snapshot if it is 0, or they are no longer all here.

        With a tenant's name, they tell only of that one's blocks.
        """
        count = self.last_id - event_id
        if event_id and 0 <= count <= len(self._latest):
            latest = itertools.islice(reversed(self._latest), count)
            wanted = [(age, e) for age, e in enumerate(latest) if e.is_visible_to(tenant)]
            return [self._write(event, self.last_id - age) for age, event in reversed(wanted)]
        snapshot = [
            self._write(event, 0) for event in self._snapshot() if event.is_visible_to(tenant)
        ]
        for event in snapshot:
            event.is_snapshot = True
        snapshot[-1].event_id = self.last_id
        return snapshot

    async def watch(
        self, event_id: int, once: bool, tenant: str | None = None
    ) -> AsyncGenerator[list[CacheEvent]]:
        """A slow subscriber costs no memory: it falls behind, and gets a snapshot."""
        while True:
            events, event_id = self.since(event_id, tenant), self.last_id
            for batch in in_batches(events):
                yield batch
            if once:
                return
            while event_id == self.last_id:
                await self._changed.wait()

    def _apply(self, change: Change, events: list[_Event]) -> None:
        entry, name = change.entry, short_hash(change.entry.hash)
        block = self._blocks.get(name) or _Block(0, "", [None] * len(Level))
        block.parent = block.parent or short_hash(entry.parent)
        before = block.location
        block.priorities[change.level] = entry.priority.value if change.is_present else None
        # A block found on disk has no tenant until one uses it. That one sees it stored.
        if is_adopted := bool(entry.tenant.name) and not block.tenant:
            block.tenant = entry.tenant.name
        if (after := block.location) == before and not is_adopted:
            return
        if after is None:
            del self._blocks[name]
            _add(events, "removed", (0, 0), name, block)
        else:
            self._blocks[name] = block
            _add(events, "updated" if before and not is_adopted else "stored", after, name, block)

    def _snapshot(self) -> list[_Event]:
        alike = defaultdict[tuple[str, _Location], list[_Event]](list)
        for name, block in self._blocks.items():
            if location := block.location:
                _add(alike[block.tenant, location], "stored", location, name, block)
        return [_Event("created"), *itertools.chain(*alike.values())]

    def _write(self, event: _Event, event_id: int) -> CacheEvent:
        level, priority = event.location
        fields = {"block_hashes": event.hashes, "cache_level": level, "priority": priority}
        match event.kind:
            case "created":
                return CacheEvent(event_id=event_id, created=self._created)
            case "stored":
                stored = BlocksStored(parent_hashes=event.parents, **fields)
                return CacheEvent(event_id=event_id, stored=stored)
            case "updated":
                return CacheEvent(event_id=event_id, updated=BlocksUpdated(**fields))
            case "removed":
                removed = BlocksRemoved(block_hashes=event.hashes)
                return CacheEvent(event_id=event_id, removed=removed)


def in_batches(events: list[CacheEvent]) -> Iterator[list[CacheEvent]]:
    """Split the events into batches that each fit in a small message."""
    batch, size_bytes = list[CacheEvent](), 0
    for event in events:
        if size_bytes > 16 * _MAX_BLOCKS:
            yield batch
            batch, size_bytes = [], 0
        batch.append(event)
        size_bytes += event.ByteSize()
    if batch:
        yield batch


def _add(events: list[_Event], kind: _Kind, location: _Location, name: int, block: _Block) -> None:
    last = events[-1] if events else _Event("created")
    is_alike = (last.kind, last.location, last.tenant) == (kind, location, block.tenant)
    if not is_alike or len(last.hashes) == _MAX_BLOCKS:
        events.append(last := _Event(kind, location, block.tenant))
    last.hashes.append(name)
    if kind == "stored":
        last.parents.append(block.parent)
