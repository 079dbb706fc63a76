"""A worker's load and its steps, as streams.

They poll, so no step has to wake them, and a slow subscriber costs no memory.
"""

import asyncio
import contextlib
from collections.abc import Iterator

from grpc.aio import ServicerContext

from splitserve.v1.stats_pb2 import WatchIterationStatsRequest, WatchIterationStatsResponse
from splitserve.v1.worker_pb2 import WatchLoadRequest

from ...core.protocol.checks import refuse_unknown_fields
from ...core.protocol.watch_calls import check_watch
from ...core.tenancy.tenants import tenant_asked_for
from ...core.utils.errors import invalid, overloaded, unavailable
from ...core.utils.messages import fields_of
from ..worker import Worker

_MAX_WATCHES = 256
_POLL_S = 0.02
_DEFAULT_INTERVAL_MS, _MIN_INTERVAL_MS = 100, 10


class WorkerWatches:
    """Its calls may raise `RequestError`."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._num_open = 0
        self._is_ending = asyncio.Event()

    def end(self) -> None:
        self._is_ending.set()

    async def WatchLoad(self, request: WatchLoadRequest, context: ServicerContext) -> None:
        refuse_unknown_fields(request, "request")
        interval_ms = fields_of(request).get("interval_ms", _DEFAULT_INTERVAL_MS)
        if interval_ms < _MIN_INTERVAL_MS:
            raise invalid("interval_ms", f"is {interval_ms}, and the least is {_MIN_INTERVAL_MS}")
        with self._counted():
            last = None
            while True:
                if has_changed := (load := self._worker.load) != last:
                    await context.write(last := load)
                await self._sleep(interval_ms / 1000 if has_changed else _POLL_S)

    async def WatchIterationStats(
        self, request: WatchIterationStatsRequest, context: ServicerContext
    ) -> None:
        check_watch(request)
        if request.HasField("worker"):
            self._worker.check_name(request.worker)
        log, own_id = self._worker.engine.steps, self._worker.info.id
        end = log.last_iter  # so that `once` ends, however busy the worker is
        seen = request.after_iters.get(own_id, max(0, end - request.num_latest))
        if seen > end:
            raise invalid("after_iters", f"has {seen} for {own_id}, whose last step is {end}")
        tenant = tenant_asked_for(request)
        with self._counted(request.request_stats):
            while True:
                steps = log.after(seen, tenant)
                response = WatchIterationStatsResponse(worker_id=own_id, iterations=steps)
                if steps:
                    response.num_missed, seen = steps[0].iter - seen - 1, steps[-1].iter
                response.last_iter, is_behind = seen, seen < log.last_iter
                await context.write(response)
                if request.once and seen >= end:
                    return
                while not is_behind:
                    await self._sleep(_POLL_S)
                    is_behind = seen < log.last_iter

    @contextlib.contextmanager
    def _counted(self, asks_for_requests: bool = False) -> Iterator[None]:
        if self._num_open >= _MAX_WATCHES:
            raise overloaded(f"{_MAX_WATCHES} callers are watching this worker.")
        log = self._worker.engine.steps
        self._num_open += 1
        log.num_askers += asks_for_requests
        try:
            yield
        finally:
            self._num_open -= 1
            log.num_askers -= asks_for_requests

    async def _sleep(self, delay_s: float) -> None:
        try:
            await asyncio.wait_for(self._is_ending.wait(), delay_s)
        except TimeoutError:
            return
        raise unavailable("The worker has stopped.")
