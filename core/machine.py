"""How many cores and how much memory this process may use, inside a container too."""

import contextlib
import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def num_cores() -> int:
    """Physical cores: a second thread on a core adds nothing to a matrix product."""
    counts = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        counts.append(len(os.sched_getaffinity(0)))
    with contextlib.suppress(OSError, ValueError):  # no cgroup, or no limit ("max")
        quota, period = (_CGROUP / "cpu.max").read_text().split()
        counts.append(int(quota) // int(period))
    return max(1, min(counts))


def memory_bytes() -> int:
    total = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):
        return min(total, int((_CGROUP / "memory.max").read_text()))
    return total
