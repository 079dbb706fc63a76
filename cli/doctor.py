"""`splitserve doctor`."""

import logging
import platform
from importlib.metadata import version

import torch

from ..core.utils import machine
from ..core.utils.gpus import visible_gpus
from ..entrypoints.worker.trial_pull import run_trial_pulls
from ..kernels.selection import HOW_TO_BUILD, select_kernels, why_no_gpu
from ..kvtransfer.obstacles import wrong_build
from .fleet_doctor import hint_for_staging

_HINTS = {
    "NIXL": (
        "Workers will use a slower backend. For NIXL they need Linux, UCX_TLS unset or including "
        "cma, and leave to read each other's memory (in a container, the SYS_PTRACE capability)."
    ),
    "UCXX": (
        "Across TCP networks, workers will use GRPC. For UCXX they need Linux, the ucxx extra, and "
        "UCX_TLS unset or including tcp."
    ),
}


def run_doctor() -> bool:
    """Returns whether this machine can serve."""
    logging.getLogger("splitserve").setLevel(logging.ERROR)
    python = f"Python {platform.python_version()}, torch {version('torch')}"
    _report("software", f"splitserve {version('splitserve')}, {python}")
    memory = f"{machine.memory_bytes() / 2**30:.1f} GiB of memory"
    host = f"cpu ({platform.machine()}), {machine.num_cores()} cores, {memory}"
    if (problem := why_no_gpu()) is None:
        gpu = torch.cuda.get_device_properties(0)
        card = f"{gpu.name}, {gpu.total_memory / 2**30:.1f} GiB"
        _report("device", f"cuda, {torch.cuda.device_count()} visible ({card}); {host}")
    else:
        _report("device", host, f"The GPU is unused, because {problem}." if visible_gpus() else "")
    if (name := select_kernels("auto", 1, "auto").name) == "reference":
        _report("kernels", "reference, the slow path", HOW_TO_BUILD)
    else:
        _report("kernels", name)
    if (mismatch := wrong_build()) is not None:
        _report("builds", mismatch.cause, mismatch.mend)

    trials = run_trial_pulls()
    for trial in trials:
        if (why := trial.host_staging) is not None:
            _report(trial.backend, trial.problem, hint_for_staging(why.cause, why.mend))
        elif trial.problem:
            _report(trial.backend, trial.problem, _HINTS.get(trial.backend, ""))
        else:
            size, speed = trial.size_bytes / 1e6, trial.size_bytes / trial.duration_s / 1e9
            _report(
                trial.backend, f"pulled {size:.0f} MB between two processes at {speed:.1f} GB/s"
            )
    return not all(trial.problem for trial in trials)


def _report(subject: str, finding: str, hint: str = "") -> None:
    print(f"{subject:<10}{finding}", flush=True)
    if hint:
        print(f"{'':<10}-> {hint}")
