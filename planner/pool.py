"""Runs a search's simulations on several cores, and tells how many have ended."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import TypeVar

from ..core.utils import machine
from ..loadtest.load.workload import Workload

T = TypeVar("T")

Progress = Callable[[str, int, int], object]
"""Called with a stage's name, how many of its parts are done, and how many it has."""

# A workload with less of both is simulated sooner than a process starts.
_LEAST_REQUESTS, _LEAST_OUTPUT_TOKENS = 500, 100_000
_MOST_PROCESSES = 6


@dataclass(frozen=True)
class Pool:
    executor: Executor
    progress: Progress

    def run(self, stage: str, jobs: Sequence[Callable[[], T]]) -> list[T]:
        """Returns their results in order. They may have run in other processes."""
        self.progress(stage, 0, len(jobs))
        futures = list(map(self.executor.submit, jobs))
        for count, _ in enumerate(as_completed(futures), start=1):
            self.progress(stage, count, len(jobs))
        return [future.result() for future in futures]


@contextlib.contextmanager
def open_pool(workload: Workload, progress: Progress) -> Iterator[Pool]:
    count = min(machine.num_cores(), _MOST_PROCESSES)
    num_tokens = sum(spec.max_tokens for spec in workload.requests)
    if count == 1 or (len(workload) < _LEAST_REQUESTS and num_tokens < _LEAST_OUTPUT_TOKENS):
        executor = ThreadPoolExecutor(1)
    else:
        executor = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _prepare)
    try:
        yield Pool(executor, progress)
    finally:
        executor.shutdown(cancel_futures=True)


def _prepare() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it with no traceback
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
