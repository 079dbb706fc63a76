"""The `Worker` service: what a router sees of a worker."""

import asyncio
import functools
import weakref
from collections.abc import AsyncIterator, Awaitable
from contextlib import aclosing
from pathlib import Path

from grpc import StatusCode
from grpc.aio import BaseError, ServicerContext

from splitserve.v1 import worker_pb2_grpc
from splitserve.v1.adapters_pb2 import AdapterPiece
from splitserve.v1.cache_pb2 import WatchCacheRequest
from splitserve.v1.inference_pb2 import CANCELLED, Response
from splitserve.v1.metrics_pb2 import GetMetricsResponse
from splitserve.v1.stats_pb2 import WatchIterationStatsRequest
from splitserve.v1.worker_pb2 import (
    Cancellation,
    ExchangeRequest,
    ExchangeResponse,
    FileChunk,
    GetAdapterRequest,
    Load,
    PutAdapterResponse,
    Submission,
    WatchLoadRequest,
    WorkerInfo,
)

from ...context_server.leases import Lease
from ...core.config.limits import MAX_MESSAGE_BYTES
from ...core.multimodal.transfer import AwaitedMedia
from ...core.protocol.cost import has_large_results
from ...core.utils.async_utils import Mailbox
from ...core.utils.errors import RequestError, as_request_error, internal
from ...core.utils.logs import request_log_context
from ..admin.weights.service import WeightsAdmin
from ..requests.coalescer import OutputCoalescer
from ..requests.encoder_handler import EncoderHandler
from ..requests.handler import RequestHandler
from ..state.cache_events import in_batches
from ..worker import Worker
from .bulk_queue import BulkQueue
from .metrics import collect_metrics
from .watches import WorkerWatches

_FILE_CHUNK_BYTES = 1 << 20


class WorkerService(worker_pb2_grpc.WorkerServicer):
    def __init__(self, worker: Worker, weights: WeightsAdmin, tokenizer_files: list[Path]) -> None:
        self._worker = worker
        self._weights = weights
        self._tokenizer_files = tokenizer_files
        self._exchanges: set[_Exchange] = set()
        self.watches = WorkerWatches(worker)

    def end(self) -> None:
        """End every router's stream, once its news is written."""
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
                await context.write(
                    FileChunk(name=path.name, data=data[start : start + _FILE_CHUNK_BYTES])
                )

    async def WatchCache(self, request: WatchCacheRequest, context: ServicerContext) -> None:
        async def write_all() -> None:
            async with aclosing(self._worker.watch_cache(request)) as responses:
                async for response in responses:
                    await context.write(response)

        await _or_abort(write_all(), context)

    async def ReadWeights(self, request: object, context: ServicerContext) -> None:
        await _or_abort(self._weights.send_weights(context), context)

    async def GetAdapter(self, request: GetAdapterRequest, context: ServicerContext) -> None:
        async def write_all() -> None:
            for piece in (await self._worker.adapters.find(request.digest)).pieces():
                await context.write(piece)

        await _or_abort(write_all(), context)

    async def PutAdapter(
        self, request_iterator: AsyncIterator[AdapterPiece], context: ServicerContext
    ) -> PutAdapterResponse:
        await self._worker.adapters.take(request_iterator)
        return PutAdapterResponse()

    async def WatchLoad(self, request: WatchLoadRequest, context: ServicerContext) -> None:
        await _or_abort(self.watches.WatchLoad(request, context), context)

    async def WatchIterationStats(
        self, request: WatchIterationStatsRequest, context: ServicerContext
    ) -> None:
        await _or_abort(self.watches.WatchIterationStats(request, context), context)

    async def Exchange(
        self, request_iterator: AsyncIterator[ExchangeRequest], context: ServicerContext
    ) -> None:
        exchange = _Exchange(self._worker, self._exchanges)
        self._exchanges.add(exchange)
        halves = (exchange.read_orders(request_iterator), exchange.write_news(context))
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


async def _or_abort(call: Awaitable[None], context: ServicerContext) -> None:
    try:
        await call
    except RequestError as error:
        await context.abort(error.status, error.message)


async def _write(news: ExchangeResponse, context: ServicerContext) -> None:
    if news.ByteSize() > MAX_MESSAGE_BYTES // 4:  # the router has not read for long
        await context.write(ExchangeResponse(cache_events=news.cache_events))
        for response in news.responses:
            await context.write(ExchangeResponse(responses=[response]))
        del news.cache_events[:], news.responses[:]
    await context.write(news)


