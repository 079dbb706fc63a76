"""The workers' iteration stats, merged into one stream for a client."""

from collections.abc import AsyncIterable
from contextlib import aclosing

from grpc.aio import ServicerContext

from splitserve.v1.stats_pb2 import WatchIterationStatsRequest, WatchIterationStatsResponse
from splitserve.v1.worker_pb2_grpc import WorkerStub

from ...core.protocol.watch_calls import check_watch
from ...core.utils.messages import fields_of
from ..registry.worker_registry import WorkerRegistry
from .watches import Watches


class StepWatches(Watches[WatchIterationStatsRequest, WatchIterationStatsResponse]):
    def __init__(self, registry: WorkerRegistry) -> None:
        super().__init__(registry, "iteration stats", _Cursor)

    async def WatchIterationStats(
        self, request: WatchIterationStatsRequest, context: ServicerContext
    ) -> None:
        check_watch(request)
        async with aclosing(self.watch(request)) as responses:
            async for response in responses:
                await context.write(response)


class _Cursor:
    def __init__(self, request: WatchIterationStatsRequest) -> None:
        self._request = request
        self._last: dict[str, int] = {}  # of the worker that was last at the address

    def call(self, stub: WorkerStub, worker_id: str) -> AsyncIterable[WatchIterationStatsResponse]:
        request, given = self._request, self._request.after_iters
        if self._last:  # the caller has had none of a restarted worker's steps
            position = {worker_id: 0} | self._last
        else:
            position = {worker_id: given[worker_id]} if worker_id in given else {}
        rest = fields_of(request, ("num_latest", "once", "request_stats", "tenant"))
        return stub.WatchIterationStats(WatchIterationStatsRequest(after_iters=position, **rest))

    def advance(self, response: WatchIterationStatsResponse) -> None:
        self._last = {response.worker_id: response.last_iter}
