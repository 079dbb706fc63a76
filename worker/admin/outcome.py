"""What every `Admin` call on a worker starts and ends with."""

from typing import Any

from splitserve.v1.admin_pb2 import WorkerOutcome

from ...core.protocol.admin import check_mode
from ...core.protocol.checks import refuse_unknown_fields
from ...core.utils.errors import RequestError
from ..worker import Worker


def check_call(worker: Worker, request: Any) -> None:
    refuse_unknown_fields(request, "request")
    if request.HasField("worker"):
        worker.check_name(request.worker)


def check_pausing_call(worker: Worker, request: Any) -> None:
    check_call(worker, request)
    check_mode(request.mode)


def outcome_of(worker: Worker, error: RequestError | None = None, **fields: Any) -> WorkerOutcome:
    """`error` is for a call that fell short. One that is not valid raises instead."""
    return WorkerOutcome(
        id=worker.info.id,
        address=worker.address,
        state=worker.health.state,
        error=error and error.to_proto(),
        weights_digest=worker.info.cache_state.weights_digest,
        **fields,
    )
