"""Changing the fleet's state that a worker carries."""

from collections.abc import Iterable

from splitserve.v1.worker_pb2 import FleetState

from ...core.protocol.fleet_state import STOPS, make_changes, merge, values_under
from ..worker import Worker


def carry(worker: Worker, state: FleetState) -> None:
    if merge(worker.info.fleet_state, state).ListFields():
        worker.announce_info()


def leave_stops(worker: Worker, names: Iterable[str]) -> None:
    """It was resumed alone, so these hold for the whole fleet no more. The others stay as they are.

    The stamp is only just later, so that any router's next call wins.
    """
    state = worker.info.fleet_state
    stops = values_under(STOPS, state)
    for name in filter(stops.get, names):
        carry(worker, make_changes(STOPS, {name: None}, state.changes[STOPS + name].stamp + 1))
