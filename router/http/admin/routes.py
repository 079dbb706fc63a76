"""The routes under `/admin` for pausing, draining, roles, memory, adapters, experts and logging."""

from typing import Literal

from splitserve.v1 import admin_pb2 as pb
from splitserve.v1.logging_pb2 import ConfigureLoggingRequest, LoggingState

from ....core.config.roles import PROTO_ROLES
from ....core.config.settings import Role
from ....core.utils.messages import to_dict
from ...frontend.router import Router
from ..common.parsing import Int32, Json, List
from .cluster_info import describe_obstacle
from .common import AdminBody, PauseBody, WorkersBody, admin_route, describe_outcomes, rpc_route


class ReleaseMemoryBody(PauseBody):
    tags: List[str] | None = None


class ResumeMemoryBody(WorkersBody):
    tags: List[str] | None = None


class DrainBody(WorkersBody):
    exit: bool | None = None
    all: bool | None = None


class SetRoleBody(AdminBody):
    worker: str
    role: Role
    is_lent: bool = False

    def to_fields(self) -> Json:
        return self.model_dump() | {"role": PROTO_ROLES[self.role]}


class UnloadLoraBody(AdminBody):
    lora_name: str


class LoadLoraBody(UnloadLoraBody):
    lora_path: str


class ExpertsBody(WorkersBody):
    action: Literal["start", "stop", "dump"] | None = None

    def to_fields(self) -> Json:
        return self.model_dump() | {"action": f"EXPERT_RECORDING_{(self.action or 'dump').upper()}"}


class LoggingBody(WorkersBody):
    log_level: str | None = None
    log_requests: bool | None = None
    log_requests_level: Int32 | None = None
    dump_requests_folder: str | None = None
    dump_requests_threshold: Int32 | None = None


async def _configure_logging(router: Router, request_id: int, body: LoggingBody) -> Json:
    request = ConfigureLoggingRequest(**body.to_fields())
    response = await router.logging.ConfigureLogging(request)
    outcomes = describe_outcomes(response.workers, lambda o: {"logging": _logging(o.logging)})
    return outcomes | {"router": _logging(response.router)}


def _logging(state: LoggingState) -> Json | None:
    """None for a server that was not asked, or did not answer."""
    if not state.ListFields():
        return None
    return {name: None if value == "" else value for name, value in to_dict(state).items()}


async def _check_pulls(router: Router, request_id: int, body: AdminBody) -> Json:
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


def _expert_loads(outcome: pb.WorkerOutcome) -> Json:
    return {
        "layers": [{"layer": x.layer, "num_tokens": x.num_tokens[:]} for x in outcome.expert_loads]
    }


ROUTES = {
    "/admin/pause": rpc_route(PauseBody, pb.PauseRequest, lambda r: r.admin.control.Pause),
    "/admin/resume": rpc_route(WorkersBody, pb.ResumeRequest, lambda r: r.admin.control.Resume),
    "/admin/release_memory": rpc_route(
        ReleaseMemoryBody, pb.ReleaseMemoryRequest, lambda r: r.admin.control.ReleaseMemory
    ),
    "/admin/resume_memory": rpc_route(
        ResumeMemoryBody, pb.ResumeMemoryRequest, lambda r: r.admin.control.ResumeMemory
    ),
    "/admin/drain": rpc_route(DrainBody, pb.DrainRequest, lambda r: r.admin.Drain),
    "/admin/set_role": rpc_route(SetRoleBody, pb.SetRoleRequest, lambda r: r.admin.roles.SetRole),
    "/admin/flush_cache": rpc_route(
        WorkersBody, pb.FlushCacheRequest, lambda r: r.admin.FlushCache
    ),
    "/admin/load_lora_adapter": rpc_route(
        LoadLoraBody, pb.LoadLoraAdapterRequest, lambda r: r.admin.adapters.LoadLoraAdapter
    ),
    "/admin/unload_lora_adapter": rpc_route(
        UnloadLoraBody, pb.UnloadLoraAdapterRequest, lambda r: r.admin.adapters.UnloadLoraAdapter
    ),
    "/admin/expert_distribution": rpc_route(
        ExpertsBody,
        pb.ExpertDistributionRequest,
        lambda r: r.admin.ExpertDistribution,
        _expert_loads,
    ),
    "/admin/configure_logging": admin_route(LoggingBody, _configure_logging),
    "/admin/check_pulls": admin_route(AdminBody, _check_pulls),
}
