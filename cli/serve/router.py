"""`splitserve router`, and what a router that `up --ray` started reports to its supervisor."""

import asyncio
import logging

from ...cluster.supervisor import SupervisorChannel, fail
from ...core.config.settings import Settings
from ...core.utils.errors import SetupError
from ...entrypoints.router import RouterPorts, check_fleets, serve_router
from ...router.frontend.router import Router
from ...router.registry.remote_worker import RemoteWorker
from ..common.runtime import run_until_signal

logger = logging.getLogger(__name__)

_START_UP_S = 10  # workers that start together do not load equally fast
_POLL_INTERVAL_S = 0.1  # `WorkerRegistry.watchers` would call at every step of every worker


def run_router(settings: Settings, insecure: bool, supervisor: SupervisorChannel | None) -> None:
    try:
        for role, fleet in settings.fleets.items():
            if fleet.is_fixed and fleet.num_instances not in (None, len(fleet.urls)):
                counts = f"num_instances is {fleet.num_instances}, but urls has {len(fleet.urls)}"
                raise SetupError(f"In {role}_servers, {counts}.")
        check_fleets({role: fleet.lists_workers for role, fleet in settings.fleets.items()})
        ports = RouterPorts(settings, insecure)
        router = Router(settings, _START_UP_S)
        logger.info("The router is at %s, with gRPC at %s.", ports.url, ports.grpc_address)
        reports = [report_workers(router, supervisor)] if supervisor else []
        run_until_signal(serve_router(router, ports), *reports, drain=router.drain)
    except SetupError as error:
        fail(error, supervisor)


async def report_workers(router: Router, supervisor: SupervisorChannel) -> None:
    """Sends the workers' statuses whenever they change, until cancelled."""
    supervisor.send(has_loaded=True)
    registry, last = router.registry, {}
    while True:
        workers = {worker.address: _status_of(worker) for worker in registry.workers}
        message = {"workers": workers, "is_ready": router.is_ready or router.is_holding_requests}
        if router.is_ready:
            message["model_name"] = registry.model.name
            message["usual_input"] = registry.model.usual_input
        if message != last:
            supervisor.send(**(last := message))
        await asyncio.sleep(_POLL_INTERVAL_S)


def _status_of(worker: RemoteWorker) -> tuple[object, ...]:
    is_updated = worker.info.cache_state.is_updated
    is_behind = worker.is_connected and (worker.is_outdated or worker.is_unrestored)
    status = worker.role, worker.is_ready, worker.is_accepted, worker.problem, is_updated
    return *status, is_behind, worker.is_catching_up
