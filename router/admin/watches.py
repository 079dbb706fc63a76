"""A stream from each worker, merged into one stream for a client."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Coroutine
from typing import Generic, Protocol, TypeVar

import grpc
from grpc import StatusCode

from splitserve.v1.cache_pb2 import WatchCacheRequest
from splitserve.v1.stats_pb2 import WatchIterationStatsRequest
from splitserve.v1.worker_pb2_grpc import WorkerStub

from ...core.config.limits import MAX_CACHE_WATCHES
from ...core.serving.channels import ChannelFactory
from ...core.tenancy.shares import Shares
from ...core.tenancy.tenants import current_tenant, tenant_asked_for
from ...core.utils.errors import RequestError, overloaded, unavailable
from ..registry.remote_worker import RemoteWorker, workers_named
from ..registry.worker_registry import WorkerRegistry

_BETWEEN_LOOKS_S = (
    0.25  # `WorkerRegistry.watchers` would call each watch at every step of every worker
)
_REFUSALS = (
    StatusCode.INVALID_ARGUMENT,
    StatusCode.FAILED_PRECONDITION,
    StatusCode.RESOURCE_EXHAUSTED,
    StatusCode.UNIMPLEMENTED,
)

_AnyRequest = WatchCacheRequest | WatchIterationStatsRequest
Q = TypeVar("Q", bound=_AnyRequest)
R = TypeVar("R")

_Arrivals = asyncio.Queue[R | Exception | None]
"""None says that a worker has no more."""


class Cursor(Protocol[R]):
    """How far one watch has read at one address."""

    def call(self, stub: WorkerStub, worker_id: str) -> AsyncIterable[R]:
        """The stream from there on. The worker may be a new one."""
        ...

    def advance(self, response: R) -> None: ...


class Watches(Generic[Q, R]):
    def __init__(
        self, registry: WorkerRegistry, subject: str, start: Callable[[Q], Cursor[R]]
    ) -> None:
        self._registry = registry
        self._subject = subject
        self._start = start
        self._watches: dict[_Arrivals[R], list[asyncio.Task[None]]] = {}
        self._shares = Shares()

    async def watch(self, request: Q) -> AsyncGenerator[R]:
        """It holds a message or so for each worker. A slow reader holds up only its own calls."""
        workers, dialer = workers_named(self._registry.workers, request), self._registry.dialer
        if (name := tenant_asked_for(request)) is not None:
            request.tenant = name
        if not self._shares.has_room(tenant := current_tenant.get(), MAX_CACHE_WATCHES):
            raise overloaded(f"{MAX_CACHE_WATCHES} clients are reading {self._subject}.")
        arrivals: _Arrivals[R] = asyncio.Queue(maxsize=1)

        def read(worker: RemoteWorker) -> Coroutine[None, None, None]:
            return _Follower(worker, dialer, request, self._start(request), arrivals).run()

        is_open_ended = not request.once and not request.HasField("worker")
        jobs = [self._registry.for_each_worker(read)] if is_open_ended else map(read, workers)
        tasks = self._watches[arrivals] = [asyncio.create_task(job) for job in jobs]
        self._shares.add(tenant)
        try:
            for _ in tasks:
                while (arrival := await arrivals.get()) is not None:
                    if isinstance(arrival, Exception):
                        raise arrival
                    yield arrival
        finally:
            del self._watches[arrivals]
            self._shares.remove(tenant)
            for task in tasks:
                task.cancel()

    def end_all(self, error: RequestError) -> None:
        for arrivals, tasks in self._watches.items():
            for task in tasks:
                task.cancel()
            while not arrivals.empty():
                arrivals.get_nowait()
            arrivals.put_nowait(error)


class _Follower(Generic[R]):
    """Reads whichever worker is at an address, and after a break goes on from where it was."""

    def __init__(
        self,
        worker: RemoteWorker,
        dialer: ChannelFactory,
        request: _AnyRequest,
        cursor: Cursor[R],
        arrivals: _Arrivals[R],
    ) -> None:
        self._worker = worker
        self._dialer = dialer
        self._request = request
        self._arrivals = arrivals
        self._cursor = cursor
        self._has_begun = False

    async def run(self) -> None:
        try:
            await (self._catch_up() if self._request.once else self._follow())
        except Exception as error:
            await self._arrivals.put(error)
        else:
            await self._arrivals.put(None)

    async def _catch_up(self) -> None:
        """A lost worker is left out, unless it was named, or some of its news has gone out."""
        is_whole = await self._read_while_up()
        if not is_whole and (self._request.HasField("worker") or self._has_begun):
            worker = self._worker
            raise unavailable(f"The {worker.role} server at {worker.address} does not answer.")

    async def _follow(self) -> None:
        while True:
            await self._read_while_up()
            await asyncio.sleep(_BETWEEN_LOOKS_S)

    async def _read_while_up(self) -> bool:
        """Whether its stream came to a proper end. A frozen worker's would come to none."""
        reading = None
        try:
            while self._worker.state != "down":
                reading = reading or asyncio.create_task(self._read())
                await asyncio.wait([reading], timeout=_BETWEEN_LOOKS_S)
                if reading.done():
                    return reading.result()
            return False
        finally:
            if reading is not None:
                reading.cancel()

    async def _read(self) -> bool:
        try:
            async with self._dialer.open(self._worker.address, self._worker.host_name) as channel:
                async for response in self._cursor.call(WorkerStub(channel), self._worker.info.id):
                    await self._arrivals.put(response)
                    self._cursor.advance(response)  # not before: the wait may be cancelled
                    self._has_begun = True
        except grpc.aio.AioRpcError as error:
            if error.code() in _REFUSALS:
                raise RequestError(error.code(), error.details() or "") from None
            return False
        return True
