"""The stream that carries all of one router's requests to this worker, and their results back."""

import functools
import itertools
from collections.abc import AsyncIterator

from grpc import StatusCode
from grpc.aio import ServicerContext

from splitserve.v1.inference_pb2 import CANCELLED, Response
from splitserve.v1.worker_pb2 import ExchangeRequest, ExchangeResponse, Submission

from ...core.config.limits import MAX_MESSAGE_BYTES
from ...core.multimodal.transfer import AwaitedMedia
from ...core.protocol.cost import has_large_results
from ...core.serving.channels import HEARTBEAT_MS
from ...core.utils.async_utils import Mailbox
from ...core.utils.errors import RequestError, as_request_error
from ...core.utils.logs import request_log_context
from ..requests.coalescer import OutputCoalescer
from ..requests.handler import RequestHandler
from ..state.cache_events import in_batches
from ..worker import RouterStream, Worker
from .bulk_queue import BulkQueue


async def _write(update: ExchangeResponse, context: ServicerContext) -> None:
    if update.ByteSize() > MAX_MESSAGE_BYTES // 4:  # the router has not read for long
        await context.write(ExchangeResponse(cache_events=update.cache_events))
        for response in update.responses:
            await context.write(ExchangeResponse(responses=[response]))
        del update.cache_events[:], update.responses[:]
    await context.write(update)


