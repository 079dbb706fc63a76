"""How many cores and how much memory this process may use, inside a container too."""

import contextlib
import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_CPUS = Path("/sys/devices/system/cpu")


def num_cores() -> int:
    """Physical cores: a second thread on a core adds nothing to a matrix product."""
    counts = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if cpus := usable_cpus():
        counts.append(len(cpus))
    with contextlib.suppress(OSError, ValueError):  # no cgroup, or no limit ("max")
        quota, period = (_CGROUP / "cpu.max").read_text().split()
        counts.append(int(quota) // int(period))
    return max(1, min(counts))


def usable_cpus() -> list[int]:
    """The CPUs that a thread can be pinned to. Empty except on Linux."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def own_cores() -> list[int]:
    """One CPU for each usable core. Empty under a cgroup quota, where the cores are shared."""
    by_core: dict[str, int] = {}
    with contextlib.suppress(OSError):
        for cpu in usable_cpus():
            siblings = _CPUS / f"cpu{cpu}/topology/thread_siblings_list"
            by_core.setdefault(siblings.read_text(), cpu)
    cores = list(by_core.values())
    return cores if len(cores) == num_cores() and max(cores) < 1024 else []


def memory_bytes() -> int:
    total = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):
        return min(total, int((_CGROUP / "memory.max").read_text()))
    return total


def available_bytes() -> int:
    """What is free, or holds only pages of files that the system can drop."""
    available = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError, KeyError):
        limit, used = (int((_CGROUP / f"memory.{name}").read_text()) for name in ("max", "current"))
        stat = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return min(available, limit - used + int(stat["active_file"]) + int(stat["inactive_file"]))
    return available
