"""The state that fleet-wide admin calls have set. Servers converge by merging theirs."""

import time
from collections.abc import Mapping
from typing import Any

from splitserve.v1.worker_pb2 import FleetState, LoadedAdapter, WeightsVersion

from ..config.live_settings import from_value, to_struct

# The prefixes of `FleetState.changes`.
STOPS, SETTINGS, LOGGING = "stops/", "settings/", "logging/"
PAUSE = "pause"
"""A name under `STOPS`. The others there are the tags of released memory."""

_MAX_UNLOADED = 256
_NEVER = (0, b"")


def is_later(a: WeightsVersion, b: WeightsVersion) -> bool:
    """Two routers may have issued the same version number. The digests then break the tie."""
    return (a.number, a.weights_digest) > (b.number, b.weights_digest)


def next_stamp(state: FleetState) -> int:
    """A stamp above all earlier ones, even those from a server with a faster clock."""
    return max([time.time_ns(), *(change.stamp + 2 for change in state.changes.values())])


def make_changes(prefix: str, values: Mapping[str, Any], stamp: int) -> FleetState:
    state = FleetState()
    for name, value in to_struct(values).fields.items():
        state.changes[prefix + name].stamp = stamp
        state.changes[prefix + name].value.CopyFrom(value)
    return state


def values_under(prefix: str, state: FleetState) -> dict[str, Any]:
    return {
        name.removeprefix(prefix): from_value(change.value)
        for name, change in state.changes.items()
        if name.startswith(prefix)
    }


def updates_in(state: FleetState, known: FleetState) -> FleetState:
    updates = FleetState()
    if is_later(state.weights, known.weights):
        updates.weights.CopyFrom(state.weights)
    orders = {each.entry.name: _order(each) for each in known.adapters}
    unloaded = [_order(each) for each in known.adapters if not each.entry.digest]
    dropped_before = min(unloaded) if len(unloaded) == _MAX_UNLOADED else _NEVER
    for each in state.adapters:
        default = _NEVER if each.entry.digest else dropped_before
        if _order(each) > orders.get(each.entry.name, default):
            updates.adapters.append(each)
    for name, change in state.changes.items():
        if name not in known.changes or change.stamp > known.changes[name].stamp:
            updates.changes[name].CopyFrom(change)
    return updates


def merge(state: FleetState, other: FleetState) -> FleetState:
    """Copy into `state` whatever is newer in `other`, and return what was copied."""
    updates = updates_in(other, state)
    if updates.HasField("weights"):
        state.weights.CopyFrom(updates.weights)
    for name, change in updates.changes.items():
        state.changes[name].CopyFrom(change)
    if updates.adapters:
        by_name = {each.entry.name: each for each in (*state.adapters, *updates.adapters)}
        unloaded = sorted((each for each in by_name.values() if not each.entry.digest), key=_order)
        for each in unloaded[:-_MAX_UNLOADED]:
            del by_name[each.entry.name]
        merged = FleetState(adapters=[by_name[name] for name in sorted(by_name)])
        del state.adapters[:]
        state.MergeFrom(merged)
    return updates


def _order(adapter: LoadedAdapter) -> tuple[int, bytes]:
    return adapter.entry.version, adapter.entry.digest
