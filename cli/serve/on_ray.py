"""`splitserve up --ray`, `scale` and `roll`. Ray is imported once it is known to be there."""

import functools
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from ...cluster.local import check_transports, count_workers
from ...cluster.ray.connection import gather_secrets, joined
from ...core.config.settings import ROLES, Role, Settings
from ..common.log_output import relay_line
from ..common.options import RayOptions
from ..common.progress import LoadProgress
from ..common.runtime import run_until_signal
from .banner import announce

if TYPE_CHECKING:
    from ...cluster.ray.control import Command, ControlChannel, Sizes
    from ...cluster.ray.fleet import RayFleet

logger = logging.getLogger(__name__)


def run_ray_fleet(
    settings: Settings, options: RayOptions, num_routers: int, insecure: bool
) -> None:
    from ...router.frontend.access import check_closed

    _check(settings, counts := count_workers(settings))
    check_closed(settings.router, insecure)
    if any(fleet.lists_workers for fleet in settings.fleets.values()):
        logger.warning("`up` starts workers of its own, and does not use `urls` or `urls_file`.")
    settings, variables = _with_whole_paths(settings), gather_secrets(settings, insecure)
    router = settings.router.with_defaults(fleet_name=f"ray/{options.name}")
    settings = settings.model_copy(update={"router": router})
    with joined(options.address, options.timeout_s):
        from ...cluster.ray.control import ControlChannel
        from ...cluster.ray.fleet import RayFleet
        from ...cluster.ray.server import FleetOptions

        shared = FleetOptions(variables, str(Path.cwd()), relay_line, options.timeout_s, insecure)
        fleet, control = RayFleet(settings, counts, shared), ControlChannel(options.name)
        run_until_signal(_serve(fleet, control, settings, counts, num_routers), drain=fleet.drain)


def run_scale(options: RayOptions, asked: dict[str, int | None]) -> None:
    with joined(options.address, options.timeout_s):
        from ...cluster.ray.control import Command, send_command

        sizes = {name: count for name, count in asked.items() if count is not None}
        print(_describe(send_command(options.name, Command(sizes))))


def run_roll(options: RayOptions, model: str, revision: str | None) -> None:
    with joined(options.address, options.timeout_s):
        from ...cluster.ray.control import Command, send_command

        print(f"Rolling to {model}. The log of `up` shows each step.", flush=True)
        send_command(options.name, Command({}, _whole_path(model), revision))
        print(f"Every worker has started on {model}.")


async def _serve(
    fleet: "RayFleet",
    control: "ControlChannel",
    settings: Settings,
    counts: dict[Role, int],
    num_routers: int,
) -> None:
    try:
        with LoadProgress() as progress:
            await fleet.scale(counts, 1, progress.add_worker)
        # The others may have no state file, so they come once the workers have been restored.
        await fleet.scale(fleet.counts(), num_routers)
        first, addresses = fleet.routers[0], [(r.url, r.grpc_address) for r in fleet.routers]
        announce(settings.router, first.model_name, first.usual_input, addresses)
        await control.serve(functools.partial(_execute, fleet, settings))
    finally:
        await fleet.stop()


async def _execute(fleet: "RayFleet", settings: Settings, command: "Command") -> "Sizes":
    def sizes() -> "Sizes":
        return {**fleet.counts(), "routers": len(fleet.routers)}

    if command.model is not None:
        logger.info("Rolling to %s.", command.model)
        await fleet.roll(command.model, command.revision)
    if command.sizes:
        wanted = sizes() | command.sizes
        _check(settings, counts := {role: wanted[role] for role in ROLES})
        logger.info("Scaling to %s.", _describe(wanted))
        await fleet.scale(counts, wanted["routers"])
    return sizes()


def _check(settings: Settings, counts: dict[Role, int]) -> None:
    from ...entrypoints.router import check_fleets  # slow to import, and `scale` has no use for it

    check_fleets(counts)
    check_transports(settings, counts)


def _describe(sizes: "Sizes") -> str:
    return ", ".join(f"{name} {n}" for name, n in sizes.items() if n or name != "encoder")


def _with_whole_paths(settings: Settings) -> Settings:
    """The model keeps the name that it was given, also on a router that starts after a roll."""
    router, workers = settings.router, dict(settings.workers)
    for role, count in count_workers(settings).items():
        model, tokenizer = workers[role].model, workers[role].tokenizer
        paths = {"model": _whole_path(model)}
        paths |= {"tokenizer": _whole_path(tokenizer)} if tokenizer else {}
        workers[role] = workers[role].model_copy(update=paths)
        router = router.with_defaults(served_model_name=model) if count else router
    return settings.model_copy(update={"router": router, "workers": workers})


def _whole_path(model: str) -> str:
    """Makes a path absolute. A node that lacks `a/b` would download the model of that name."""
    path = Path(model).expanduser()
    return str(path.absolute()) if path.exists() else model
