"""The routes under `/admin` for live settings and profiles."""

from typing import Any

from google.protobuf.message import DecodeError

from splitserve.v1.admin_pb2 import (
    GetInternalStateResponse,
    SetInternalStateResponse,
    WorkerOutcome,
)
from splitserve.v1.tuning_pb2 import (
    GetInternalStateRequest,
    SetInternalStateRequest,
    StartProfileRequest,
    StopProfileRequest,
)

from ....core.config.live_settings import from_struct, to_struct
from ....core.utils.errors import invalid
from ...frontend.router import Router
from ..common.parsing import Json, List, Uint32, Uint64
from .common import WorkersBody, admin_route, describe_outcomes, rpc_route


class SetBody(WorkersBody):
    settings: dict[str, Any] | None = None
    server_args: dict[str, Any] | None = None  # SGLang's name for them
    check_only: bool | None = None


class StartProfileBody(WorkersBody):
    output_dir: str | None = None
    start_step: Uint64 | None = None
    num_steps: Uint32 | None = None
    activities: List[str] | None = None
    profile_by_stage: bool | None = None
    with_stack: bool | None = None
    record_shapes: bool | None = None


async def _get(router: Router, request_id: int, body: WorkersBody) -> Json:
    request = GetInternalStateRequest(worker=body.worker)
    return _describe_state(await router.tuning.GetInternalState(request))


async def _set(router: Router, request_id: int, body: SetBody) -> Json:
    if body.settings is not None and body.server_args is not None:
        raise invalid("server_args", "is another name for settings. Give one of them.")
    request = SetInternalStateRequest(**body.given("worker", "check_only"))
    try:
        request.settings.MergeFrom(to_struct(body.settings or body.server_args or {}))
    except (DecodeError, OverflowError, ValueError):
        raise invalid("settings", "is nested too deeply, or has too large a number") from None
    return _describe_state(await router.tuning.SetInternalState(request))


def _describe_state(response: GetInternalStateResponse | SetInternalStateResponse) -> Json:
    reply = describe_outcomes(response.workers, lambda each: from_struct(each.internal_state))
    return reply | {"router": from_struct(response.router) or None}


def _files(outcome: WorkerOutcome) -> Json:
    return {"files": outcome.files[:]}


ROUTES = {
    "/admin/get_internal_state": admin_route(WorkersBody, _get),
    "/admin/set_internal_state": admin_route(SetBody, _set),
    "/admin/start_profile": rpc_route(
        StartProfileBody, StartProfileRequest, lambda r: r.tuning.StartProfile, _files
    ),
    "/admin/stop_profile": rpc_route(
        WorkersBody, StopProfileRequest, lambda r: r.tuning.StopProfile, _files
    ),
}
