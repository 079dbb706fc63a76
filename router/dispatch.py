"""A request's path through the fleets, in tokens."""

import asyncio
from collections.abc import AsyncGenerator

from splitserve.v1.inference_pb2 import (
    NOT_FINISHED,
    REQUEST_TYPE_CONTEXT_ONLY,
    REQUEST_TYPE_GENERATION_ONLY,
    Request,
    Result,
)

from ..core import requests
from ..core.errors import RequestError, invalid, unavailable
from ..core.results import read_results, take_result
from ..core.settings import ROLES, Role, Settings
from .admission import Admission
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

    def run(self, request_id: int, request: Request) -> AsyncGenerator[Result]:
        """Results with no token twice. Closing the stream frees the request on every worker.

        The request must be valid, have no text, and be the dispatcher's to change.
        """
        if requests.is_context_only(request):
            return self._run_one_phase("context", request_id, request)
        if requests.is_generation_only(request):
            self._check_owner(request)
            return self._run_one_phase("generation", request_id, request)
        return self._run_both_phases(request_id, request)

    async def _run_both_phases(self, request_id: int, request: Request) -> AsyncGenerator[Result]:
        decoder = await self._admission.reserve(request_id, request)
        context, grace_s = None, 0.0
        try:
            if decoder.role == "mixed":
                async for result in read_results(decoder.submit(request_id, request)):
                    yield result
                return

            context = self._choose("context", request)
            request.request_type = REQUEST_TYPE_CONTEXT_ONLY
            first = await take_result(context.submit(request_id, request))
            request.request_type = REQUEST_TYPE_GENERATION_ONLY
            request.context_phase_params.CopyFrom(first.context_phase_params)
            first.ClearField("context_phase_params")
            if first.finish_reason != NOT_FINISHED:
                yield first
                return

            inbox = decoder.submit(request_id, request)  # before a slow client can delay it
            grace_s = _HAND_OFF_GRACE_S
            context_metrics = {name: getattr(first.perf_metrics, name) for name in _CONTEXT_METRICS}
            first.is_final = first.is_sequence_final = False
            yield first
            async for result in read_results(inbox):
                yield _after_first_token(result, context_metrics)
        except RequestError:
            grace_s = 0.0
            raise
        finally:
            decoder.release(request_id, abort=True)
            if context is not None:
                asyncio.get_running_loop().call_later(grace_s, context.release, request_id, True)

    async def _run_one_phase(
        self, role: Role, request_id: int, request: Request
    ) -> AsyncGenerator[Result]:
        worker = self._choose(role, request)
        was_read_out = False
        try:
            async for result in read_results(worker.submit(request_id, request)):
                yield result
            was_read_out = True
        finally:
            # A client's own context-only request keeps its lease.
            worker.release(request_id, abort=not was_read_out)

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


def _after_first_token(result: Result, context_metrics: dict[str, float]) -> Result:
    """A generation server's result, for a caller who has had the context server's."""
    if result.output_offset == 0:
        result.output_offset = 1
        del result.output_token_ids[:1], result.log_probs[:1]
    if result.HasField("perf_metrics"):
        for name, value in context_metrics.items():
            setattr(result.perf_metrics, name, value)
    return result
