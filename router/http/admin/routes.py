"""The routes under `/admin` other than those for weights."""

from typing import Any, Literal

from google.protobuf.message import DecodeError

from splitserve.v1 import admin_pb2 as pb
from splitserve.v1.logging_pb2 import LoggingState
from splitserve.v1.tuning_pb2 import SetInternalStateRequest

from ....core.config.live_settings import from_struct, to_struct
from ....core.config.roles import PROTO_ROLES
from ....core.config.settings import Role
from ....core.utils.errors import invalid
from ....core.utils.messages import fields_of
from ...frontend.router import Router
from ..common.endpoint import Route
from ..common.parsing import Int32, Json, List, Uint32, Uint64
from .cluster_info import describe_obstacle
from .common import AdminBody, PauseBody, WorkersBody, admin_route, describe_fields, rpc_route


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


class SettingsBody(WorkersBody):
    settings: dict[str, Any] | None = None
    server_args: dict[str, Any] | None = None  # SGLang's name for them
    check_only: bool | None = None

    def to_fields(self) -> Json:
        if self.settings is not None and self.server_args is not None:
            raise invalid("server_args", "is another name for settings. Give one of them.")
        request = SetInternalStateRequest(**self.given("worker", "check_only"))
        try:
            request.settings.MergeFrom(to_struct(self.settings or self.server_args or {}))
        except (DecodeError, OverflowError, ValueError):
            raise invalid("settings", "is nested too deeply, or has too large a number") from None
        return fields_of(request)


class StartProfileBody(WorkersBody):
    output_dir: str | None = None
    start_step: Uint64 | None = None
    num_steps: Uint32 | None = None
    activities: List[str] | None = None
    profile_by_stage: bool | None = None
    with_stack: bool | None = None
    record_shapes: bool | None = None


def _logging(state: LoggingState) -> Json | None:
    """None for a server that was not asked, or did not answer."""
    return describe_fields(state, *state.DESCRIPTOR.fields_by_name) if state.ListFields() else None


def _state_route(kind: type[AdminBody], method: str) -> Route[AdminBody]:
    return rpc_route(
        kind, method, lambda o: from_struct(o.internal_state), lambda own: from_struct(own) or None
    )


def _files(outcome: pb.WorkerOutcome) -> Json:
    return {"files": outcome.files[:]}


async def _check_pulls(router: Router, request_id: int, body: AdminBody) -> Json:
    pairs = [
        {
            "owner": {"id": c.source.info.id or None, "address": c.source.address},
            "reader": {"id": c.destination.info.id or None, "address": c.destination.address},
            **describe_fields(c, "transport", "reason", "size_bytes", "duration_s", "problem"),
            "host_staging": describe_obstacle(c.host_staging),
        }
        for c in await router.admin.pulls.check_all()
    ]
    return {"ok": all(pair["problem"] is None for pair in pairs), "pairs": pairs}


def _expert_loads(outcome: pb.WorkerOutcome) -> Json:
    return {
        "layers": [{"layer": x.layer, "num_tokens": x.num_tokens[:]} for x in outcome.expert_loads]
    }


ROUTES = {
    "/admin/pause": rpc_route(PauseBody, "Pause"),
    "/admin/resume": rpc_route(WorkersBody, "Resume"),
    "/admin/release_memory": rpc_route(ReleaseMemoryBody, "ReleaseMemory"),
    "/admin/resume_memory": rpc_route(ResumeMemoryBody, "ResumeMemory"),
    "/admin/drain": rpc_route(DrainBody, "Drain"),
    "/admin/set_role": rpc_route(SetRoleBody, "SetRole"),
    "/admin/flush_cache": rpc_route(WorkersBody, "FlushCache"),
    "/admin/load_lora_adapter": rpc_route(LoadLoraBody, "LoadLoraAdapter"),
    "/admin/unload_lora_adapter": rpc_route(UnloadLoraBody, "UnloadLoraAdapter"),
    "/admin/expert_distribution": rpc_route(ExpertsBody, "ExpertDistribution", _expert_loads),
    "/admin/get_internal_state": _state_route(WorkersBody, "GetInternalState"),
    "/admin/set_internal_state": _state_route(SettingsBody, "SetInternalState"),
    "/admin/start_profile": rpc_route(StartProfileBody, "StartProfile", _files),
    "/admin/stop_profile": rpc_route(WorkersBody, "StopProfile", _files),
    "/admin/configure_logging": rpc_route(
        LoggingBody, "ConfigureLogging", lambda o: {"logging": _logging(o.logging)}, _logging
    ),
    "/admin/check_pulls": admin_route(AdminBody, _check_pulls),
}
