"""Merges the workers' cache events, or their iteration stats, into one stream for a client."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable
from contextlib import aclosing
from typing import Generic, Protocol, TypeVar

import grpc
from grpc import StatusCode

from splitserve.v1.cache_pb2 import WatchCacheRequest, WatchCacheResponse
from splitserve.v1.stats_pb2 import WatchIterationStatsRequest, WatchIterationStatsResponse
from splitserve.v1.worker_pb2_grpc import WorkerStub

from ...core.config.limits import MAX_CACHE_WATCHES
from ...core.protocol.watch_calls import check_watch
from ...core.tenancy.shares import Shares
from ...core.tenancy.tenants import current_tenant, tenant_asked_for
from ...core.utils.errors import RequestError, overloaded, unavailable
from ...core.utils.messages import fields_of
from ..registry.remote_worker import RemoteWorker, workers_named
from ..registry.worker_registry import WorkerRegistry

_POLL_S = 0.25  # `WorkerRegistry.watchers` would call each watch at every step of every worker
_REFUSALS = (
    StatusCode.INVALID_ARGUMENT,
    StatusCode.FAILED_PRECONDITION,
    StatusCode.RESOURCE_EXHAUSTED,
    StatusCode.UNIMPLEMENTED,
)

Q = TypeVar("Q", bound=WatchCacheRequest | WatchIterationStatsRequest)
R = TypeVar("R")

_Queue = asyncio.Queue[R | Exception | None]
"""None marks the end of one worker's stream."""


class _Cursor(Protocol[R]):
    """How far one watch has read at one address. The worker there may be replaced."""

    def call(self, stub: WorkerStub, worker_id: str) -> AsyncIterable[R]: ...
    def advance(self, response: R) -> None: ...


class _Watches(Generic[Q, R]):
    def __init__(
        self, registry: WorkerRegistry, subject: str, new_cursor: Callable[[Q], _Cursor[R]]
    ) -> None:
        self._registry, self._subject, self._new_cursor = registry, subject, new_cursor
        self._watches: dict[_Queue[R], list[asyncio.Task[None]]] = {}
        self._shares = Shares()

    async def watch(self, request: Q) -> AsyncGenerator[R]:
        """It buffers about one message for each worker. A slow client delays only its own calls."""
        workers = workers_named(self._registry.workers, request)
        if (name := tenant_asked_for(request)) is not None:
            request.tenant = name
        if not self._shares.has_room(tenant := current_tenant.get(), MAX_CACHE_WATCHES):
            raise overloaded(f"{MAX_CACHE_WATCHES} clients are reading {self._subject}.")
        queue: _Queue[R] = asyncio.Queue(maxsize=1)

        async def follow(worker: RemoteWorker) -> None:
            try:
                await self._follow(worker, request, queue)
            except Exception as error:
                await queue.put(error)
            else:
                await queue.put(None)

        is_open_ended = not request.once and not request.HasField("worker")
        jobs = [self._registry.for_each_worker(follow)] if is_open_ended else map(follow, workers)
        tasks = self._watches[queue] = [asyncio.create_task(job) for job in jobs]
        self._shares.add(tenant)
        try:
            for _ in tasks:
                while (item := await queue.get()) is not None:
                    if isinstance(item, Exception):
                        raise item
                    yield item
        finally:
            del self._watches[queue]
            self._shares.remove(tenant)
            for task in tasks:
                task.cancel()

    def end_all(self, error: RequestError) -> None:
        for queue, tasks in self._watches.items():
            for task in tasks:
                task.cancel()
            while not queue.empty():
                queue.get_nowait()
            queue.put_nowait(error)

    async def _follow(self, worker: RemoteWorker, request: Q, queue: _Queue[R]) -> None:
        """With `once`, a lost worker is left out, unless it was named or has sent something."""
        cursor, has_begun = self._new_cursor(request), False

        async def read() -> bool:
            nonlocal has_begun
            try:
                async with self._registry.channels.open(
                    worker.address, worker.host_name
                ) as channel:
                    async for response in cursor.call(WorkerStub(channel), worker.info.id):
                        await queue.put(response)
                        cursor.advance(response)  # not before: the wait may be cancelled
                        has_begun = True
            except grpc.aio.AioRpcError as error:
                if error.code() in _REFUSALS:
                    raise RequestError(error.code(), error.details() or "") from None
                return False
            return True

        while not request.once:
            await _while_up(worker, read)
            await asyncio.sleep(_POLL_S)
        if not await _while_up(worker, read) and (request.HasField("worker") or has_begun):
            raise unavailable(f"The {worker.role} server at {worker.address} does not answer.")


async def _while_up(worker: RemoteWorker, read: Callable[[], Awaitable[bool]]) -> bool:
    """Whether the stream came to a proper end. A frozen worker's stream would never end."""
    reading = None
    try:
        while worker.state != "down":
            reading = reading or asyncio.ensure_future(read())
            await asyncio.wait([reading], timeout=_POLL_S)
            if reading.done():
                return reading.result()
        return False
    finally:
        if reading is not None:
            reading.cancel()


class CacheWatches(_Watches[WatchCacheRequest, WatchCacheResponse]):
    def __init__(self, registry: WorkerRegistry) -> None:
        super().__init__(registry, "cache events", _CacheCursor)


class _CacheCursor:
    def __init__(self, request: WatchCacheRequest) -> None:
        self._request = request
        self._position: dict[str, int] | None = None

    def call(self, stub: WorkerStub, worker_id: str) -> AsyncIterable[WatchCacheResponse]:
        position, given = self._position, self._request.after_event_ids
        if position is None:
            position = {worker_id: given[worker_id]} if worker_id in given else {}
        rest = fields_of(self._request, ("once", "tenant"))
        return stub.WatchCache(WatchCacheRequest(after_event_ids=position, **rest))

    def advance(self, response: WatchCacheResponse) -> None:
        if response.events:  # an id of 0 is within a snapshot, which must begin again
            event_id = response.events[-1].event_id
            self._position = {response.worker_id: event_id} if event_id else {}


class StepWatches(_Watches[WatchIterationStatsRequest, WatchIterationStatsResponse]):
    def __init__(self, registry: WorkerRegistry) -> None:
        super().__init__(registry, "iteration stats", _StepCursor)

    async def WatchIterationStats(
        self, request: WatchIterationStatsRequest, context: grpc.aio.ServicerContext
    ) -> None:
        check_watch(request)
        async with aclosing(self.watch(request)) as responses:
            async for response in responses:
                await context.write(response)


class _StepCursor:
    def __init__(self, request: WatchIterationStatsRequest) -> None:
        self._request = request
        self._last: dict[str, int] = {}  # of the worker that was last at the address

    def call(self, stub: WorkerStub, worker_id: str) -> AsyncIterable[WatchIterationStatsResponse]:
        request, given = self._request, self._request.after_iters
        if self._last:  # the client has seen none of a restarted worker's steps
            position = {worker_id: 0} | self._last
        else:
            position = {worker_id: given[worker_id]} if worker_id in given else {}
        rest = fields_of(request, ("num_latest", "once", "request_stats", "tenant"))
        return stub.WatchIterationStats(WatchIterationStatsRequest(after_iters=position, **rest))

    def advance(self, response: WatchIterationStatsResponse) -> None:
        self._last = {response.worker_id: response.last_iter}
