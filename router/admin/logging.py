"""`ConfigureLogging` for a router and its workers."""

import asyncio
import logging
from typing import Any

from splitserve.v1.admin_pb2 import ConfigureLoggingResponse
from splitserve.v1.logging_pb2 import ConfigureLoggingRequest
from splitserve.v1.worker_pb2 import FleetState

from ...core.config.settings import RouterSettings
from ...core.observability.request_log import RequestLog, check_logging
from ...core.protocol.fleet_state import LOGGING, make_changes, values_under
from ...core.utils.async_utils import run_shielded
from ...core.utils.errors import RequestError
from ...core.utils.messages import fields_of
from .fan_out import FanOut

logger = logging.getLogger(__name__)


class FleetLogging:
    def __init__(self, settings: RouterSettings, fan_out: FanOut) -> None:
        self.log = RequestLog(settings, "router")
        self._fan_out = fan_out
        self._tasks = set[asyncio.Task[None]]()
        fan_out.fleet_state.subscribers.append(self._follow_soon)

    async def ConfigureLogging(
        self, request: ConfigureLoggingRequest, context: object = None
    ) -> ConfigureLoggingResponse:
        return await run_shielded(self._configure(request))

    async def _configure(self, request: ConfigureLoggingRequest) -> ConfigureLoggingResponse:
        workers, stamp = self._fan_out.named_in(request), self._fan_out.fleet_state.next_stamp()
        check_logging(request)
        own = None if request.HasField("worker") else await self.log.configure(request)
        outcomes = await self._fan_out.call("ConfigureLogging", request, workers)
        if own is not None:
            await self._fan_out.record(make_changes(LOGGING, fields_of(request), stamp), outcomes)
        return ConfigureLoggingResponse(workers=outcomes, router=own)

    def _follow_soon(self, changes: FleetState) -> None:
        """Apply what was set through another router, or before this one started."""
        if values := values_under(LOGGING, changes):
            self._tasks.add(task := asyncio.create_task(self._follow(values)))
            task.add_done_callback(self._tasks.discard)

    async def _follow(self, values: dict[str, Any]) -> None:
        try:
            await self.log.configure(ConfigureLoggingRequest(**values))
        except RequestError as error:
            logger.warning("It cannot log as the fleet does: %s", error.message)
