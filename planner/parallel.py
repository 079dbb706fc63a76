"""Running simulations on several cores."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor

from ..core.utils import machine

_LEAST_REQUESTS = 500  # fewer are simulated sooner than a process starts
_MOST_PROCESSES = 6


def make_executor(num_requests: int) -> Executor:
    count = min(machine.num_cores(), _MOST_PROCESSES)
    if count == 1 or num_requests < _LEAST_REQUESTS:
        return ThreadPoolExecutor(1)
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _prepare)


def _prepare() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it with no traceback
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