class Exchange:
    """A step's tokens for all of its requests are sent in one message.

    Results that may be large are queued separately, and a few are sent after each such message.
    """

    def __init__(self, worker: Worker, all_exchanges: set["Exchange"]) -> None:
        self.balancer_id = 0
        self._all = all_exchanges
        self._worker = worker
        self._handlers: dict[int, RequestHandler] = {}
        self._outbox = Mailbox[Response]()
        self._bulk = BulkQueue(self._hold_back)
        self._num_seen = 0
        self._returned: list[int] = []
        self._wanted_adapters: list[bytes] = []
        self._media = AwaitedMedia(self._outbox.wake)
        self._last_event_id: int | None = None  # once the router watches the cache
        self._stream = RouterStream(OutputCoalescer(), self._ask_for_adapter, self._media.ask)
        self._heartbeat_due = self._is_ending = False
        self._heartbeat_ms = self._silent_ms = 0
        self._outbox.wake()
        worker.engine.watchers.add(self._outbox.wake)
        worker.health.watchers.add(self._on_health_tick)

    async def read_commands(self, commands: AsyncIterator[ExchangeRequest]) -> None:
        async for request in commands:
            self._handle(request)

    async def write_updates(self, context: ServicerContext) -> None:
        worker, last_state, num_info_changes = self._worker, None, -1
        is_last = False
        while not is_last:
            update = ExchangeResponse(responses=await self._outbox.take())
            is_last, must_send, self._heartbeat_due = self._is_ending, self._heartbeat_due, False
            await self._add_cache_events(update, context)
            if self._returned or num_info_changes != worker.num_info_changes:
                update.info.CopyFrom(worker.info)
                update.returned_request_ids.extend(self._returned)
                self._returned, num_info_changes, must_send = [], worker.num_info_changes, True
            if self._wanted_adapters:
                update.wanted_adapters.extend(self._wanted_adapters)
                self._wanted_adapters, must_send = [], True
            if wanted := self._media.take_wanted():
                update.wanted_media.extend(wanted)
                must_send = True
            if must_send and self.balancer_id:
                update.work.CopyFrom(worker.engine.totals.work())
                update.balancer_id = min(filter(None, (each.balancer_id for each in self._all)))
            # Most steps change nothing, and then the router need not be told.
            if (state := (worker.load, self._num_seen)) != last_state:
                last_state = state
                update.load.CopyFrom(state[0])
                update.num_submissions_seen = self._num_seen
                must_send = True
            if update.responses or update.cache_events or must_send:
                await _write(update, context)
            if self._bulk:
                await context.write(self._bulk.take())
            if self._bulk:
                self._outbox.wake()
        while self._bulk:
            await context.write(self._bulk.take())

    def end(self) -> None:
        self._is_ending = True
        self._outbox.wake()

    def close(self) -> None:
        self._worker.engine.watchers.discard(self._outbox.wake)
        self._worker.health.watchers.discard(self._on_health_tick)
        for handler in self._handlers.values():
            handler.close()
        for phase in self._worker.phases:
            phase.disconnect(self._stream)

    async def _add_cache_events(self, update: ExchangeResponse, context: ServicerContext) -> None:
        """If they fill several batches, all but the last are sent first, on their own."""
        log = self._worker.cache_events
        if self._last_event_id not in (None, log.last_id):
            *earlier, last = in_batches(log.since(self._last_event_id or 0))
            self._last_event_id = log.last_id
            for events in earlier:
                await context.write(ExchangeResponse(cache_events=events))
            update.cache_events.extend(last)

    def _handle(self, request: ExchangeRequest) -> None:
        if request.watches_cache and self._last_event_id is None:
            self._last_event_id = 0
            self._outbox.wake()
        if request.is_accepted:
            self._worker.health.set_accepted()
        self._stream.coalescer.interval_ms = request.round_ms
        self._heartbeat_ms = request.heartbeat_ms
        self.balancer_id = request.balancer_id or self.balancer_id
        for submission in request.submissions:
            with request_log_context(submission.origin.request_id or submission.request_id):
                self._start(submission)
        for piece in request.media_pieces:
            self._media.put(piece)
        for cancellation in request.cancellations:
            handler = self._handlers.get(cancellation.request_id)
            if handler and cancellation.HasField("sequence_index"):
                handler.drop_sequence(cancellation.sequence_index)
            elif handler:
                handler.cut_short(CANCELLED)
        for request_id in request.abort_request_ids:
            if handler := self._handlers.pop(request_id, None):
                handler.close()
            self._bulk.drop(request_id)
            for phase in self._worker.phases:
                phase.abort(request_id)
        for release, phase in itertools.product(request.lease_releases, self._worker.phases):
            phase.abort(release.request_id, release.tenant)
        if count := len(request.submissions):
            self._worker.engine.when_seen(lambda: self._count_seen(count))

    def _on_health_tick(self) -> None:
        if self._worker.health.is_paused and self._worker.health.is_draining:
            while self._handlers:  # they would never finish here
                request_id, handler = self._handlers.popitem()
                handler.close()
                self._bulk.drop(request_id)
                self._returned.append(request_id)
        self._silent_ms += HEARTBEAT_MS
        if self._silent_ms >= self._heartbeat_ms:
            self._heartbeat_due, self._silent_ms = True, 0
        self._outbox.wake()

    def _start(self, submission: Submission) -> None:
        request_id = submission.request_id
        if self._worker.health.is_paused:  # the router does not know that yet
            self._returned.append(request_id)
            self._outbox.wake()
            return
        try:
            if request_id in self._handlers:
                raise RequestError(StatusCode.ALREADY_EXISTS, f"request_id {request_id} is in use")
            submission.origin.request_id = submission.origin.request_id or request_id
            self._worker.check(submission.request, submission.is_accepted)
            reply = functools.partial(self._reply, has_large_results(submission.request))
            arguments = submission.request, reply, submission.origin, self._stream
            handler = self._worker.start(request_id, *arguments, submission.round_ms)
            self._handlers[request_id] = handler
        except Exception as error:
            self._worker.monitor.count_refusal(failure := as_request_error(error))
            self._outbox.put(Response(request_id=request_id, error=failure.to_proto()))

    def _ask_for_adapter(self, digest: bytes) -> None:
        self._wanted_adapters.append(digest)
        self._outbox.wake()

    def _reply(self, may_be_large: bool, response: Response) -> None:
        if response.HasField("error") or response.result.is_final:
            del self._handlers[response.request_id]
        if may_be_large:
            self._bulk.put(response)
            self._outbox.wake()
        else:
            self._outbox.put(response)

    def _hold_back(self, request_id: int, is_held_back: bool) -> None:
        if handler := self._handlers.get(request_id):
            handler.hold_back(is_held_back)

    def _count_seen(self, count: int) -> None:
        self._num_seen += count
