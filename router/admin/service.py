"""A fleet's `Admin` service, and those of its calls that the router only passes on."""

from collections.abc import Collection

from splitserve.v1 import admin_pb2 as pb

from ...core.config.settings import RouterSettings
from ...core.protocol.admin import check_recording
from ...core.serving.request_context import RequestContexts
from ...core.utils.errors import invalid
from ..dispatch.routed_request import RoutedRequest
from .adapters import FleetAdapters
from .control import FleetControl
from .fan_out import FanOut
from .pull_check import PullChecker
from .recovery import WorkerRecovery
from .roles import FleetRoles
from .weights import FleetWeights


class FleetAdmin:
    def __init__(
        self,
        fan_out: FanOut,
        request_contexts: RequestContexts,
        routed_requests: Collection[RoutedRequest],
        settings: RouterSettings,
    ) -> None:
        timeout_s = settings.drain_timeout_s
        self.control = FleetControl(fan_out, request_contexts, routed_requests, timeout_s)
        self.weights = FleetWeights(fan_out, self.control, settings.max_weights_upload_bytes)
        self.roles = FleetRoles(fan_out)
        self.adapters = FleetAdapters(fan_out)
        self.pulls = PullChecker(fan_out.registry)
        self._recovery = WorkerRecovery(fan_out, self.weights.update_lock)
        self._call = fan_out.call

    async def Drain(self, request: pb.DrainRequest, context: object = None) -> pb.DrainResponse:
        if request.all == request.HasField("worker"):
            problem = "cannot go with all" if request.all else "is required, or else all: true"
            raise invalid("worker", problem)
        request.ClearField("all")
        return pb.DrainResponse(workers=await self._call("Drain", request))

    async def FlushCache(
        self, request: pb.FlushCacheRequest, context: object = None
    ) -> pb.FlushCacheResponse:
        return pb.FlushCacheResponse(workers=await self._call("FlushCache", request))

    async def ExpertDistribution(
        self, request: pb.ExpertDistributionRequest, context: object = None
    ) -> pb.ExpertDistributionResponse:
        check_recording(request.action)
        workers = await self._call("ExpertDistribution", request)
        return pb.ExpertDistributionResponse(workers=workers)
