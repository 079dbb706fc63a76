"""The whole fleet's metrics: the router's own, and its workers' as they are at the scrape."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import get_args

import grpc

from splitserve.v1.metrics_pb2 import GetMetricsRequest

from ...core.observability.metrics import Source, counter, gauge, metrics_are_off, write_metrics
from ..registry.remote_worker import RemoteWorker, State
from ..registry.worker_registry import WorkerRegistry
from .router import Router

_ANSWER_S = 2.0  # well inside Prometheus's default timeout


async def scrape_workers(registry: WorkerRegistry) -> list[Source]:
    return await asyncio.gather(*map(_scrape, registry.workers))


async def write_fleet_metrics(
    router: Router, scrape: Callable[[], Awaitable[list[Source]]]
) -> bytes:
    """Includes only the tenants that the caller may see."""
    if (meters := router.monitor.meters) is None:
        raise metrics_are_off()
    workers = await scrape()
    num_queued = sum(routed.worker is None for routed in router.routed_requests)
    requests = {"queued": num_queued, "dispatched": len(router.routed_requests) - num_queued}
    own = [
        *meters.collect("splitserve"),
        counter("splitserve_migrations_total", "Moves off a worker.", meters.num_migrations),
        gauge("splitserve_open_requests", "Requests that have not ended.", ("state", requests)),
        gauge("splitserve_ready", "Whether a request can be served.", router.is_ready),
        *router.tenant_meters.collect(router.routed_requests, meters.refusals_by_tenant),
    ]
    return await asyncio.to_thread(write_metrics, [({}, own), *workers])


async def _scrape(worker: RemoteWorker) -> Source:
    metrics = None
    if worker.is_connected and worker.stub:
        call = worker.stub.GetMetrics(GetMetricsRequest(), timeout=_ANSWER_S)
        if await call.code() == grpc.StatusCode.OK:  # it is cancelled if the worker goes down
            metrics = (await call).metrics
    states = {state: state == worker.state for state in get_args(State)}
    return {"role": worker.role, "address": worker.address}, [
        gauge("splitserve_worker_state", "1 for the state that it is in.", ("state", states)),
        gauge("splitserve_worker_scraped", "Whether it answered in time.", metrics is not None),
        *(metrics or ()),
    ]
