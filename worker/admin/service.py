"""A worker's `Admin` calls for draining and resuming, its role, cache, adapters and logging."""

import asyncio
import logging

from grpc import StatusCode

from splitserve.v1 import admin_pb2 as pb
from splitserve.v1.logging_pb2 import ConfigureLoggingRequest
from splitserve.v1.worker_pb2 import FleetState, LoadedAdapter

from ...core.config.roles import check_role
from ...core.config.settings import WorkerSettings
from ...core.observability.records import RequestRecord
from ...core.observability.request_log import RequestLog
from ...core.protocol.fleet_state import PAUSE
from ...core.utils.errors import RequestError, failed_precondition
from ..worker import Worker
from .servicer import Outcome

logger = logging.getLogger(__name__)

_POLL_S = 0.02
# A router may have sent a request just before it learned of the drain.
_NUM_QUIET_POLLS = 5


class WorkerAdmin:
    def __init__(self, worker: Worker, settings: WorkerSettings) -> None:
        self.may_exit = asyncio.Event()
        self._worker = worker
        self._timeout_s = settings.drain_timeout_s
        self._drain: asyncio.Task[RequestError | None] | None = None
        self._exits = False
        self.request_log = RequestLog(settings, worker.info.id)
        worker.monitor.observers.append(self._log_request)

    async def Drain(self, request: pb.DrainRequest) -> Outcome:
        return await asyncio.shield(self.drain(request.exit))  # it outlives its caller

    async def Resume(self, request: pb.ResumeRequest) -> Outcome:
        if self._exits and not request.is_for_all:
            return failed_precondition("It is about to exit.")
        if self._worker.health.is_sleeping:
            return failed_precondition("Its memory is released. Call resume_memory first.")
        if not request.is_for_all:
            self._worker.health.set_draining(False)
            self._worker.clear_fleet_stops([PAUSE])
        self._worker.pauses.end("paused")
        return None

    async def SetRole(self, request: pb.SetRoleRequest) -> Outcome:
        """Its engine does both phases anyway. The role only tells routers what to send it."""
        role, info = check_role(request), self._worker.info
        info.role, info.is_lent = request.role, request.is_lent
        logger.info("Now a %s server%s.", role, ", on loan" if request.is_lent else "")
        self._worker.announce_info()

    async def FlushCache(self, request: pb.FlushCacheRequest) -> Outcome:
        if self._worker.encoding is not None:
            self._worker.encoding.flush()
        await self._worker.engine.flush_cache()

    async def LoadLoraAdapter(self, request: pb.LoadLoraAdapterRequest) -> Outcome:
        name, path = request.lora_name, request.lora_path
        entry = await self._worker.adapters.load(name, path, request.version)
        self._worker.merge_fleet_state(FleetState(adapters=[LoadedAdapter(entry=entry, path=path)]))
        return pb.WorkerOutcome(adapter=entry)

    async def UnloadLoraAdapter(self, request: pb.UnloadLoraAdapterRequest) -> Outcome:
        entry = self._worker.adapters.unload(request.lora_name, request.version)
        self._worker.merge_fleet_state(FleetState(adapters=[LoadedAdapter(entry=entry)]))
        return pb.WorkerOutcome(adapter=entry)

    async def ConfigureLogging(self, request: ConfigureLoggingRequest) -> Outcome:
        return pb.WorkerOutcome(logging=await self.request_log.configure(request))

    def drain(self, exits: bool) -> asyncio.Task[RequestError | None]:
        """Start a drain, or join the one under way. Its result says why it did not complete."""
        self._exits |= exits
        self._worker.health.set_draining(True)
        self._worker.pauses.wake_held()
        if self._drain is None or self._drain.done():
            self._drain = asyncio.create_task(self._wait_until_empty())
        return self._drain

    def _log_request(self, record: RequestRecord) -> None:
        """A request is dumped only by the server that its client called, which has its context."""
        is_routed = record.request_id not in self._worker.request_contexts
        self.request_log.observe(record, is_dumped_elsewhere=is_routed)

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
