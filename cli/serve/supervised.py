"""What a router that `up --ray` started says on its lifeline."""

import asyncio

from ...cluster.lifeline import Lifeline
from ...router.frontend.router import Router
from ...router.registry.remote_worker import RemoteWorker

_LOOK_S = 0.1  # `WorkerRegistry.watchers` would call at every step of every worker


async def report_workers(router: Router, lifeline: Lifeline) -> None:
    """Whenever they change, until cancelled."""
    lifeline.send(has_loaded=True)
    registry, last = router.registry, {}
    while True:
        workers = {worker.address: _sighting(worker) for worker in registry.workers}
        news = {"workers": workers, "is_ready": router.is_ready or router.is_holding_requests}
        if router.is_ready:
            news["model_name"] = registry.model.name
            news["usual_input"] = registry.model.usual_input
        if news != last:
            lifeline.send(**(last := news))
        await asyncio.sleep(_LOOK_S)


def _sighting(worker: RemoteWorker) -> tuple[object, ...]:
    is_updated = worker.info.cache_state.is_updated
    is_behind = worker.is_connected and (worker.is_outdated or worker.is_unrestored)
    seen = worker.role, worker.is_ready, worker.is_accepted, worker.problem, is_updated
    return *seen, is_behind, worker.is_catching_up
