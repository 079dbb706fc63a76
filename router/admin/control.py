"""Pausing a fleet and releasing its memory, in the order that loses no request."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from grpc import StatusCode

from splitserve.v1 import admin_pb2 as pb

from ...core.protocol.admin import check_mode, drain_timed_out, tags_of
from ...core.protocol.fleet_state import PAUSE, STOPS, make_changes
from ...core.serving.request_context import RequestContexts
from ...core.utils.async_utils import run_shielded, until
from ...core.utils.errors import RequestError
from ..dispatch.routed_request import RoutedRequest
from ..registry.remote_worker import RemoteWorker
from .fan_out import REPORT_S, FanOut, Outcomes, is_refused

T = TypeVar("T")


@dataclass
class FleetControl:
    _fan_out: FanOut
    _request_contexts: RequestContexts
    _routed_requests: Collection[RoutedRequest]
    _wait_timeout_s: float
    _num_resumes = 0

    async def Pause(self, request: pb.PauseRequest) -> Outcomes:
        return await run_shielded(self._stop("Pause", request))

    async def Resume(self, request: pb.ResumeRequest) -> Outcomes:
        return await run_shielded(self._start("Resume", request))

    async def ReleaseMemory(self, request: pb.ReleaseMemoryRequest) -> Outcomes:
        tags_of(request.tags)
        request.mode = request.mode or pb.PAUSE_MODE_WAIT  # since an update is likely to follow
        return await run_shielded(self._stop("ReleaseMemory", request))

    async def ResumeMemory(self, request: pb.ResumeMemoryRequest) -> Outcomes:
        tags_of(request.tags)
        return await run_shielded(self._start("ResumeMemory", request))

    async def settle_requests(self, mode: pb.PauseMode) -> bool:
        """Abort or wait for this router's requests, behind the barrier. False on a timeout.

        No worker knows of a request that is between two workers, so its router must do this.
        """
        workers, num_resumes = self._fan_out.registry.workers, self._num_resumes
        if mode == pb.PAUSE_MODE_ABORT:
            self._request_contexts.cancel_all()
        if mode != pb.PAUSE_MODE_WAIT:
            return True

        def is_busy(worker: RemoteWorker) -> bool:
            """Whether it has a request, or a suspended one will come back to it."""
            pins = (routed.pin for routed in self._routed_requests if routed.is_pinned)
            is_up = worker.state != "down"
            return worker.has_requests or (is_up and any(map(worker.may_continue, pins)))

        with self._fan_out.registry.barrier.admitting_started():
            return await until(
                lambda: (
                    num_resumes != self._num_resumes
                    or not any(is_busy(worker) for worker in workers if not worker.is_paused)
                ),
                self._wait_timeout_s,
            )

    async def _stop(self, method: str, request: Any) -> Outcomes:
        workers, mode = self._fan_out.named_in(request), request.mode
        check_mode(mode)
        if request.HasField("worker"):
            return await reported(workers, await self._fan_out.call(method, request))
        num_resumes, stamp = self._num_resumes, self._fan_out.fleet_state.next_stamp()

        def was_resumed() -> bool:
            return method == "Pause" and num_resumes != self._num_resumes

        async def stop(worker: RemoteWorker) -> pb.WorkerOutcome:
            if was_resumed():
                return pb.WorkerOutcome()
            return await self._fan_out.call_one(worker, method, request)

        with self._fan_out.registry.barrier.closed():
            if not await self.settle_requests(mode):
                # The requests stay, but must not mix weight versions.
                request.mode = pb.PAUSE_MODE_UNSPECIFIED
            outcomes = await in_stages(workers, stop)
            if not was_resumed():
                await reported(workers, outcomes)
            if was_resumed():
                raise RequestError(StatusCode.CANCELLED, "The fleet was resumed meanwhile.")
            if method == "Pause" or not is_refused(outcomes):  # a pause that falls short holds
                stops = dict.fromkeys(_stops_in(request), True)
                await self._fan_out.record(make_changes(STOPS, stops, stamp), outcomes)
        for worker, outcome in zip(workers, outcomes, strict=True):
            is_short = method == "Pause" and request.mode != mode and worker.has_requests
            if is_short and not outcome.HasField("error"):
                outcome.error.CopyFrom(drain_timed_out(self._wait_timeout_s).to_proto())
        return outcomes

    async def _start(self, method: str, request: Any) -> Outcomes:
        workers, barrier = self._fan_out.named_in(request), self._fan_out.registry.barrier
        request.is_for_all = not request.HasField("worker")
        stamp = self._fan_out.fleet_state.next_stamp()
        self._num_resumes += method == "Resume" and request.is_for_all
        with barrier.closed() if barrier.is_closed else contextlib.nullcontext():
            outcomes = await reported(workers, await self._fan_out.call(method, request))
            if request.is_for_all and not is_refused(outcomes):
                stops = dict.fromkeys(_stops_in(request), False)
                await self._fan_out.record(make_changes(STOPS, stops, stamp), outcomes)
        return outcomes


def _stops_in(request: Any) -> Sequence[str]:
    return tags_of(request.tags) if hasattr(request, "tags") else [PAUSE]


async def in_stages(
    workers: list[RemoteWorker],
    call: Callable[[RemoteWorker], Awaitable[T]],
    contexts_first: bool = False,
) -> list[T]:
    """Call the context servers last by default, so that pulls end before their leases do."""
    results: dict[RemoteWorker, T] = {}
    for are_contexts in (contexts_first, not contexts_first):
        stage = [worker for worker in workers if (worker.duty == "context") == are_contexts]
        results.update(zip(stage, await asyncio.gather(*map(call, stage)), strict=True))
    return [results[worker] for worker in workers]


async def reported(workers: Iterable[RemoteWorker], outcomes: Outcomes) -> Outcomes:
    """Wait until each worker's stream has reported the state that its outcome shows."""
    pairs = [pair for pair in zip(workers, outcomes, strict=True) if not pair[1].HasField("error")]

    def is_reported(worker: RemoteWorker, outcome: pb.WorkerOutcome) -> bool:
        known = (worker.load.state, worker.info.cache_state.weights_digest)
        return known == (outcome.state, outcome.weights_digest)

    await until(lambda: all(is_reported(*pair) for pair in pairs), REPORT_S)
    return outcomes
