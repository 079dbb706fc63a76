"""A worker's load and its steps, as streams.

They look for news now and then, so no step has to wake them, and a slow reader costs no memory.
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
from ..worker import Worker

_MOST_WATCHES = 256
_BETWEEN_LOOKS_S = 0.02
_USUAL_INTERVAL_MS, _LEAST_INTERVAL_MS = 100, 10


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
        interval_ms = request.interval_ms if request.HasField("interval_ms") else _USUAL_INTERVAL_MS
        if interval_ms < _LEAST_INTERVAL_MS:
            raise invalid("interval_ms", f"is {interval_ms}, and the least is {_LEAST_INTERVAL_MS}")
        with self._counted():
            last = None
            while True:
                if is_news := (load := self._worker.load) != last:
                    await context.write(last := load)
                await self._rest(interval_ms / 1000 if is_news else _BETWEEN_LOOKS_S)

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
                news = WatchIterationStatsResponse(worker_id=own_id, iterations=steps)
                if steps:
                    news.num_missed, seen = steps[0].iter - seen - 1, steps[-1].iter
                news.last_iter, is_behind = seen, seen < log.last_iter
                await context.write(news)
                if request.once and seen >= end:
                    return
                while not is_behind:
                    await self._rest(_BETWEEN_LOOKS_S)
                    is_behind = seen < log.last_iter

    @contextlib.contextmanager
    def _counted(self, asks_for_requests: bool = False) -> Iterator[None]:
        if self._num_open >= _MOST_WATCHES:
            raise overloaded(f"{_MOST_WATCHES} callers are watching this worker.")
        log = self._worker.engine.steps
        self._num_open += 1
        log.num_askers += asks_for_requests
        try:
            yield
        finally:
            self._num_open -= 1
            log.num_askers -= asks_for_requests

    async def _rest(self, delay_s: float) -> None:
        try:
            await asyncio.wait_for(self._is_ending.wait(), delay_s)
        except TimeoutError:
            return
        raise unavailable("The worker has stopped.")
