"""A request's path through the fleets, in tokens."""

import asyncio
import functools
import secrets
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing

from splitserve.v1.inference_pb2 import (
    NOT_FINISHED,
    REQUEST_TYPE_CONTEXT_ONLY,
    REQUEST_TYPE_GENERATION_ONLY,
    Result,
)
from splitserve.v1.worker_pb2 import MediaKey

from ...core.config.settings import RouterSettings, Settings
from ...core.protocol import requests
from ...core.protocol.results import PROMPT_FIELDS, take_fields
from ...core.utils.errors import RequestError
from ..registry.interruption import Cause, Interruption
from ..registry.remote_worker import RemoteWorker, lively
from ..registry.worker_registry import WorkerRegistry
from .admission import Admission
from .media_supply import MediaSupply
from .params import name_owner
from .placement import Placement
from .policies import LoadBalancing, choose, choose_policies, watch_caches
from .routed_request import RoutedRequest
from .waiting_lists import WaitingLists

# After a hand-off the generation server lets the lease go itself. If an abort reached the context
# server first, the other would take the missing lease for a failure and start to recompute.
_HAND_OFF_GRACE_S = 0.5
_BETWEEN_MOVES_S, _BETWEEN_LOOKS_S = 0.01, 0.2

# Workers that fail together are noticed one by one. This lets the rest be, before they too count.
_AFTER_LOSSES_S = 0.6

_Leg = Callable[[RoutedRequest, RemoteWorker], AsyncGenerator[Result]]


class Dispatcher:
    def __init__(self, registry: WorkerRegistry, settings: Settings) -> None:
        self._registry = registry
        self._settings = settings
        self._routed_requests: dict[RoutedRequest, None] = {}  # the oldest first
        max_queued = settings.router.max_queued_requests
        self._context_policy, decode_policy = choose_policies(registry, settings)
        placements = (
            Placement(registry, registry.prefillers, self._context_policy),
            Placement(registry, registry.decoders, decode_policy),
            Placement(registry, registry.encoders, LoadBalancing()),
        )
        self._queues = [Admission(registry, each, max_queued) for each in placements]
        self._prefill_queue, self.decode_queue, self._encoder_queue = self._queues
        self._waiting_lists = WaitingLists(registry)
        self._media_supply = MediaSupply(registry, self.run)
        registry.on_media_wanted = self._supply_media
        registry.fleet_watchers.append(lambda: watch_caches(registry, self._settings))
        watch_caches(registry, settings)

    @property
    def num_queued(self) -> int:
        return sum(queue.num_waiting for queue in self._queues)

    def configure(self, router: RouterSettings) -> None:
        """Take up new live settings. No request that has been let in is refused for them."""
        was_conditional = bool(self._max_local_length)
        self._settings = self._settings.model_copy(update={"router": router})
        for queue in self._queues:
            queue.max_queued = router.max_queued_requests
        if bool(self._max_local_length) != was_conditional:  # which changes what a cache is worth
            _, self.decode_queue.placement.policy = choose_policies(self._registry, self._settings)
            watch_caches(self._registry, self._settings)

    @property
    def _max_local_length(self) -> int:
        return self._settings.router.conditional_disagg_config.max_local_prefill_length

    def run(self, routed: RoutedRequest) -> AsyncGenerator[Result]:
        """Results with no token lost or twice. Closing the stream frees the request everywhere."""
        if requests.is_context_only(routed.request):
            return self._carry(routed, self._prefill_queue, self._run_context_phase)
        if requests.is_encoder_only(routed.request):
            return self._carry(routed, self._encoder_queue, self._run_context_phase)
        return self._carry(routed, self.decode_queue, self._run_to_the_end)

    async def move_off_draining_workers(self) -> None:
        """Until cancelled. A request that has no room elsewhere is better finished where it is."""
        while True:
            routed_requests = self._routed_requests if self._registry.draining() else ()
            routed = next(filter(self._should_move, routed_requests), None)
            if routed is not None and routed.worker is not None:
                routed.worker.interrupt(routed.attempt_id, Cause.MOVED)
            await asyncio.sleep(_BETWEEN_LOOKS_S if routed is None else _BETWEEN_MOVES_S)

    def _supply_media(self, worker: RemoteWorker, key: MediaKey) -> None:
        if routed := next(
            (j for j in self._routed_requests if j.attempt_id == key.request_id), None
        ):
            self._media_supply.answer(worker, key, routed)

    def _should_move(self, routed: RoutedRequest) -> bool:
        worker = routed.worker
        if worker is None or worker.state != "draining" or not worker.has(routed.attempt_id):
            return False
        return not routed.is_all_or_nothing and self.decode_queue.could_start(routed)

    async def _carry(
        self, routed: RoutedRequest, queue: Admission, leg: _Leg
    ) -> AsyncGenerator[Result]:
        self._routed_requests[routed] = None
        try:
            while (worker := await _wait_for_room(routed, queue, self._waiting_lists)) is not None:
                try:
                    async with aclosing(leg(routed, worker)) as results:
                        async for result in results:
                            routed.add(result, worker)
                            yield result
                    return
                except Interruption as interruption:
                    routed.start_next_attempt(interruption.cause, self._settings.router.max_retries)
                    if interruption.cause is Cause.LOST and routed.num_losses > 1:
                        await asyncio.sleep(_AFTER_LOSSES_S)
            for result in routed.last_results():
                yield result
        finally:
            del self._routed_requests[routed]
            queue.leave(routed)
            routed.stop_timers()
            routed.close_inboxes()
            while routed.errands:
                routed.errands.pop().cancel()

    async def _run_to_the_end(
        self, routed: RoutedRequest, decoder: RemoteWorker
    ) -> AsyncGenerator[Result]:
        attempt_id, request = routed.attempt_id, routed.request
        context, grace_s = None, 0.0
        try:
            context = self._choose_context(routed, decoder)
            if context is None:
                async for result in routed.submit(decoder):
                    yield result
                return

            output_queue, style = None, self._settings.router.schedule_style
            if style == "generation_first" and request.max_tokens > 1:
                request.request_type = REQUEST_TYPE_GENERATION_ONLY
                request.context_phase_params.disagg_id = secrets.randbits(64)
                name_owner(request, context)
                output_queue, grace_s = routed.send(decoder), _HAND_OFF_GRACE_S
                request.context_phase_params.ClearField("opaque_state")
            request.request_type = REQUEST_TYPE_CONTEXT_ONLY
            firsts = [result async for result in routed.submit(context)]
            request.request_type = REQUEST_TYPE_GENERATION_ONLY
            request.context_phase_params.CopyFrom(firsts[-1].context_phase_params)
            firsts[-1].ClearField("context_phase_params")
            if not _goes_on(firsts):
                for result in firsts:
                    yield result
                return

            # Before a slow client can delay it.
            results = routed.follow(decoder, output_queue or routed.send(decoder))
            if output_queue is not None and not routed.is_beam_search:
                results = _starting_with(request.context_phase_params.first_gen_tokens[:], results)
            grace_s = _HAND_OFF_GRACE_S
            if routed.is_beam_search:  # a beam's first token may not last, so it is not sent
                routed.progress.carry_over(firsts[-1].perf_metrics)
                result = await anext(results)
                result.MergeFrom(take_fields(firsts[0], PROMPT_FIELDS))
                yield result
            else:
                for result in firsts:
                    result.is_final = False
                    result.is_sequence_final &= result.finish_reason != NOT_FINISHED
                    yield result
            async for result in results:
                yield result
        except (RequestError, Interruption):
            grace_s = 0.0
            raise
        finally:
            decoder.release(attempt_id, abort=True)
            if context is not None:
                asyncio.get_running_loop().call_later(grace_s, context.release, attempt_id, True)

    def _choose_context(self, routed: RoutedRequest, decoder: RemoteWorker) -> RemoteWorker | None:
        """None if the decoder is to take the request as it is."""
        request, prompt = routed.request, routed.prompt
        contexts = self._registry.ready("context") if decoder.duty == "generation" else []
        contexts = [c for c in contexts if c.weights_digest == decoder.weights_digest]
        if not contexts or request.resume or requests.is_generation_only(request):
            return None
        limit = 0 if routed.origin.is_probe else self._max_local_length
        if limit and prompt.length - decoder.cache.count_stored(prompt) <= limit:
            return None
        contexts = _sparing_streams(contexts, self.num_queued)
        context = choose(self._context_policy, lively(contexts), prompt)
        if context is decoder:  # it is lent, and its own fleet has no other
            return None
        self._context_policy.give(context, routed.attempt_id, prompt)
        return context

    async def _run_context_phase(
        self, routed: RoutedRequest, worker: RemoteWorker
    ) -> AsyncGenerator[Result]:
        attempt_id, ends = routed.attempt_id, list[Result]()
        try:
            async for result in routed.submit(worker, is_accepted=not routed.is_new):
                if result.is_sequence_final:
                    ends.append(result)
                yield result
        finally:
            # A client's own context-only request keeps its lease, unless stop strings ended it.
            keeps_lease = _goes_on(ends) and ends[-1].is_final
            worker.release(attempt_id, abort=not keeps_lease)


