"""The routes under `/admin` that pause a fleet, and release its memory."""

from typing import Literal

from splitserve.v1 import admin_pb2 as pb

from ...frontend.router import Router
from ..common.parsing import Json, List
from .common import WorkersBody, admin_route, describe_outcomes


class PauseBody(WorkersBody):
    mode: Literal["abort", "wait", "keep"] | None = None

    def pause(self) -> Json:
        """`worker` and `mode`, for a message."""
        return {"worker": self.worker, "mode": self.mode and f"PAUSE_MODE_{self.mode.upper()}"}


class ReleaseBody(PauseBody):
    tags: List[str] | None = None


class ResumeMemoryBody(WorkersBody):
    tags: List[str] | None = None


async def _pause(router: Router, request_id: int, body: PauseBody) -> Json:
    response = await router.admin.control.Pause(pb.PauseRequest(**body.pause()))
    return describe_outcomes(response.workers)


async def _resume(router: Router, request_id: int, body: WorkersBody) -> Json:
    response = await router.admin.control.Resume(pb.ResumeRequest(worker=body.worker))
    return describe_outcomes(response.workers)


async def _release_memory(router: Router, request_id: int, body: ReleaseBody) -> Json:
    request = pb.ReleaseMemoryRequest(tags=body.tags, **body.pause())
    return describe_outcomes((await router.admin.control.ReleaseMemory(request)).workers)


async def _resume_memory(router: Router, request_id: int, body: ResumeMemoryBody) -> Json:
    request = pb.ResumeMemoryRequest(worker=body.worker, tags=body.tags)
    return describe_outcomes((await router.admin.control.ResumeMemory(request)).workers)


CONTROL_ROUTES = {
    "/admin/pause": admin_route(PauseBody, _pause),
    "/admin/resume": admin_route(WorkersBody, _resume),
    "/admin/release_memory": admin_route(ReleaseBody, _release_memory),
    "/admin/resume_memory": admin_route(ResumeMemoryBody, _resume_memory),
}
