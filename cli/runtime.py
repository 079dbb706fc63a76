"""What every command's process needs: logs, no telemetry, and a tidy end on a signal."""

import logging
import os
import signal
import sys
from collections.abc import Coroutine
from typing import Any

_ENVIRONMENT = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    "TOKENIZERS_PARALLELISM": "false",
    "GRPC_VERBOSITY": "ERROR",
    "GRPC_ENABLE_FORK_SUPPORT": "0",  # children exec at once
    "OPENBLAS_NUM_THREADS": "1",  # numpy does no arithmetic here
}


class _StderrHandler(logging.Handler):
    """Looks `sys.stderr` up for each line, so that lines go above a live progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        sys.stderr.write(self.format(record) + "\n")


def prepare_process() -> None:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    logging.basicConfig(
        format="%(asctime)s %(levelname)s %(message)s",
        datefmt="%H:%M:%S",
        handlers=[_StderrHandler()],
    )
    logging.getLogger("splitserve").setLevel(logging.INFO)


def run_until_signal(*services: Coroutine[Any, Any, None]) -> None:
    """Run until one of them fails, or SIGINT or SIGTERM comes. They are stopped in order."""
    import asyncio

    import uvloop

    async def run() -> None:
        stop = asyncio.Future[None]()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.cancel)
        tasks = [asyncio.create_task(service) for service in services]
        running, failure = {stop, *tasks}, None
        while not stop.done() and failure is None:
            done, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            failure = next(filter(None, (task.exception() for task in done - {stop})), None)
        for task in tasks:
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
        if failure is not None:
            raise failure

    uvloop.run(run())
