"""The workers' cache events, merged into one stream for a client."""

from collections.abc import AsyncIterable

from splitserve.v1.cache_pb2 import WatchCacheRequest, WatchCacheResponse
from splitserve.v1.worker_pb2_grpc import WorkerStub

from ...core.utils.messages import fields_of
from ..registry.worker_registry import WorkerRegistry
from .watches import Watches


class CacheWatches(Watches[WatchCacheRequest, WatchCacheResponse]):
    def __init__(self, registry: WorkerRegistry) -> None:
        super().__init__(registry, "cache events", _Cursor)


class _Cursor:
    def __init__(self, request: WatchCacheRequest) -> None:
        self._request = request
        self._last: tuple[str, int] | None = None  # the worker's id, and the event's

    def call(self, stub: WorkerStub, worker_id: str) -> AsyncIterable[WatchCacheResponse]:
        position, rest = self._position(worker_id), fields_of(self._request, ("once", "tenant"))
        return stub.WatchCache(WatchCacheRequest(after_event_ids=position, **rest))

    def advance(self, response: WatchCacheResponse) -> None:
        if response.events:
            self._last = (response.worker_id, response.events[-1].event_id)

    def _position(self, worker_id: str) -> dict[str, int]:
        if self._last is not None:  # an id of 0 is within a snapshot, which must begin again
            return dict([self._last]) if self._last[1] else {}
        given = self._request.after_event_ids
        return {worker_id: given[worker_id]} if worker_id in given else {}
