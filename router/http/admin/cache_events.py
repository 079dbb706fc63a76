"""`/kv_cache_events`."""

import asyncio
from contextlib import aclosing

from splitserve.v1.cache_pb2 import WatchCacheRequest, WatchCacheResponse

from ....core.protocol.watch_calls import describe_events
from ...frontend.router import Router
from ..common.endpoint import Route
from ..common.parsing import ClosedPart, Uint64
from ..common.writing import in_pieces


class CacheEventsBody(ClosedPart):
    worker: str | None = None
    after: dict[str, Uint64] | None = None


async def _answer(router: Router, request_id: int, body: CacheEventsBody) -> bytes:
    request = WatchCacheRequest(worker=body.worker, after_event_ids=body.after, once=True)
    async with aclosing(router.watch_cache(request)) as stream:
        responses = [response async for response in stream]
    return await asyncio.to_thread(_write, responses)


def _write(responses: list[WatchCacheResponse]) -> bytes:
    """An event at a time, since a snapshot can have millions of hashes."""
    events = (event for response in responses for event in describe_events(response))
    return b"[%b]" % b",".join([in_pieces(event).encode() for event in events])


CACHE_EVENTS = Route(CacheEventsBody, _answer, lambda body: {}, default_body=b"{}")
