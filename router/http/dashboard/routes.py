"""The routes that show how the fleet is doing: metrics, a generation probe and the page at `/`."""

import asyncio
import base64
import hashlib
from collections.abc import Awaitable, Callable, Coroutine
from importlib.resources import files
from typing import Any, TypeVar

from fastapi import APIRouter, Response
from starlette.requests import Request
from starlette.responses import HTMLResponse
from starlette.routing import Route

from ....core.observability.metrics import CONTENT_TYPE
from ...frontend.metrics import scrape_workers, write_fleet_metrics
from ...frontend.probe import probe_fleet
from ...frontend.router import Router
from ..common.parsing import Json

T = TypeVar("T")
# They become one module, so each may use the names of the others.
_SCRIPTS = ("dom", "api", "fleets", "plots", "requests", "prompt", "main")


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
    """Concurrent callers share one run of `work`, so that many cost the fleet no more than one."""
    task: asyncio.Task[T] | None = None

    def join() -> Awaitable[T]:
        nonlocal task
        if task is None or task.done():
            task = asyncio.create_task(work())
        return asyncio.shield(task)

    return join


def page_route() -> Route:
    def read(name: str) -> str:
        return (files("splitserve.router.http.dashboard") / "static" / name).read_text("utf-8")

    style, script = read("page.css"), "\n".join(read(f"{name}.js") for name in _SCRIPTS)
    html = read("page.html").replace("/* style */", style).replace("/* script */", script)
    policy = (
        "default-src 'none'",
        f"script-src {_hash(script)}",
        f"style-src {_hash(style)}",
        "connect-src 'self'",
        "img-src data:",
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
        "require-trusted-types-for 'script'",  # so no string can become markup, even by mistake
        "trusted-types 'none'",
    )
    headers = {
        "content-security-policy": "; ".join(policy),
        "x-content-type-options": "nosniff",
        "referrer-policy": "no-referrer",
        "cache-control": "no-cache",
    }

    async def show_page(request: Request) -> HTMLResponse:
        return HTMLResponse(html, headers=headers)

    return Route("/", show_page)


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
