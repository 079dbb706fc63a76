"""The router's state for one request, across its attempts. Each interruption starts a new one."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence

from grpc import StatusCode

from splitserve.v1.inference_pb2 import CANCELLED, TIMED_OUT, Request, Result
from splitserve.v1.media_pb2 import Media

from ...core.adapters.adapter import Adapter
from ...core.protocol import requests
from ...core.protocol.results import end_sequences
from ...core.serving.output_queue import OutputQueue
from ...core.serving.request_context import RequestContext, VersionPin
from ...core.utils.errors import RequestError
from ..registry.cache_index import Prompt
from ..registry.remote_worker import Cause, Interruption, RemoteWorker, Submit
from .derive import resume_request
from .progress import Progress

_END_TIMEOUT_S = 1.0  # how long a worker has to end a request that was aborted or timed out


class RoutedRequest:
    def __init__(
        self, request_context: RequestContext, request: Request, media: Sequence[Media] = ()
    ) -> None:
        """`request` must be valid, and have no router fields. It is never written to."""
        self.request_context = request_context
        self._original = self.request = request
        """What the current attempt has to run."""
        self.media = media  # for any worker that asks
        self.adapter: Adapter | None = None  # held so that any later worker can be sent it
        self.tasks: list[asyncio.Task[None]] = []  # cancelled when the request ends
        self.origin = request_context.origin
        self.round_ms = 0  # how long its tokens may wait on a worker, to travel together
        self.prompt = Prompt(request)
        self.progress = Progress(request)
        self.is_beam_search = bool(requests.beam_widths(request.sampling_config))
        self.attempt_id = requests.new_request_id()
        """Its id on workers. Each attempt has its own, so a late abort cannot reach a later one.

        The client's id would not do, because one call may run several requests under it in turn.
        """
        if requests.is_context_only(request):  # its client ends the lease by that id
            self.attempt_id = request_context.request_id
        self.worker: RemoteWorker | None = None
        self.is_all_or_nothing = False
        """Whether an interruption now would restart it: in a beam search, or before decoding."""
        self.has_begun = False
        """Whether it has had an attempt, or is work for a request that has."""
        self.is_urgent = False
        """Whether it counts as begun because its list has, on weights that are about to go."""
        self.num_migrations = 0
        self.num_losses = 0  # of workers, since the last new token
        self._num_tokens_at_loss = self.progress.num_tokens
        self._timers: list[asyncio.TimerHandle] = []
        self._output_queues: list[OutputQueue] = []  # of this attempt
        self.pin = request_context.pin
        if digest := _weights_in_params(request):  # its client has run the context phase
            self.pin = VersionPin(digest, time.monotonic(), has_output=True)
        self._pinned_since = self.pin.since  # as it was when this attempt was placed

    @property
    def weights_digest(self) -> bytes:
        return self.pin.weights_digest

    @property
    def is_new(self) -> bool:
        return not (self.has_begun or self.is_urgent)

    @property
    def is_pinned(self) -> bool:
        """Whether it must stay on `weights_digest`, because it or its list has begun on that."""
        pin = self.pin
        return bool(pin.weights_digest) and (pin.has_output or pin.is_shared)

    @property
    def time_left_ms(self) -> int | None:
        allotted_ms = self.request.allotted_time_ms
        return self.request_context.time_left_ms(allotted_ms) if allotted_ms else None

    @property
    def is_over(self) -> bool:
        return self.request_context.is_cancelled or self.time_left_ms == 0

    def pin_to(self, worker: RemoteWorker) -> None:
        """Pin this attempt, and the rest of its list, to the worker's weights."""
        pin = self.pin
        if not self.is_pinned or not worker.may_continue(pin):
            pin.since = time.monotonic()
        pin.weights_digest, self._pinned_since = worker.weights_digest, pin.since

    def submit(
        self, worker: RemoteWorker, request: Request, is_accepted: bool = True
    ) -> AsyncGenerator[Result]:
        return self.read(worker, self.send(worker, request, is_accepted), request)

    def send(self, worker: RemoteWorker, request: Request, is_accepted: bool = True) -> OutputQueue:
        """Send one phase now, with the time that is left. The caller must release it there."""
        if self.weights_digest and not worker.may_continue(self.pin):
            raise Interruption(Cause.MOVED)  # it was updated or replaced after it was chosen
        self._output_queues.append(output_queue := OutputQueue(self.request_context.backlog))
        times_ms = self.time_left_ms, self.round_ms
        command = Submit(self.attempt_id, request, is_accepted, self.origin, *times_ms)
        worker.submit(command, output_queue)
        return output_queue

    def read(
        self, worker: RemoteWorker, output_queue: OutputQueue, request: Request
    ) -> AsyncGenerator[Result]:
        """Stream the results of what was sent. From now on, an abort goes to this worker."""
        self._stop_timers()
        attempt_id, time_left_ms, self.worker = self.attempt_id, self.time_left_ms, worker

        def give_up_after(delay_s: float) -> None:
            call_later = asyncio.get_running_loop().call_later
            self._timers.append(call_later(delay_s, worker.interrupt, attempt_id, Cause.SUSPENDED))

        def cancel() -> None:
            worker.cancel(attempt_id)
            give_up_after(_END_TIMEOUT_S)

        if time_left_ms is not None:
            give_up_after(time_left_ms / 1000 + _END_TIMEOUT_S)
        self.request_context.on_cancel(cancel)
        is_prefill = requests.phases_of(request) in ("context", "encoder")
        self.is_all_or_nothing, results = is_prefill or self.is_beam_search, output_queue.results()
        return _all_at_once(results) if self.is_all_or_nothing else results

    def add(self, result: Result, worker: RemoteWorker) -> None:
        """Record a result. The pin follows the worker through weight updates in `keep` mode."""
        pin = self.pin
        if pin.since != self._pinned_since:
            raise Interruption(Cause.MOVED)  # its list has restarted on other weights
        self.progress.add(result)
        pin.has_output = True
        if worker.may_continue(pin):
            pin.weights_digest = worker.weights_digest

    def drop_sequence(self, index: int) -> None:
        self.progress.end(index)
        if self.worker is not None:
            self.worker.cancel(self.attempt_id, index)

    def start_next_attempt(self, cause: Cause, max_retries: int) -> None:
        """Continue from the output so far. Raises if it has lost too many workers in a row."""
        if cause is Cause.LOST:
            self._count_loss(max_retries)
        self._close_queues()
        self.num_migrations += cause is not Cause.SUSPENDED
        self.attempt_id, self.worker, self.has_begun = requests.new_request_id(), None, True
        self.request = resume_request(self._original, self.progress.so_far())

    def last_results(self) -> list[Result]:
        """End a request that `is_over` while no worker has it."""
        reason = CANCELLED if self.request_context.is_cancelled else TIMED_OUT
        return end_sequences(self.progress.so_far(), reason)

    def close(self) -> None:
        self.request_context.on_cancel(lambda: None)  # a cycle would keep its prompt in memory
        self._stop_timers()
        self._close_queues()
        while self.tasks:
            self.tasks.pop().cancel()

    def _stop_timers(self) -> None:
        while self._timers:
            self._timers.pop().cancel()

    def _close_queues(self) -> None:
        """An attempt may end before it has begun to read its second queue."""
        while self._output_queues:
            self._output_queues.pop().close()

    def _count_loss(self, max_retries: int) -> None:
        if (num_tokens := self.progress.num_tokens) > self._num_tokens_at_loss:
            self.num_losses, self._num_tokens_at_loss = 0, num_tokens
        self.num_losses += 1
        if self.num_losses > max_retries and not self.is_over:
            message = (
                f"The request's worker was lost, and max_retries ({max_retries}) is used up with "
                "no new token. The request itself may be what kills them."
            )
            raise RequestError(StatusCode.INTERNAL, message, reason="max_retries_exceeded")


def _weights_in_params(request: Request) -> bytes:
    params = request.context_phase_params
    if not requests.is_generation_only(request) or not params.opaque_state:
        return b""
    return requests.transceiver_state(params).cache_state.weights_digest


async def _all_at_once(results: AsyncGenerator[Result]) -> AsyncGenerator[Result]:
    for result in [result async for result in results]:
        yield result
