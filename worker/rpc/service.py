"""The `Worker` service: what a router sees of a worker."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

from grpc.aio import BaseError, ServicerContext

from splitserve.v1 import worker_pb2_grpc
from splitserve.v1.adapters_pb2 import AdapterPiece
from splitserve.v1.cache_pb2 import WatchCacheRequest
from splitserve.v1.metrics_pb2 import GetMetricsResponse
from splitserve.v1.stats_pb2 import WatchIterationStatsRequest
from splitserve.v1.worker_pb2 import (
    ExchangeRequest,
    FileChunk,
    GetAdapterRequest,
    Load,
    PutAdapterResponse,
    WatchLoadRequest,
    WorkerInfo,
)

from ...core.utils.errors import RequestError, internal
from ..admin.weights.service import WeightsAdmin
from ..worker import Worker
from .exchange import Exchange
from .metrics import collect_metrics
from .watches import WorkerWatches

_FILE_CHUNK_BYTES = 1 << 20


class WorkerService(worker_pb2_grpc.WorkerServicer):
    def __init__(self, worker: Worker, weights: WeightsAdmin, tokenizer_files: list[Path]) -> None:
        self._worker = worker
        self._weights = weights
        self._tokenizer_files = tokenizer_files
        self._exchanges: set[Exchange] = set()
        self.watches = WorkerWatches(worker)

    def end(self) -> None:
        """End every router's stream, once its last update is written."""
        self.watches.end()
        for exchange in self._exchanges:
            exchange.end()

    async def GetInfo(self, request: object, context: ServicerContext) -> WorkerInfo:
        info = WorkerInfo(accepted_s=self._worker.health.accepted_s)
        info.MergeFrom(self._worker.info)
        return info

    async def GetLoad(self, request: object, context: ServicerContext) -> Load:
        return self._worker.load

    async def GetMetrics(self, request: object, context: ServicerContext) -> GetMetricsResponse:
        return GetMetricsResponse(metrics=collect_metrics(self._worker))

    async def GetTokenizer(self, request: object, context: ServicerContext) -> None:
        for path in self._tokenizer_files:
            data = await asyncio.to_thread(path.read_bytes)
            for start in range(0, len(data), _FILE_CHUNK_BYTES):
                chunk = data[start : start + _FILE_CHUNK_BYTES]
                await context.write(FileChunk(name=path.name, data=chunk))

    async def WatchCache(self, request: WatchCacheRequest, context: ServicerContext) -> None:
        async with _abort_on_error(context), aclosing(self._worker.watch_cache(request)) as stream:
            async for response in stream:
                await context.write(response)

    async def ReadWeights(self, request: object, context: ServicerContext) -> None:
        async with _abort_on_error(context):
            await self._weights.send_weights(context)

    async def GetAdapter(self, request: GetAdapterRequest, context: ServicerContext) -> None:
        async with _abort_on_error(context):
            for piece in (await self._worker.adapters.find(request.digest)).pieces():
                await context.write(piece)

    async def PutAdapter(
        self, request_iterator: AsyncIterator[AdapterPiece], context: ServicerContext
    ) -> PutAdapterResponse:
        await self._worker.adapters.receive(request_iterator)
        return PutAdapterResponse()

    async def WatchLoad(self, request: WatchLoadRequest, context: ServicerContext) -> None:
        async with _abort_on_error(context):
            await self.watches.WatchLoad(request, context)

    async def WatchIterationStats(
        self, request: WatchIterationStatsRequest, context: ServicerContext
    ) -> None:
        async with _abort_on_error(context):
            await self.watches.WatchIterationStats(request, context)

    async def Exchange(
        self, request_iterator: AsyncIterator[ExchangeRequest], context: ServicerContext
    ) -> None:
        exchange = Exchange(self._worker, self._exchanges)
        self._exchanges.add(exchange)
        halves = (exchange.read_commands(request_iterator), exchange.write_updates(context))
        tasks = [asyncio.create_task(half) for half in halves]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            error = done.pop().exception()
            if error is not None and not isinstance(error, BaseError):  # which is a lost router
                internal(error)
        finally:
            self._exchanges.remove(exchange)
            exchange.close()
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


@asynccontextmanager
async def _abort_on_error(context: ServicerContext) -> AsyncIterator[None]:
    try:
        yield
    except RequestError as error:
        await context.abort(error.status, error.message)
