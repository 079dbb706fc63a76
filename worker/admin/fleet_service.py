"""A worker's share of its fleet's state: it follows it, and carries it to other routers."""

import asyncio
from typing import Any

from splitserve.v1.admin_pb2 import PAUSE_MODE_UNSPECIFIED
from splitserve.v1.fleet_pb2 import SyncRequest, SyncResponse
from splitserve.v1.logging_pb2 import ConfigureLoggingRequest
from splitserve.v1.worker_pb2 import FleetState

from ...core.observability.request_log import RequestLog
from ...core.protocol.admin import TAGS
from ...core.protocol.fleet_state import LOGGING, PAUSE, SETTINGS, STOPS, updates_in, values_under
from ...core.utils.async_utils import run_shielded
from ..worker import Worker
from .carried_state import carry
from .live_settings import LiveSettings
from .pause import PauseAdmin


class FleetService:
    def __init__(
        self, worker: Worker, pauses: PauseAdmin, settings: LiveSettings, log: RequestLog
    ) -> None:
        self._worker = worker
        self._pauses = pauses
        self._settings = settings
        self._log = log
        self._turn = asyncio.Lock()

    async def Sync(self, request: SyncRequest, context: object) -> SyncResponse:
        await run_shielded(self._sync(request))
        return SyncResponse()

    async def _sync(self, request: SyncRequest) -> None:
        """Each part is carried once it holds, so that none is done twice if a later one fails."""
        worker = self._worker
        async with self._turn:
            news = updates_in(request.state, worker.info.fleet_state)
            if not request.only_carries:
                for prefix, follow in (
                    (STOPS, self._follow_stops),
                    (SETTINGS, self._settings.follow),
                    (LOGGING, self._follow_logging),
                ):
                    if values := values_under(prefix, news):
                        await follow(values)
                        own = {prefix + name: news.changes[prefix + name] for name in values}
                        carry(worker, FleetState(changes=own))
                for each in news.adapters:
                    is_missing = each.entry.digest in request.missing_adapters
                    await worker.adapters.restore(each, must_read=is_missing)
            carry(worker, news)

    async def _follow_stops(self, stops: dict[str, bool | None]) -> None:
        pauses = self._worker.pauses
        if stops.get(PAUSE) and "paused" not in pauses.reasons:
            await pauses.begin("paused", PAUSE_MODE_UNSPECIFIED)
        await self._pauses.follow(
            released=[tag for tag in TAGS if stops.get(tag)],
            resumed=[tag for tag in TAGS if stops.get(tag) is False],
        )
        if stops.get(PAUSE) is False:
            pauses.end("paused")

    async def _follow_logging(self, values: dict[str, Any]) -> None:
        await self._log.configure(ConfigureLoggingRequest(**values))
