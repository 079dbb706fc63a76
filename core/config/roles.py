"""A worker's role, as `SetRole` and `WorkerInfo` have it."""

from splitserve.v1 import worker_pb2 as pb
from splitserve.v1.admin_pb2 import SetRoleRequest

from ..utils.errors import invalid
from .settings import Role

PROTO_ROLES: dict[Role, pb.WorkerRole] = {
    "context": pb.WORKER_ROLE_CONTEXT,
    "generation": pb.WORKER_ROLE_GENERATION,
    "mixed": pb.WORKER_ROLE_MIXED,
    "encoder": pb.WORKER_ROLE_ENCODER,
}
OTHER_PHASE: dict[Role, Role] = {"context": "generation", "generation": "context"}


def role_of(value: int) -> Role | None:
    return next((role for role, each in PROTO_ROLES.items() if each == value), None)


def effective_role(role: Role, is_lent: bool) -> Role:
    """The role whose work a worker does. A lent worker does the other phase's."""
    return OTHER_PHASE.get(role, role) if is_lent else role


def check_role(request: SetRoleRequest) -> Role:
    if (role := role_of(request.role)) is None or role == "encoder":
        raise invalid("role", "must be context, generation or mixed")
    if request.is_lent and role not in OTHER_PHASE:
        raise invalid("is_lent", "is not for a mixed worker, which has both phases already")
    return role
