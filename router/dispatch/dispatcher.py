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
from ..registry.worker_registry import Membership
from ..registry.remote_worker import RemoteWorker, lively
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
    def __init__(self, members: Membership, settings: Settings) -> None:
        self._members = members
        self._settings = settings
        self._journeys: dict[RoutedRequest, None] = {}  # the oldest first
        max_queued = settings.router.max_queued_requests
        self._context_policy, decode_policy = choose_policies(members, settings)
        placements = (
            Placement(members, members.prefillers, self._context_policy),
            Placement(members, members.decoders, decode_policy),
            Placement(members, members.encoders, LoadBalancing()),
        )
        self._queues = [Admission(members, each, max_queued) for each in placements]
        self._prefill_queue, self.decode_queue, self._encoder_queue = self._queues
        self._waiting_lists = WaitingLists(members)
        self._media_supply = MediaSupply(members, self.run)
        members.on_media_wanted = self._supply_media
        members.fleet_watchers.append(lambda: watch_caches(members, self._settings))
        watch_caches(members, settings)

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
            _, self.decode_queue.placement.policy = choose_policies(self._members, self._settings)
            watch_caches(self._members, self._settings)

    @property
    def _max_local_length(self) -> int:
        return self._settings.router.conditional_disagg_config.max_local_prefill_length

    def run(self, journey: RoutedRequest) -> AsyncGenerator[Result]:
        """Results with no token lost or twice. Closing the stream frees the request everywhere."""
        if requests.is_context_only(journey.request):
            return self._carry(journey, self._prefill_queue, self._run_context_phase)
        if requests.is_encoder_only(journey.request):
            return self._carry(journey, self._encoder_queue, self._run_context_phase)
        return self._carry(journey, self.decode_queue, self._run_to_the_end)

    async def move_off_draining_workers(self) -> None:
        """Until cancelled. A request that has no room elsewhere is better finished where it is."""
        while True:
            journeys = self._journeys if self._members.draining() else ()
            journey = next(filter(self._should_move, journeys), None)
            if journey is not None and journey.worker is not None:
                journey.worker.interrupt(journey.leg_id, Cause.MOVED)
            await asyncio.sleep(_BETWEEN_LOOKS_S if journey is None else _BETWEEN_MOVES_S)

    def _supply_media(self, worker: RemoteWorker, key: MediaKey) -> None:
        if journey := next((j for j in self._journeys if j.leg_id == key.request_id), None):
            self._media_supply.answer(worker, key, journey)

    def _should_move(self, journey: RoutedRequest) -> bool:
        worker = journey.worker
        if worker is None or worker.state != "draining" or not worker.has(journey.leg_id):
            return False
        return not journey.is_all_or_nothing and self.decode_queue.could_start(journey)

    async def _carry(
        self, journey: RoutedRequest, queue: Admission, leg: _Leg
    ) -> AsyncGenerator[Result]:
        self._journeys[journey] = None
        try:
            while (worker := await _wait_for_room(journey, queue, self._waiting_lists)) is not None:
                try:
                    async with aclosing(leg(journey, worker)) as results:
                        async for result in results:
                            journey.add(result, worker)
                            yield result
                    return
                except Interruption as interruption:
                    journey.start_next_leg(interruption.cause, self._settings.router.max_retries)
                    if interruption.cause is Cause.LOST and journey.num_losses > 1:
                        await asyncio.sleep(_AFTER_LOSSES_S)
            for result in journey.last_results():
                yield result
        finally:
            del self._journeys[journey]
            queue.leave(journey)
            journey.stop_timers()
            journey.close_inboxes()
            while journey.errands:
                journey.errands.pop().cancel()

    async def _run_to_the_end(
        self, journey: RoutedRequest, decoder: RemoteWorker
    ) -> AsyncGenerator[Result]:
        leg_id, request = journey.leg_id, journey.request
        context, grace_s = None, 0.0
        try:
            context = self._choose_context(journey, decoder)
            if context is None:
                async for result in journey.submit(decoder):
                    yield result
                return

            output_queue, style = None, self._settings.router.schedule_style
            if style == "generation_first" and request.max_tokens > 1:
                request.request_type = REQUEST_TYPE_GENERATION_ONLY
                request.context_phase_params.disagg_id = secrets.randbits(64)
                name_owner(request, context)
                output_queue, grace_s = journey.send(decoder), _HAND_OFF_GRACE_S
                request.context_phase_params.ClearField("opaque_state")
            request.request_type = REQUEST_TYPE_CONTEXT_ONLY
            firsts = [result async for result in journey.submit(context)]
            request.request_type = REQUEST_TYPE_GENERATION_ONLY
            request.context_phase_params.CopyFrom(firsts[-1].context_phase_params)
            firsts[-1].ClearField("context_phase_params")
            if not _goes_on(firsts):
                for result in firsts:
                    yield result
                return

            # Before a slow client can delay it.
            results = journey.follow(decoder, output_queue or journey.send(decoder))
            if output_queue is not None and not journey.is_beam_search:
                results = _starting_with(request.context_phase_params.first_gen_tokens[:], results)
            grace_s = _HAND_OFF_GRACE_S
            if journey.is_beam_search:  # a beam's first token may not last, so it is not sent
                journey.progress.carry_over(firsts[-1].perf_metrics)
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
            decoder.release(leg_id, abort=True)
            if context is not None:
                asyncio.get_running_loop().call_later(grace_s, context.release, leg_id, True)

    def _choose_context(self, journey: RoutedRequest, decoder: RemoteWorker) -> RemoteWorker | None:
        """None if the decoder is to take the request as it is."""
        request, prompt = journey.request, journey.prompt
        contexts = self._members.ready("context") if decoder.duty == "generation" else []
        contexts = [c for c in contexts if c.weights_digest == decoder.weights_digest]
        if not contexts or request.resume or requests.is_generation_only(request):
            return None
        limit = 0 if journey.origin.is_probe else self._max_local_length
        if limit and prompt.length - decoder.cache.count_stored(prompt) <= limit:
            return None
        contexts = _sparing_streams(contexts, self.num_queued)
        context = choose(self._context_policy, lively(contexts), prompt)
        if context is decoder:  # it is lent, and its own fleet has no other
            return None
        self._context_policy.give(context, journey.leg_id, prompt)
        return context

    async def _run_context_phase(
        self, journey: RoutedRequest, worker: RemoteWorker
    ) -> AsyncGenerator[Result]:
        leg_id, ends = journey.leg_id, list[Result]()
        try:
            async for result in journey.submit(worker, is_accepted=not journey.is_new):
                if result.is_sequence_final:
                    ends.append(result)
                yield result
        finally:
            # A client's own context-only request keeps its lease, unless stop strings ended it.
            keeps_lease = _goes_on(ends) and ends[-1].is_final
            worker.release(leg_id, abort=not keeps_lease)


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
    journey: RoutedRequest, queue: Admission, lists: WaitingLists
) -> RemoteWorker | None:
    """None if the request was cancelled, or its time ran out."""
    if journey.is_over:
        return None
    withdraw = functools.partial(queue.withdraw, journey.leg_id)
    journey.request_context.on_cancel(withdraw)
    loop, time_left_ms = asyncio.get_running_loop(), journey.time_left_ms
    timer = None if time_left_ms is None else loop.call_later(time_left_ms / 1000, withdraw)
    try:
        with lists.watching(journey, withdraw):
            worker = await queue.reserve(journey)
        if worker is None and journey.is_urgent and not journey.is_over:
            return queue.placement.choose(journey) or await queue.reserve(journey)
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
