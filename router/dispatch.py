"""A request's path through the fleets, in tokens."""

import asyncio
import functools
from collections.abc import AsyncGenerator

from splitserve.v1.inference_pb2 import (
    CANCELLED,
    NOT_FINISHED,
    REQUEST_TYPE_CONTEXT_ONLY,
    REQUEST_TYPE_GENERATION_ONLY,
    TIMED_OUT,
    Request,
    Result,
)

from ..core import requests
from ..core.errors import RequestError, invalid, unavailable
from ..core.results import PROMPT_FIELDS, delete_tokens, take_fields
from ..core.settings import ROLES, Role, Settings
from .admission import Admission
from .journey import Journey
from .membership import Membership
from .policies import POLICIES
from .remote_worker import RemoteWorker

# After a hand-off the generation server lets the lease go itself. If an abort reached the context
# server first, the other would take the missing lease for a failure and start to recompute.
_HAND_OFF_GRACE_S = 0.5
_CONTEXT_METRICS = (
    "first_scheduled_time",
    "num_reused_blocks",
    "num_missed_blocks",
    "kv_cache_hit_rate",
)


class Dispatcher:
    def __init__(self, members: Membership, settings: Settings) -> None:
        self._members = members
        self._policies = {role: POLICIES[settings.fleets[role].router.type]() for role in ROLES}
        # Generation servers and mixed ones compete for whole requests, under one policy.
        decoding_role = "generation" if settings.fleets["generation"].urls else "mixed"
        self._admission = Admission(members, self._policies[decoding_role])

    def run(self, journey: Journey) -> AsyncGenerator[Result]:
        """Results with no token twice. Closing the stream frees the request on every worker."""
        request = journey.request
        if requests.is_context_only(request):
            return self._run_one_phase("context", journey)
        if requests.is_generation_only(request):
            self._check_owner(request)
            return self._run_one_phase("generation", journey)
        if request.max_tokens == 0:
            request.request_type = REQUEST_TYPE_CONTEXT_ONLY
            return self._run_one_phase("context", journey, keeps_params=False)
        return self._run_both_phases(journey)

    async def _run_both_phases(self, journey: Journey) -> AsyncGenerator[Result]:
        request_id, request = journey.ticket.request_id, journey.request
        if (decoder := await self._wait_for_room(journey)) is None:
            for result in _never_started(journey):
                yield result
            return
        context, grace_s = None, 0.0
        try:
            if decoder.role == "mixed":
                async for result in journey.submit(decoder):
                    yield result
                return

            context = self._choose("context", request)
            request.request_type = REQUEST_TYPE_CONTEXT_ONLY
            firsts = [result async for result in journey.submit(context)]
            request.request_type = REQUEST_TYPE_GENERATION_ONLY
            request.context_phase_params.CopyFrom(firsts[-1].context_phase_params)
            firsts[-1].ClearField("context_phase_params")
            if not _goes_on(firsts):
                for result in firsts:
                    yield result
                return

            results = journey.submit(decoder)  # before a slow client can delay it
            grace_s = _HAND_OFF_GRACE_S
            joint = _Joint(firsts, bool(requests.beam_widths(request.sampling_config)))
            for result in joint.firsts:
                yield result
            async for result in results:
                yield joint.follow(result)
        except RequestError:
            grace_s = 0.0
            raise
        finally:
            decoder.release(request_id, abort=True)
            if context is not None:
                asyncio.get_running_loop().call_later(grace_s, context.release, request_id, True)

    async def _run_one_phase(
        self, role: Role, journey: Journey, keeps_params: bool = True
    ) -> AsyncGenerator[Result]:
        worker = self._choose(role, journey.request)
        ends: list[Result] = []
        try:
            async for result in journey.submit(worker):
                if result.is_sequence_final:
                    ends.append(result)
                if not keeps_params:
                    result.ClearField("context_phase_params")
                yield result
        finally:
            # A client's own context-only request keeps its lease, unless stop strings ended it.
            keeps_lease = _goes_on(ends) and ends[-1].is_final
            worker.release(journey.ticket.request_id, abort=not keeps_lease)

    async def _wait_for_room(self, journey: Journey) -> RemoteWorker | None:
        """None if the request was cancelled, or its time ran out."""
        ticket, time_left_ms = journey.ticket, journey.time_left_ms
        if ticket.is_cancelled:
            return None
        withdraw = functools.partial(self._admission.withdraw, ticket.request_id)
        ticket.on_cancel(withdraw)
        loop = asyncio.get_running_loop()
        timer = None if time_left_ms is None else loop.call_later(time_left_ms / 1000, withdraw)
        try:
            return await self._admission.reserve(ticket.request_id, journey.request)
        finally:
            if timer is not None:
                timer.cancel()

    def _choose(self, role: Role, request: Request) -> RemoteWorker:
        for fleet in (role, "mixed"):
            if workers := self._members.ready(fleet):
                return self._policies[fleet].choose(workers, request)
        raise unavailable(f"No {role} server is ready. See /cluster_info.")

    def _check_owner(self, request: Request) -> None:
        """Params say where a worker will connect to, so they must name one of our own."""
        state = requests.transceiver_state(request.context_phase_params)
        if not any(w.info.comm_state == state.comm_state for w in self._members.workers):
            raise invalid(requests.PARAMS, "names a context server that is not in this fleet")


class _Joint:
    """Makes one stream of a context server's results and a generation server's."""

    def __init__(self, firsts: list[Result], is_beam_search: bool) -> None:
        self._metrics = {name: getattr(firsts[-1].perf_metrics, name) for name in _CONTEXT_METRICS}
        self._is_beam_search = is_beam_search
        self._held = Result()
        self.firsts = firsts
        """What the caller gets at once. A beam's first token may not last, so it gets none."""
        for result in firsts:
            result.is_final = False
            result.is_sequence_final &= result.finish_reason != NOT_FINISHED
        if is_beam_search:
            self._held, self.firsts = take_fields(firsts[0], PROMPT_FIELDS), []

    def follow(self, result: Result) -> Result:
        if self._is_beam_search:
            result.MergeFrom(self._held)
            self._held.Clear()
        elif result.output_offset == 0:
            result.output_offset = 1
            delete_tokens(result, slice(1))
        if result.HasField("perf_metrics"):
            for name, value in self._metrics.items():
                setattr(result.perf_metrics, name, value)
        return result


def _goes_on(results: list[Result]) -> bool:
    """Whether a context phase with these results has left something to generate."""
    return any(r.is_sequence_final and r.finish_reason == NOT_FINISHED for r in results)


def _never_started(journey: Journey) -> list[Result]:
    reason = CANCELLED if journey.ticket.is_cancelled else TIMED_OUT
    results = [
        Result(sequence_index=index, is_sequence_final=True, finish_reason=reason)
        for index in range(requests.num_returned(journey.request))
    ]
    results[-1].is_final = True
    return results
