"""The routes that show how the fleet is doing."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from fastapi import APIRouter, Response

from ....core.observability.exposition import CONTENT_TYPE
from ...frontend.metrics import scrape_workers, write_fleet_metrics
from ...frontend.probe import probe_fleet
from ...frontend.router import Router
from ..common.parsing import Json

T = TypeVar("T")


def monitoring_routes(router: Router) -> APIRouter:
    routes = APIRouter()
    scrape = _one_at_a_time(lambda: scrape_workers(router.registry))
    probe = _one_at_a_time(lambda: probe_fleet(router))

    @routes.get("/metrics")
    async def metrics() -> Response:
        return Response(await write_fleet_metrics(router, scrape), media_type=CONTENT_TYPE)

    @routes.get("/perf_metrics")
    async def perf_metrics(limit: str | None = None) -> Response:
        return Response(await router.monitor.recent.to_json(limit), media_type="application/json")

    @routes.get("/health_generate")
    async def health_generate() -> Json:
        path, names = await probe(), ("context_server", "generation_server", "transport")
        return {"status": "ok"} | {name: getattr(path, name) for name in names}

    return routes


def _one_at_a_time(work: Callable[[], Coroutine[Any, Any, T]]) -> Callable[[], Awaitable[T]]:
    """Callers that come while it runs share its outcome, so that many cost the fleet no more."""
    task: asyncio.Task[T] | None = None

    def join() -> Awaitable[T]:
        nonlocal task
        if task is None or task.done():
            task = asyncio.create_task(work())
        return asyncio.shield(task)

    return join
