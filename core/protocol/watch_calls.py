"""Iteration stats and cache events: checking a watch, and turning its responses into JSON."""

from collections.abc import Iterator
from typing import Any

from google.protobuf.message import Message

from splitserve.v1.cache_pb2 import WatchCacheResponse
from splitserve.v1.stats_pb2 import (
    RequestStage,
    WatchIterationStatsRequest,
    WatchIterationStatsResponse,
)

from ..utils.errors import invalid
from .checks import refuse_unknown_fields

MAX_KEPT_STEPS = 1024
_USUAL_NUM_LATEST = 100


def check_watch(request: WatchIterationStatsRequest) -> None:
    """And fill in its default."""
    refuse_unknown_fields(request, "request")
    if not request.HasField("num_latest"):
        request.num_latest = _USUAL_NUM_LATEST
    if request.num_latest > MAX_KEPT_STEPS:
        raise invalid("num_latest", f"is {request.num_latest}, and the limit is {MAX_KEPT_STEPS}")


def describe_steps(response: WatchIterationStatsResponse) -> Iterator[dict[str, Any]]:
    """As plain data, the same over HTTP and in the Python client."""
    for index, step in enumerate(response.iterations):
        num_missed = 0 if index else response.num_missed
        yield {"worker": response.worker_id, "num_missed": num_missed, **_describe(step)}


def _describe(message: Message) -> dict[str, Any]:
    """With every field, even one that is 0. protobuf's own JSON would write ids as strings."""
    data = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.is_repeated:
            value = [_describe(each) for each in value]
        elif field.has_presence and not message.HasField(field.name):
            value = None
        elif field.message_type:
            value = _describe(value)
        elif field.enum_type and value in RequestStage.values():
            value = RequestStage.Name(value).removeprefix("REQUEST_STAGE_").lower()
        data[field.name] = value
    return data


def describe_events(response: WatchCacheResponse) -> Iterator[dict[str, Any]]:
    """`data` has every field of its message, even one that is 0."""
    for event in response.events:
        if (kind := event.WhichOneof("data")) is None:  # from a newer worker
            continue
        message, data = getattr(event, kind), dict[str, Any](type=kind)
        for field in message.DESCRIPTOR.fields:
            value = getattr(message, field.name)
            data[field.name] = value[:] if field.is_repeated else value
        yield {
            "worker": response.worker_id,
            "event_id": event.event_id,
            "is_snapshot": event.is_snapshot,
            "data": data,
        }
