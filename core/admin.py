"""What the `Admin` services of a router and of a worker share."""

from splitserve.v1 import admin_pb2
from splitserve.v1.worker_pb2 import WorkerState

ADMIN = admin_pb2.DESCRIPTOR.services_by_name["Admin"]


def state_name(state: WorkerState) -> str:
    return WorkerState.Name(state).removeprefix("WORKER_STATE_").lower()
