"""Moving a worker to another fleet. The worker keeps its role, so every router follows."""

from grpc import StatusCode

from splitserve.v1 import admin_pb2 as pb

from ...core.config.limits import Limits, limits_of
from ...core.config.roles import check_role, effective_role
from ...core.config.settings import Role
from ...core.utils.async_utils import until
from ...core.utils.errors import RequestError
from ..registry.remote_worker import RemoteWorker
from .fan_out import REPORT_S, FanOut, failure_of


async def assign_role(
    fan_out: FanOut, worker: RemoteWorker, request: pb.SetRoleRequest
) -> pb.WorkerOutcome:
    """Returns once this router sends it the requests of its new role."""
    role = check_role(request)
    duty = effective_role(role, request.is_lent)
    for each in (role, duty) if worker.is_connected else ():
        if problem := why_unfit(worker, each, fan_out.registry.limits()):
            return failure_of(worker, RequestError(StatusCode.FAILED_PRECONDITION, problem))
    outcome = await fan_out.call_one(worker, "SetRole", request)
    if not outcome.HasField("error"):
        await until(lambda: (worker.role, worker.duty) == (role, duty), REPORT_S)
    return outcome


def why_unfit(worker: RemoteWorker, role: Role, limits: Limits) -> str:
    """Empty if it can take, in that role, every request that the fleet accepts."""
    if worker.role == "encoder":
        return "It is an encoder server, which has no pool to speak of."
    own = limits_of((worker.info, role))
    longest_prompt = min(limits.max_prompt_len, limits.max_seq_len)
    if role != "generation" and own.max_prompt_len < longest_prompt:
        has = f"prompts of {own.max_prompt_len} tokens, and the fleet takes {longest_prompt}"
    elif own.max_seq_len < limits.max_seq_len:
        has = f"sequences of {own.max_seq_len} tokens, and the fleet takes {limits.max_seq_len}"
    else:
        return ""
    return f"As a {role} server it would take only {has}. Give both fleets the same settings."
