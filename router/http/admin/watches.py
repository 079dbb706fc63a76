"""`/kv_cache_events` and `/iteration_stats`, which each return one batch of a gRPC watch."""

import asyncio
from contextlib import aclosing

from fastapi import Request, Response

from splitserve.v1.cache_pb2 import WatchCacheRequest, WatchCacheResponse
from splitserve.v1.stats_pb2 import WatchIterationStatsRequest

from ....core.protocol.watch_calls import (
    MAX_KEPT_STEPS,
    check_watch,
    describe_events,
    describe_steps,
)
from ....core.utils.errors import invalid
from ...frontend.router import Router
from ..common.endpoint import Route
from ..common.parsing import ClosedModel, Uint64
from ..common.writing import join_json_pieces, to_json_in_thread


class CacheEventsBody(ClosedModel):
    worker: str | None = None
    after: dict[str, Uint64] | None = None


async def _answer(router: Router, request_id: int, body: CacheEventsBody) -> bytes:
    request = WatchCacheRequest(worker=body.worker, after_event_ids=body.after, once=True)
    async with aclosing(router.watch_cache(request)) as stream:
        responses = [response async for response in stream]
    return await asyncio.to_thread(_write, responses)


def _write(responses: list[WatchCacheResponse]) -> bytes:
    """Serialize one event at a time, since a snapshot can have millions of hashes."""
    events = (event for response in responses for event in describe_events(response))
    return b"[%b]" % b",".join([join_json_pieces(event).encode() for event in events])


async def get_iteration_stats(router: Router, http: Request) -> Response:
    request = WatchIterationStatsRequest(once=True)
    for name, text in http.query_params.items():
        if name == "worker":
            request.worker = text
        elif name != "num_latest":
            raise invalid(name[:100], "is not a parameter. There are worker and num_latest.")
        elif text.isdecimal() and len(text) < 10:
            request.num_latest = int(text)
        else:
            raise invalid(name, f"is {text[:100]!r}, but must be from 0 to {MAX_KEPT_STEPS}")
    check_watch(request)
    async with aclosing(router.step_watches.watch(request)) as stream:
        responses = [response async for response in stream]
    responses.sort(key=lambda response: response.worker_id)
    data = await to_json_in_thread(lambda: [step for r in responses for step in describe_steps(r)])
    return Response(data, media_type="application/json")


ROUTES = {"/kv_cache_events": Route(CacheEventsBody, _answer, default_body=b"{}")}
