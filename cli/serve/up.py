"""`splitserve up`: this process is the router, and each worker is a child of it."""

import asyncio
import logging
import os
import secrets

from ...cluster.lending import share_core_table
from ...cluster.local import check_transports, count_workers
from ...cluster.process import WorkerProcess
from ...core.config.settings import Settings
from ...core.security.keys import read_key, variable_of
from ...core.utils.errors import SetupError
from ...core.utils.heap import without_collections
from ...distributed.hosts import spans_hosts
from ...entrypoints.router import RouterPorts, check_fleets, serve_router
from ...router.frontend.router import Router
from ...router.text.tokenizer import import_transformers
from ..common.log_output import relay_line
from ..common.progress import LoadProgress
from ..common.runtime import run_until_signal
from .banner import announce
from .gpu_memory import place_fleet
from .worker import checkpoint_for

logger = logging.getLogger(__name__)


def run_fleet(settings: Settings, insecure: bool) -> None:
    counts = count_workers(settings)
    check_fleets(counts)
    check_transports(settings, counts)
    if any(count and spans_hosts(settings.workers[role]) for role, count in counts.items()):
        raise SetupError("`up` starts all ranks on this machine. Remove ranks_per_host.")
    if any(fleet.lists_workers for fleet in settings.fleets.values()):
        logger.warning("`up` starts workers of its own on free ports, and does not use `urls`.")
    ports = RouterPorts(settings, insecure)
    if (read_key("API") or read_key("admin")) and not read_key("cluster"):
        os.environ[variable_of("cluster")] = secrets.token_urlsafe()  # or workers would be open
    workers = share_core_table(place_fleet(settings))
    for worker in workers:
        checkpoint_for(worker.settings)  # one download, and one message if it fails
    processes = [WorkerProcess(*worker, relay=relay_line) for worker in workers]
    fleets = dict(settings.fleets)
    for role, fleet in fleets.items():
        urls = tuple(process.address for process in processes if process.role == role)
        fleets[role] = fleet.model_copy(update={"urls": urls})
    router = Router(settings.model_copy(update={"fleets": fleets}), start_up_s=None)

    def connect(address: str) -> None:
        if worker := router.registry.at(address):
            worker.has_started.set()

    with LoadProgress() as progress:
        runs = [
            each.run(progress.add_worker(f"Loading the {each.role} server"), connect)
            for each in processes
        ]
        run_until_signal(
            serve_router(router, ports),
            _announce(router, ports, progress),
            *runs,
            _import_meanwhile(),
            drain=router.drain,
        )


async def _import_meanwhile() -> None:
    """After the workers have been started. On a thread it would race the loop's own imports."""
    with without_collections():
        import_transformers()


async def _announce(router: Router, ports: RouterPorts, progress: LoadProgress) -> None:
    registry, changed = router.registry, asyncio.Event()
    registry.watchers.append(changed.set)
    while not all(worker.is_ready for worker in registry.workers):
        await changed.wait()
        changed.clear()
    registry.watchers.remove(changed.set)
    progress.stop()

    model = registry.model
    announce(router.settings, model.name, model.usual_input, [(ports.url, ports.grpc_address)])
