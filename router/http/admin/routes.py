"""The routes under `/admin`."""

from splitserve.v1.admin_pb2 import DrainRequest, FlushCacheRequest, SetRoleRequest

from ....core.config.roles import PROTO_ROLES
from ....core.config.settings import Role
from ...frontend.router import Router
from ..common.parsing import ClosedPart, Json
from .adapters import ADAPTER_ROUTES
from .cluster_info import describe_obstacle
from .common import WorkersBody, admin_route, describe_outcomes
from .control import CONTROL_ROUTES
from .weights import WEIGHT_ROUTES


class DrainBody(WorkersBody):
    exit: bool | None = None
    all: bool | None = None


class SetRoleBody(ClosedPart):
    worker: str
    role: Role
    is_lent: bool = False


async def _set_role(router: Router, request_id: int, body: SetRoleBody) -> Json:
    request = SetRoleRequest(worker=body.worker, role=PROTO_ROLES[body.role], is_lent=body.is_lent)
    return describe_outcomes((await router.admin.roles.SetRole(request)).workers)


async def _drain(router: Router, request_id: int, body: DrainBody) -> Json:
    response = await router.admin.Drain(DrainRequest(**body.given("worker", "exit", "all")))
    return describe_outcomes(response.workers)


async def _flush_cache(router: Router, request_id: int, body: WorkersBody) -> Json:
    response = await router.admin.FlushCache(FlushCacheRequest(**body.given("worker")))
    return describe_outcomes(response.workers)


async def _check_pulls(router: Router, request_id: int, body: ClosedPart) -> Json:
    pairs = [
        {
            "owner": {"id": check.source.info.id or None, "address": check.source.address},
            "reader": {
                "id": check.destination.info.id or None,
                "address": check.destination.address,
            },
            "transport": check.transport or None,
            "reason": check.reason or None,
            "size_bytes": check.size_bytes,
            "duration_s": check.duration_s,
            "problem": check.problem or None,
            "host_staging": describe_obstacle(check.host_staging),
        }
        for check in await router.admin.pulls.check_all()
    ]
    return {"ok": all(pair["problem"] is None for pair in pairs), "pairs": pairs}


ADMIN_ROUTES = {
    "/admin/drain": admin_route(DrainBody, _drain),
    "/admin/set_role": admin_route(SetRoleBody, _set_role),
    "/admin/flush_cache": admin_route(WorkersBody, _flush_cache),
    "/admin/check_pulls": admin_route(ClosedPart, _check_pulls),
    **ADAPTER_ROUTES,
    **CONTROL_ROUTES,
    **WEIGHT_ROUTES,
}
