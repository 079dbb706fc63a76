"""A fleet's `Admin` service, which gRPC and HTTP both call."""

import functools
from types import SimpleNamespace
from typing import Any

from splitserve.v1 import admin_pb2 as pb
from splitserve.v1.tuning_pb2 import StartProfileRequest

from ...core.protocol.admin import ADMIN, check_profile, check_recording
from ...core.utils.errors import invalid
from .adapters import FleetAdapters
from .control import FleetControl
from .fan_out import FanOut, Outcomes
from .pull_check import PullChecker
from .recovery import WorkerRecovery
from .roles import assign_role
from .tuning import FleetTuning
from .weights import FleetWeights


class FleetAdmin:
    def __init__(
        self, fan_out: FanOut, control: FleetControl, tuning: FleetTuning, max_upload_bytes: int
    ) -> None:
        self.weights = FleetWeights(fan_out, control, max_upload_bytes)
        self.pulls = PullChecker(fan_out.registry)
        calls = {name: functools.partial(self.call, name) for name in ADMIN.methods_by_name}
        self.servicer = SimpleNamespace(**calls)
        self._fan_out = fan_out
        self._parts = self, control, tuning, self.weights, FleetAdapters(fan_out)
        self._recovery = WorkerRecovery(fan_out, self.weights.update_lock)

    async def call(self, method: str, request: Any, context: object = None) -> Any:
        """Run the part that has this method, or else pass the call on to the workers as it is.

        A part returns the response, or only the workers' outcomes if the response has no more.
        """
        part = next((each for each in self._parts if hasattr(each, method)), None)
        run = getattr(part, method) if part else functools.partial(self._fan_out.call, method)
        if isinstance(reply := await run(request), list):
            return getattr(pb, f"{method}Response")(workers=reply)
        return reply

    async def Drain(self, request: pb.DrainRequest) -> Outcomes:
        if request.all == request.HasField("worker"):
            problem = "cannot go with all" if request.all else "is required, or else all: true"
            raise invalid("worker", problem)
        request.ClearField("all")
        return await self._fan_out.call("Drain", request)

    async def SetRole(self, request: pb.SetRoleRequest) -> Outcomes:
        workers = self._fan_out.named_in(request)
        if not request.HasField("worker"):
            raise invalid("worker", "is required")
        if len({worker.address for worker in workers}) > 1:
            raise invalid("worker", f"is a name for {len(workers)} workers. Give one's id")
        return [await assign_role(self._fan_out, workers[0], request)]

    async def StartProfile(self, request: StartProfileRequest) -> Outcomes:
        check_profile(request)
        return await self._fan_out.call("StartProfile", request)

    async def ExpertDistribution(self, request: pb.ExpertDistributionRequest) -> Outcomes:
        check_recording(request.action)
        return await self._fan_out.call("ExpertDistribution", request)
