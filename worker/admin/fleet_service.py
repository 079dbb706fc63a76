"""The `Fleet` service: a worker applies its fleet's state, and stores it for other routers."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from splitserve.v1.fleet_pb2 import SyncRequest, SyncResponse
from splitserve.v1.logging_pb2 import ConfigureLoggingRequest
from splitserve.v1.worker_pb2 import FleetState

from ...core.observability.request_log import RequestLog
from ...core.protocol.fleet_state import LOGGING, SETTINGS, STOPS, updates_in, values_under
from ...core.utils.async_utils import run_shielded
from ..worker import Worker
from .live_settings import LiveSettings
from .pause import PauseAdmin


class FleetService:
    def __init__(
        self, worker: Worker, pauses: PauseAdmin, settings: LiveSettings, log: RequestLog
    ) -> None:
        self._worker = worker
        self._appliers: dict[str, Callable[[dict[str, Any]], Awaitable[object]]] = {
            STOPS: pauses.sync,
            SETTINGS: settings.sync,
            LOGGING: lambda values: log.configure(ConfigureLoggingRequest(**values)),
        }
        self._lock = asyncio.Lock()

    async def Sync(self, request: SyncRequest, context: object) -> SyncResponse:
        await run_shielded(self._sync(request))
        return SyncResponse()

    async def _sync(self, request: SyncRequest) -> None:
        """Each part is recorded once it is applied, so none is repeated if a later one fails."""
        worker = self._worker
        async with self._lock:
            updates = updates_in(request.state, worker.info.fleet_state)
            if not request.only_carries:
                for prefix, apply in self._appliers.items():
                    if values := values_under(prefix, updates):
                        await apply(values)
                        own = {prefix + name: updates.changes[prefix + name] for name in values}
                        worker.merge_fleet_state(FleetState(changes=own))
                for each in updates.adapters:
                    is_missing = each.entry.digest in request.missing_adapters
                    await worker.adapters.restore(each, must_read=is_missing)
            worker.merge_fleet_state(updates)
