"""A request's way through the fleets: one leg, and another after each interruption."""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence

from grpc import StatusCode

from splitserve.v1.inference_pb2 import (
    CANCELLED,
    TIMED_OUT,
    Request,
    Result,
)
from splitserve.v1.media_pb2 import Media

from ...core.adapters.adapter import Adapter
from ...core.protocol import requests
from ...core.serving.output_queue import OutputQueue
from ...core.serving.request_context import RequestContext, VersionPin
from ...core.utils.errors import RequestError
from ..registry.cache_index import Prompt
from ..registry.interruption import Cause, Interruption
from ..registry.remote_worker import RemoteWorker
from .progress import Progress

_ANSWER_S = 1.0  # how long a worker has to end a request that was aborted or ran out of time


class RoutedRequest:
    def __init__(
        self, request_context: RequestContext, request: Request, media: Sequence[Media] = ()
    ) -> None:
        """The request must be valid, be fit for a worker, and be the journey's to change."""
        self.request_context = request_context
        self.request = request
        self.media = media
        """For any worker that asks."""
        self.errands: list[asyncio.Task[None]] = []  # which end with it
        self.origin = request_context.origin
        """What workers are told of where it came from."""
        self.prompt = Prompt(request)
        self.adapter: Adapter | None = None
        """The router's copy, held so that any later worker can be given it."""
        self.progress = Progress(request)
        self.attempt_id = request_context.request_id
        """What workers know it by. Each leg has its own, so no late message meets the wrong one."""
        self.worker: RemoteWorker | None = None
        self.num_migrations = 0
        self._type = request.request_type
        self._allotted_time_ms = request.allotted_time_ms
        self._timers: list[asyncio.TimerHandle] = []
        self._inboxes: list[OutputQueue] = []  # of this leg
        self.num_losses = 0  # with no new token between
        self._num_tokens_at_loss = self.progress.num_tokens
        self.pin = request_context.pin
        if digest := _weights_in_params(request):  # its client has run the context phase
            self.pin = VersionPin(digest, time.monotonic(), has_output=True)
        self._pinned_since = self.pin.since  # as it was when its latest leg was placed
        self.is_urgent = False
        """Whether it counts as begun because its list has, on weights that are about to go."""

    @property
    def weights_digest(self) -> bytes:
        return self.pin.weights_digest

    @property
    def is_new(self) -> bool:
        return self.attempt_id == self.request_context.request_id and not self.is_urgent

    @property
    def is_pinned(self) -> bool:
        """Whether it has tokens from its `weights_digest`, or its list has begun on that."""
        pin = self.pin
        return bool(pin.weights_digest) and (pin.has_output or pin.is_shared)

    @property
    def is_beam_search(self) -> bool:
        return bool(requests.beam_widths(self.request.sampling_config))

    @property
    def is_all_or_nothing(self) -> bool:
        """Whether an interruption now would start it again: in a search, or before decoding."""
        return self.is_beam_search or requests.phases_of(self.request) in ("context", "encoder")

    @property
    def time_left_ms(self) -> int | None:
        return (
            self.request_context.time_left_ms(self._allotted_time_ms)
            if self._allotted_time_ms
            else None
        )

    @property
    def is_over(self) -> bool:
        return self.request_context.is_cancelled or self.time_left_ms == 0

    def place_on(self, worker: RemoteWorker) -> None:
        """Its next leg is to have that worker's weights, and so is the rest of its list."""
        pin = self.pin
        if not self.is_pinned or not worker.may_continue(pin):
            pin.since = time.monotonic()
        pin.weights_digest, self._pinned_since = worker.weights_digest, pin.since

    def submit(self, worker: RemoteWorker, is_accepted: bool = True) -> AsyncGenerator[Result]:
        return self.follow(worker, self.send(worker, is_accepted))

    def send(self, worker: RemoteWorker, is_accepted: bool = True) -> OutputQueue:
        """Send it now, with the time that it has left. The caller must release it there."""
        if self.weights_digest and not worker.may_continue(self.pin):
            raise Interruption(Cause.MOVED)  # it has been updated or replaced since it was chosen
        if (time_left_ms := self.time_left_ms) is not None:
            self.request.allotted_time_ms = max(1, time_left_ms)
        self._inboxes.append(output_queue := OutputQueue(self.request_context.backlog))
        worker.submit(self.attempt_id, self.request, is_accepted, output_queue, self.origin)
        return output_queue

    def follow(self, worker: RemoteWorker, output_queue: OutputQueue) -> AsyncGenerator[Result]:
        """Its results there. From now on, that is the worker which an abort goes to."""
        self.stop_timers()
        attempt_id, time_left_ms, self.worker = self.attempt_id, self.time_left_ms, worker

        def give_up_after(delay_s: float) -> None:
            call_later = asyncio.get_running_loop().call_later
            self._timers.append(call_later(delay_s, worker.interrupt, attempt_id, Cause.SET_ASIDE))

        def cancel() -> None:
            worker.cancel(attempt_id)
            give_up_after(_ANSWER_S)

        if time_left_ms is not None:
            give_up_after(time_left_ms / 1000 + _ANSWER_S)
        self.request_context.on_cancel(cancel)
        return (
            _all_at_once(output_queue.results())
            if self.is_all_or_nothing
            else output_queue.results()
        )

    def add(self, result: Result, worker: RemoteWorker) -> None:
        """It follows its worker through updates in `keep` mode."""
        pin = self.pin
        if pin.since != self._pinned_since:
            raise Interruption(Cause.MOVED)  # its list has started again on other weights
        self.progress.add(result)
        pin.has_output = True
        if worker.may_continue(pin):
            pin.weights_digest = worker.weights_digest

    def drop_sequence(self, index: int) -> None:
        self.progress.end(index)
        if self.worker is not None:
            self.worker.cancel(self.attempt_id, index)

    def stop_timers(self) -> None:
        while self._timers:
            self._timers.pop().cancel()

    def close_inboxes(self) -> None:
        """A leg may end before it has begun to read its second one."""
        while self._inboxes:
            self._inboxes.pop().close()

    def start_next_attempt(self, cause: Cause, max_retries: int) -> None:
        """Make the request one that goes on from its progress. Raises if it seems a killer."""
        num_tokens, request = self.progress.num_tokens, self.request
        if cause is Cause.LOST:
            self._count_loss(num_tokens, max_retries)
        self.close_inboxes()
        self.num_migrations += cause is not Cause.SET_ASIDE
        self.attempt_id, self.worker = requests.new_request_id(), None
        request.request_type = self._type
        if num_tokens:
            for name in ("request_type", "resume", "return_all_generated_tokens"):
                request.ClearField(name)
            request.output_config.ClearField("include_input_in_output")  # the router does both
            request.resume.extend(self.progress.so_far())
        if not requests.is_generation_only(request):
            request.ClearField("context_phase_params")

    def last_results(self) -> list[Result]:
        """Of a request that `is_over` while no worker has it."""
        return self.progress.cut_short(
            CANCELLED if self.request_context.is_cancelled else TIMED_OUT
        )

    def _count_loss(self, num_tokens: int, max_retries: int) -> None:
        if num_tokens > self._num_tokens_at_loss:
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
