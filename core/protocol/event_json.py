"""Cache events as plain data, the same over HTTP and in the Python client."""

from collections.abc import Iterator
from typing import Any

from splitserve.v1.cache_pb2 import WatchCacheResponse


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
