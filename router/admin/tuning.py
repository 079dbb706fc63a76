"""A fleet's live settings and logging."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from google.protobuf.struct_pb2 import Struct
from grpc import StatusCode

from splitserve.v1 import admin_pb2 as pb
from splitserve.v1.logging_pb2 import ConfigureLoggingRequest
from splitserve.v1.tuning_pb2 import GetInternalStateRequest, SetInternalStateRequest
from splitserve.v1.worker_pb2 import FleetState

from ...core.config import live_settings as live
from ...core.config.settings import RouterSettings, WorkerSettings
from ...core.observability.request_log import RequestLog, check_logging
from ...core.protocol.fleet_state import LOGGING, SETTINGS, make_changes, values_under
from ...core.utils.async_utils import run_in_background, run_shielded
from ...core.utils.errors import RequestError, invalid
from ...core.utils.messages import fields_of
from ..registry.remote_worker import RemoteWorker
from .fan_out import FanOut, Outcomes

logger = logging.getLogger(__name__)


class FleetTuning:
    def __init__(
        self,
        fan_out: FanOut,
        log: RequestLog,
        settings: RouterSettings,
        apply: Callable[[RouterSettings], None],
    ) -> None:
        self._fan_out, self._log, self._settings, self._apply = fan_out, log, settings, apply
        self._changing = asyncio.Lock()  # or workers could take two changes in different orders
        fan_out.fleet_state.subscribers.append(self._follow)

    async def GetInternalState(
        self, request: GetInternalStateRequest
    ) -> pb.GetInternalStateResponse:
        workers = await self._fan_out.call("GetInternalState", request)
        return pb.GetInternalStateResponse(workers=workers, router=self._own_state(request))

    async def SetInternalState(
        self, request: SetInternalStateRequest
    ) -> pb.SetInternalStateResponse:
        """A caller that hangs up leaves no change half made."""
        workers = await run_shielded(self._change(request, self._fan_out.named_in(request)))
        return pb.SetInternalStateResponse(workers=workers, router=self._own_state(request))

    async def ConfigureLogging(
        self, request: ConfigureLoggingRequest
    ) -> pb.ConfigureLoggingResponse:
        return await run_shielded(self._set_logging(request))

    async def _set_logging(self, request: ConfigureLoggingRequest) -> pb.ConfigureLoggingResponse:
        workers, stamp = self._fan_out.named_in(request), self._fan_out.fleet_state.next_stamp()
        check_logging(request)
        own = None if request.HasField("worker") else await self._log.configure(request)
        outcomes = await self._fan_out.call("ConfigureLogging", request, workers)
        if own is not None:
            await self._fan_out.record(make_changes(LOGGING, fields_of(request), stamp), outcomes)
        return pb.ConfigureLoggingResponse(workers=outcomes, router=own)

    async def _change(
        self, request: SetInternalStateRequest, workers: list[RemoteWorker]
    ) -> Outcomes:
        changes = live.read_changes(request.settings, live.ROUTER_SETTINGS + live.WORKER_SETTINGS)
        own = {name: changes.pop(name) for name in live.ROUTER_SETTINGS if name in changes}
        if own and request.HasField("worker"):
            raise invalid("worker", f"cannot go with {next(iter(own))}, which is the router's")
        live.with_changes(WorkerSettings(), changes)  # even if no worker is there to refuse it
        live.with_changes(self._settings, own)
        stamp = self._fan_out.fleet_state.next_stamp()

        async def record(outcomes: Outcomes) -> Outcomes:
            if not request.check_only and not request.HasField("worker"):
                await self._fan_out.record(make_changes(SETTINGS, own | changes, stamp), outcomes)
            return outcomes

        if not changes:  # and so no worker can hold it up
            self._change_own(own, request.check_only)
            read = GetInternalStateRequest()
            outcomes = await self._fan_out.call("GetInternalState", read, workers)
            return await record(outcomes)
        async with self._changing:
            theirs = SetInternalStateRequest(settings=live.to_struct(changes), check_only=True)
            outcomes = await self._fan_out.call("SetInternalState", theirs, workers)
            for outcome in outcomes:
                error = RequestError.from_proto(outcome.error)
                if error.status == StatusCode.INVALID_ARGUMENT:
                    raise error
            self._change_own(own, request.check_only)
            if request.check_only:
                return outcomes
            theirs.check_only = False
            return await record(await self._fan_out.call("SetInternalState", theirs, workers))

    def _follow(self, changes: FleetState) -> None:
        """Apply what was set through another router, or before this one started."""
        if values := values_under(LOGGING, changes):
            run_in_background(self._follow_logging(values))
        values = values_under(SETTINGS, changes)
        if own := {name: values[name] for name in live.ROUTER_SETTINGS if name in values}:
            try:
                self._change_own(own, check_only=False)
                logger.info("It has the fleet's settings: %s.", own)
            except RequestError as error:
                logger.warning("It cannot take the fleet's settings: %s.", error.message)

    async def _follow_logging(self, values: dict[str, Any]) -> None:
        try:
            await self._log.configure(ConfigureLoggingRequest(**values))
        except RequestError as error:
            logger.warning("It cannot log as the fleet does: %s", error.message)

    def _change_own(self, changes: dict[str, object], check_only: bool) -> None:
        if changes and not check_only:
            self._settings = live.with_changes(self._settings, changes)
            self._apply(self._settings)

    def _own_state(
        self, request: GetInternalStateRequest | SetInternalStateRequest
    ) -> Struct | None:
        if request.HasField("worker"):
            return None
        return live.to_struct({"settings": live.values_of(self._settings, live.ROUTER_SETTINGS)})