def _sparing_streams(contexts: list[RemoteWorker], num_queued: int) -> list[RemoteWorker]:
    """One that came from the other fleet finishes its streams undisturbed.

    Unless they are fewer than the requests that wait, here and on the others.
    """
    free = [worker for worker in contexts if not worker.num_streams]
    if len(free) in (0, len(contexts)):
        return contexts
    num_waiting = num_queued + sum(max(0, worker.num_requests - 1) for worker in free)
    return [worker for worker in contexts if worker.num_streams <= num_waiting]


async def _wait_for_room(
    routed: RoutedRequest, queue: Admission, lists: WaitingLists
) -> RemoteWorker | None:
    """None if the request was cancelled, or its time ran out."""
    if routed.is_over:
        return None
    withdraw = functools.partial(queue.withdraw, routed.attempt_id)
    routed.request_context.on_cancel(withdraw)
    loop, time_left_ms = asyncio.get_running_loop(), routed.time_left_ms
    timer = None if time_left_ms is None else loop.call_later(time_left_ms / 1000, withdraw)
    try:
        with lists.watching(routed, withdraw):
            worker = await queue.reserve(routed)
        if worker is None and routed.is_urgent and not routed.is_over:
            return queue.placement.choose(routed) or await queue.reserve(routed)
        return worker
    finally:
        if timer is not None:
            timer.cancel()


async def _starting_with(
    first_tokens: list[int], results: AsyncGenerator[Result]
) -> AsyncGenerator[Result]:
    """A decoder that never got these samples its own, and kernels that vary may give others."""
    async for result in results:
        own = [] if result.output_offset else result.output_token_ids[:1]
        if own and own != [first_tokens[result.sequence_index]]:
            raise Interruption(Cause.MOVED)
        yield result


def _goes_on(results: list[Result]) -> bool:
    """Whether a context phase with these results has left something to generate."""
    return any(r.is_sequence_final and r.finish_reason == NOT_FINISHED for r in results)
