"""`splitserve doctor`."""

import logging
import platform
import shutil
from importlib.metadata import version

from ..core import machine
from ..kernels.native import usable_instruction_sets
from ..kernels.selection import HOW_TO_BUILD
from ..worker.trial_pull import run_trial_pulls

_MEND_NIXL = (
    "Workers will use GRPC. For NIXL they need Linux, UCX_TLS unset or including cma, and leave "
    "to read each other's memory (in a container, the SYS_PTRACE capability)."
)


def run_doctor() -> bool:
    """Returns whether this machine can serve."""
    logging.getLogger("splitserve").setLevel(logging.ERROR)
    python = f"Python {platform.python_version()}, torch {version('torch')}"
    _report("software", f"splitserve {version('splitserve')}, {python}")
    memory = f"{machine.memory_bytes() / 2**30:.1f} GiB of memory"
    unused_gpu = "There is a GPU, but only the CPU is supported so far." * bool(
        shutil.which("nvidia-smi")
    )
    _report(
        "device", f"cpu ({platform.machine()}), {machine.num_cores()} cores, {memory}", unused_gpu
    )
    if usable := usable_instruction_sets():
        _report("kernels", f"cpu-{usable[-1]}")
    else:
        _report("kernels", "reference, the slow path", HOW_TO_BUILD)

    trials = run_trial_pulls()
    for trial in trials:
        if trial.problem:
            _report(trial.backend, trial.problem, _MEND_NIXL if trial.backend == "NIXL" else "")
        else:
            speed = f"{trial.size_bytes / trial.duration_s / 1e9:.1f} GB/s"
            _report(
                trial.backend,
                f"pulled {trial.size_bytes / 1e6:.0f} MB between two processes at {speed}",
            )
    return not all(trial.problem for trial in trials)


def _report(subject: str, finding: str, mend: str = "") -> None:
    print(f"{subject:<10}{finding}", flush=True)
    if mend:
        print(f"{'':<10}-> {mend}")
