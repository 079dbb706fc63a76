"""`/iteration_stats`."""

from contextlib import aclosing

from fastapi import Request, Response

from splitserve.v1.stats_pb2 import WatchIterationStatsRequest

from ....core.protocol.watch_calls import MAX_KEPT_STEPS, check_watch, describe_steps
from ....core.utils.errors import invalid
from ...frontend.router import Router
from ..common.writing import write_aside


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
    data = await write_aside(lambda: [step for r in responses for step in describe_steps(r)])
    return Response(data, media_type="application/json")
