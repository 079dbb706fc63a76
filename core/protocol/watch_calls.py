"""Iteration stats and cache events: checking a watch, and turning its responses into JSON."""

from collections.abc import Iterator
from typing import Any

from splitserve.v1.cache_pb2 import WatchCacheResponse
from splitserve.v1.stats_pb2 import (
    RequestStage,
    WatchIterationStatsRequest,
    WatchIterationStatsResponse,
)

from ..utils.errors import invalid
from ..utils.messages import to_dict
from .checks import refuse_unknown_fields

MAX_KEPT_STEPS = 1024
_DEFAULT_NUM_LATEST = 100
_STAGE_NAMES = {n: name.removeprefix("REQUEST_STAGE_").lower() for name, n in RequestStage.items()}


def check_watch(request: WatchIterationStatsRequest) -> None:
    """Validate the request, and fill in its default `num_latest`."""
    refuse_unknown_fields(request, "request")
    if not request.HasField("num_latest"):
        request.num_latest = _DEFAULT_NUM_LATEST
    if request.num_latest > MAX_KEPT_STEPS:
        raise invalid("num_latest", f"is {request.num_latest}, and the limit is {MAX_KEPT_STEPS}")


def describe_steps(response: WatchIterationStatsResponse) -> Iterator[dict[str, Any]]:
    """Iteration stats as plain data, the same over HTTP and in the Python client."""
    for index, step in enumerate(response.iterations):
        data = to_dict(step)
        for each in data["request_stats"]:
            each["stage"] = _STAGE_NAMES.get(each["stage"], each["stage"])
        num_missed = 0 if index else response.num_missed
        yield {"worker": response.worker_id, "num_missed": num_missed, **data}


def describe_events(response: WatchCacheResponse) -> Iterator[dict[str, Any]]:
    """Cache events as plain data, the same over HTTP and in the Python client."""
    for event in response.events:
        if (kind := event.WhichOneof("data")) is None:  # from a newer worker
            continue
        yield {
            "worker": response.worker_id,
            "event_id": event.event_id,
            "is_snapshot": event.is_snapshot,
            "data": {"type": kind} | to_dict(getattr(event, kind)),
        }
