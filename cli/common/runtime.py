"""What every command's process needs: logs, no telemetry, and a clean exit on a signal."""

import os
import signal
from collections.abc import Callable, Coroutine, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import log_output

if TYPE_CHECKING:
    from ...core.config.settings import Role, Settings

_ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "TRANSFORMERS_VERBOSITY": "error",
    "TOKENIZERS_PARALLELISM": "false",
    "GRPC_VERBOSITY": "ERROR",
    "GRPC_ENABLE_FORK_SUPPORT": "0",  # children exec at once
    "OPENBLAS_NUM_THREADS": "1",  # numpy does no arithmetic here
}


def prepare_process() -> None:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    log_output.start_plain_logs()


def take_settings(
    files: Iterable[Path] | None,
    flags: dict[str, Any],
    sets: Iterable[str] | None,
    role: "Role | None" = None,
) -> "Settings":
    """Read the settings of a router, or of a worker in this role, and log as they say."""
    from ...core.config.loading import load_settings

    with log_output.holding_lines():
        settings = load_settings(files or (), flags, sets or ())
        own = settings.workers[role] if role else settings.router
        log_output.follow_settings(own, role or "router")
    return settings


def run_until_signal(
    main: Coroutine[Any, Any, None],
    *others: Coroutine[Any, Any, None],
    drain: Callable[[], Coroutine[Any, Any, None]],
) -> None:
    """Run until `main` ends, one of them fails, or a signal comes. They are stopped in order.

    The first SIGTERM runs `drain` before that. Ctrl-C, or a second SIGTERM, does not wait.
    """
    import asyncio

    import uvloop

    async def run() -> None:
        loop, stop = asyncio.get_running_loop(), asyncio.Future[None]()
        tasks = [asyncio.create_task(service) for service in (main, *others)]

        def drain_and_stop() -> None:
            loop.add_signal_handler(signal.SIGTERM, stop.cancel)
            tasks.append(asyncio.create_task(drain()))
            tasks[-1].add_done_callback(lambda task: stop.cancel())

        loop.add_signal_handler(signal.SIGINT, stop.cancel)
        loop.add_signal_handler(signal.SIGTERM, drain_and_stop)
        running, failure = {stop, *tasks}, None
        while not stop.done() and not tasks[0].done() and failure is None:
            done, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            failure = next(filter(None, (task.exception() for task in done - {stop})), None)
        for task in tasks:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
        if failure is not None:
            raise failure

    uvloop.run(run())
