"""Workers on one machine lend each other their idle cores.

They share a table in memory that names each core's user. A worker has a kernel thread on every
core, and one on another's core looks at the table before each task. Nothing is locked, so a worker
that dies or freezes holds nothing, and a race only makes two workers share a core for one step.
"""

import contextlib
import ctypes
import itertools
import json
import mmap
import os
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import psutil

from .local import Placement

VARIABLE = "SPLITSERVE_CORE_TABLE"

_TRUSTED_NS = 10**9  # after a step this long, its worker may be dead or frozen
_NOT_RUNNING = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE)


def deal_cores(owners: Sequence[int], busy: Sequence[int]) -> list[int]:
    """Each core's user. A busy worker keeps its own, and the others go to the busy in turn."""
    borrowers = itertools.cycle(busy)
    return [owner if owner in busy else next(borrowers, owner) for owner in owners]


def share_core_table(workers: Sequence[Placement]) -> list[Placement]:
    """Gives a new table to the workers that can lend. It lasts as long as this process."""
    lenders = [index for index, worker in enumerate(workers) if _can_lend(worker)]
    cores = [workers[index].settings.pinned_cores for index in lenders]
    all_cores = list(itertools.chain(*cores))
    if len(lenders) < 2 or len(set(all_cores)) < len(all_cores):
        return list(workers)
    descriptor = os.memfd_create("splitserve-cores")
    os.ftruncate(descriptor, ctypes.sizeof(_table_type(len(all_cores), len(lenders))))
    path, placed = f"/proc/{os.getpid()}/fd/{descriptor}", list(workers)
    for own_index, index in enumerate(lenders):
        environment = workers[index].environment | {VARIABLE: json.dumps([path, cores, own_index])}
        placed[index] = workers[index]._replace(environment=environment)
    return placed


def _can_lend(worker: Placement) -> bool:
    settings = worker.settings
    return settings.lend_cores and bool(settings.pinned_cores) and settings.layout.num_ranks == 1


def _table_type(num_cores: int, num_workers: int) -> type[ctypes.Structure]:
    class Table(ctypes.Structure):
        _fields_ = (
            ("users", ctypes.c_int64 * num_cores),
            ("pids", ctypes.c_int64 * num_workers),
            ("step_starts_ns", ctypes.c_int64 * num_workers),  # 0 while the worker is idle
            ("busy_ns", ctypes.c_int64 * num_workers),  # in all of its finished steps
        )

    return Table


class CoreLender:
    """One worker's view of the table."""

    def __init__(self, path: str, cores: Sequence[Sequence[int]], index: int) -> None:
        """`cores` are those of each worker, and this is worker `index`."""
        self.index = index
        self._cores = list(itertools.chain(*cores))
        self._owners = [owner for owner, own in enumerate(cores) for _ in own]
        with Path(path).open("r+b") as file:
            memory = mmap.mmap(file.fileno(), 0)
        self._table = _table_type(len(self._cores), len(cores)).from_buffer(memory)
        self._table.pids[index] = os.getpid()
        self._busy_threads = set[int]()
        self._lock = threading.Lock()
        self.set_busy(False)  # it may replace one that died in a step

    @classmethod
    def inherit(cls) -> Self | None:
        """None unless `up` has shared a table that this process may open."""
        with contextlib.suppress(KeyError, OSError):
            return cls(*json.loads(os.environ[VARIABLE]))
        return None

    def borrowable(self) -> dict[int, ctypes.c_int64]:
        """The other workers' cores, each with the word that holds its user's index."""
        words = enumerate(zip(self._cores, self._owners, strict=True))
        return {
            core: ctypes.c_int64.from_buffer(self._table.users, 8 * position)
            for position, (core, owner) in words
            if owner != self.index
        }

    def set_busy(self, is_busy: bool) -> None:
        """A thread that computes calls this before each step, and once it has no more."""
        with self._lock:
            change = self._busy_threads.add if is_busy else self._busy_threads.discard
            change(threading.get_ident())
            now_ns = time.monotonic_ns()
            if start_ns := self._table.step_starts_ns[self.index]:
                self._table.busy_ns[self.index] += now_ns - start_ns
            self._table.step_starts_ns[self.index] = now_ns if self._busy_threads else 0
            dealt = None
            while dealt != (busy := self._busy_workers(now_ns)):  # another may deal meanwhile
                if (users := deal_cores(self._owners, busy)) != self._table.users[:]:
                    self._table.users[:] = users
                dealt = busy

    def others_busy_s(self) -> float:
        """For how long the other workers have computed, each weighted by its share of the cores."""
        busy_ns = self._table.busy_ns
        return sum(busy_ns[o] for o in self._owners if o != self.index) / len(self._owners) / 1e9

    def are_all_idle(self) -> bool:
        return not self._busy_workers(time.monotonic_ns())

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        self.set_busy(True)
        try:
            yield
        finally:
            self.set_busy(False)

    def _busy_workers(self, now_ns: int) -> list[int]:
        return [
            index
            for index, start_ns in enumerate(self._table.step_starts_ns[:])
            if start_ns and (now_ns - start_ns < _TRUSTED_NS or _runs(self._table.pids[index]))
        ]


def _runs(pid: int) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() not in _NOT_RUNNING
    return False
