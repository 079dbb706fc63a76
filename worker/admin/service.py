"""A worker's `Admin` calls that drain it, resume it, move it and flush its cache."""

import asyncio
import logging

from grpc import StatusCode

from splitserve.v1 import admin_pb2 as pb

from ...core.config.roles import check_role
from ...core.protocol.fleet_state import PAUSE
from ...core.utils.errors import RequestError
from ..worker import Worker
from .carried_state import leave_stops
from .outcome import check_call, outcome_of

logger = logging.getLogger(__name__)

_POLL_S = 0.02
# A router may have sent a request just before it heard of the drain.
_NUM_QUIET_POLLS = 5


class WorkerAdmin:
    def __init__(self, worker: Worker, drain_timeout_s: float) -> None:
        self.may_exit = asyncio.Event()
        self._worker = worker
        self._timeout_s = drain_timeout_s
        self._drain: asyncio.Task[RequestError | None] | None = None
        self._exits = False

    async def Drain(self, request: pb.DrainRequest, context: object) -> pb.DrainResponse:
        check_call(self._worker, request)
        error = await asyncio.shield(self.drain(request.exit))  # it outlives its caller
        return pb.DrainResponse(workers=[outcome_of(self._worker, error)])

    async def Resume(self, request: pb.ResumeRequest, context: object) -> pb.ResumeResponse:
        check_call(self._worker, request)
        if self._exits and not request.is_for_all:
            error = RequestError(StatusCode.FAILED_PRECONDITION, "It is about to exit.")
            return pb.ResumeResponse(workers=[outcome_of(self._worker, error)])
        if self._worker.health.is_sleeping:
            message = "Its memory is released. Call resume_memory first."
            error = RequestError(StatusCode.FAILED_PRECONDITION, message)
            return pb.ResumeResponse(workers=[outcome_of(self._worker, error)])
        if not request.is_for_all:
            self._worker.health.set_draining(False)
            leave_stops(self._worker, [PAUSE])
        self._worker.pauses.end("paused")
        return pb.ResumeResponse(workers=[outcome_of(self._worker)])

    async def SetRole(self, request: pb.SetRoleRequest, context: object) -> pb.SetRoleResponse:
        """Its engine does both phases anyway. The role only tells routers what to send it."""
        check_call(self._worker, request)
        role, info = check_role(request), self._worker.info
        info.role, info.is_lent = request.role, request.is_lent
        logger.info("Now a %s server%s.", role, ", on loan" if request.is_lent else "")
        self._worker.announce_info()
        return pb.SetRoleResponse(workers=[outcome_of(self._worker)])

    async def FlushCache(
        self, request: pb.FlushCacheRequest, context: object
    ) -> pb.FlushCacheResponse:
        check_call(self._worker, request)
        if self._worker.media is not None:
            self._worker.media.encoding.flush()
        await self._worker.engine.flush_cache()
        return pb.FlushCacheResponse(workers=[outcome_of(self._worker)])

    def drain(self, exits: bool) -> asyncio.Task[RequestError | None]:
        """Start a drain, or join the one under way. Its result says why it fell short."""
        self._exits |= exits
        self._worker.health.set_draining(True)
        self._worker.pauses.wake_held()
        if self._drain is None or self._drain.done():
            self._drain = asyncio.create_task(self._wait_until_empty())
        return self._drain

    async def _wait_until_empty(self) -> RequestError | None:
        worker, num_quiet = self._worker, 0
        try:
            async with asyncio.timeout(self._timeout_s):
                while num_quiet < _NUM_QUIET_POLLS:
                    await asyncio.sleep(_POLL_S)
                    if not worker.health.is_draining:
                        return RequestError(StatusCode.CANCELLED, "It was put back in service.")
                    num_quiet = num_quiet + 1 if worker.is_empty else 0
        except TimeoutError:
            message = f"It still has requests or leases after drain_timeout_s ({self._timeout_s})."
            return RequestError(StatusCode.DEADLINE_EXCEEDED, message)
        finally:
            if self._exits:
                self.may_exit.set()
        return None