class _Exchange:
    """One router's stream. A step's tokens for all of its requests leave in one message.

    Results that may be large wait apart, and a few of them leave after each such message.
    """

    def __init__(self, worker: Worker, all_exchanges: set["_Exchange"]) -> None:
        self.balancer_id = 0
        self._all = all_exchanges
        self._worker = worker
        self._calls: dict[int, RequestHandler | EncoderHandler] = {}
        self._outbox = Mailbox[Response]()
        self._bulk = BulkQueue(self._hold_back)
        self._rounds = OutputCoalescer()
        self._num_seen = 0
        self._returned: list[int] = []
        self._wanted_adapters: list[bytes] = []
        self._media = AwaitedMedia(self._outbox.wake)
        self._last_event_id: int | None = None  # once the router watches the cache
        self._leases = weakref.WeakSet[Lease]()
        self._owes_beat = self._is_ending = False
        self._outbox.wake()
        worker.engine.watchers.add(self._outbox.wake)
        worker.health.watchers.add(self._beat)

    async def read_orders(self, orders: AsyncIterator[ExchangeRequest]) -> None:
        async for request in orders:
            self._handle(request)

    async def write_news(self, context: ServicerContext) -> None:
        worker, last_state, num_info_changes = self._worker, None, -1
        is_last = False
        while not is_last:
            news = ExchangeResponse(responses=await self._outbox.take())
            is_last, owes_beat, self._owes_beat = self._is_ending, self._owes_beat, False
            await self._add_cache_events(news, context)
            if self._returned or num_info_changes != worker.num_info_changes:
                news.info.CopyFrom(worker.info)
                news.returned_request_ids.extend(self._returned)
                self._returned, num_info_changes, owes_beat = [], worker.num_info_changes, True
            if self._wanted_adapters:
                news.wanted_adapters.extend(self._wanted_adapters)
                self._wanted_adapters, owes_beat = [], True
            if wanted := self._media.take_wanted():
                news.wanted_media.extend(wanted)
                owes_beat = True
            if owes_beat and self.balancer_id:
                news.work.CopyFrom(worker.engine.totals.work())
                news.balancer_id = min(filter(None, (each.balancer_id for each in self._all)))
            # Most steps change nothing, and then the router has nothing to think over.
            if (state := (worker.load, self._num_seen)) != last_state:
                last_state = state
                news.load.CopyFrom(state[0])
                news.num_submissions_seen = self._num_seen
                owes_beat = True
            if news.responses or news.cache_events or owes_beat:
                await _write(news, context)
            await self._write_bulk(context, is_last)

    async def _write_bulk(self, context: ServicerContext, is_last: bool) -> None:
        while self._bulk:
            await context.write(self._bulk.take())
            if not is_last:
                break
        if self._bulk:
            self._outbox.wake()

    def end(self) -> None:
        self._is_ending = True
        self._outbox.wake()

    def close(self) -> None:
        self._worker.engine.watchers.discard(self._outbox.wake)
        self._worker.health.watchers.discard(self._beat)
        for call in self._calls.values():
            call.close()
        for lease in list(self._leases):
            if not lease.is_claimed:
                self._worker.leases.end(lease)

    async def _add_cache_events(self, news: ExchangeResponse, context: ServicerContext) -> None:
        """Of a great many, all but the last go ahead in messages of their own."""
        log = self._worker.cache_events
        if self._last_event_id not in (None, log.last_id):
            *earlier, last = in_batches(log.since(self._last_event_id or 0))
            self._last_event_id = log.last_id
            for events in earlier:
                await context.write(ExchangeResponse(cache_events=events))
            news.cache_events.extend(last)

    def _handle(self, request: ExchangeRequest) -> None:
        if request.watches_cache and self._last_event_id is None:
            self._last_event_id = 0
            self._outbox.wake()
        if request.is_accepted:
            self._worker.health.set_accepted()
        self._rounds.round_ms = request.round_ms
        self.balancer_id = request.balancer_id or self.balancer_id
        for submission in request.submissions:
            with request_log_context(submission.origin.request_id or submission.request_id):
                self._start(submission)
        for piece in request.media_pieces:
            self._media.put(piece)
        for cancellation in request.cancellations:
            self._cancel(cancellation)
        for request_id in request.abort_request_ids:
            if call := self._calls.pop(request_id, None):
                call.close()
            self._bulk.drop(request_id)
            self._worker.leases.end_for_request(request_id)
        for release in request.lease_releases:
            self._worker.leases.end_for_request(release.request_id, release.tenant)
        if count := len(request.submissions):
            self._worker.engine.when_seen(lambda: self._count_seen(count))

    def _beat(self) -> None:
        if self._worker.health.is_paused and self._worker.health.is_draining:
            while self._calls:  # they would never finish here
                request_id, call = self._calls.popitem()
                call.close()
                self._bulk.drop(request_id)
                self._returned.append(request_id)
        self._owes_beat = True
        self._outbox.wake()

    def _start(self, submission: Submission) -> None:
        request_id = submission.request_id
        if self._worker.health.is_paused:  # the router has yet to hear of that
            self._returned.append(request_id)
            self._outbox.wake()
            return
        try:
            if request_id in self._calls:
                raise RequestError(StatusCode.ALREADY_EXISTS, f"request_id {request_id} is in use")
            submission.origin.request_id = submission.origin.request_id or request_id
            self._worker.check(submission.request, submission.is_accepted)
            supply = functools.partial(self._media.ask, request_id)
            reply = self._reply_in_bulk if has_large_results(submission.request) else self._reply
            own = reply, submission.origin, self._rounds, self._ask_for_adapter, supply
            self._calls[request_id] = self._worker.start(request_id, submission.request, *own)
        except Exception as error:
            self._worker.monitor.count_refusal(failure := as_request_error(error))
            self._outbox.put(Response(request_id=request_id, error=failure.to_proto()))

    def _ask_for_adapter(self, digest: bytes) -> None:
        self._wanted_adapters.append(digest)
        self._outbox.wake()

    def _cancel(self, cancellation: Cancellation) -> None:
        if call := self._calls.get(cancellation.request_id):
            if cancellation.HasField("sequence_index"):
                call.drop_sequence(cancellation.sequence_index)
            else:
                call.cut_short(CANCELLED)

    def _reply(self, response: Response) -> None:
        if response.HasField("error") or response.result.is_final:
            self._end_call(response.request_id)
        self._outbox.put(response)

    def _reply_in_bulk(self, response: Response) -> None:
        if response.HasField("error") or response.result.is_final:
            self._end_call(response.request_id)
        self._bulk.put(response)
        self._outbox.wake()

    def _end_call(self, request_id: int) -> None:
        del self._calls[request_id]
        if lease := self._worker.leases.of_request(request_id):
            self._leases.add(lease)

    def _hold_back(self, request_id: int, is_held_back: bool) -> None:
        if call := self._calls.get(request_id):
            call.hold_back(is_held_back)

    def _count_seen(self, count: int) -> None:
        self._num_seen += count
