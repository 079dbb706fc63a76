"""Choosing the device and the backend for a worker."""

import logging
import os
import platform
import shutil
import sysconfig
from pathlib import Path

import torch

from ..core.utils.errors import SetupError
from ..core.utils.gpus import OLDEST_CAPABILITY, visible_gpus
from .cpu.backend import CpuKernels
from .cpu.native import usable_instruction_sets
from .interface import Kernels
from .memory import CPU
from .reference import ReferenceKernels

logger = logging.getLogger(__name__)

# Raise this whenever a kernel's rounding changes, so that KV stored before is not reused.
ARITHMETIC_VERSION = 4

HOW_TO_BUILD = (
    "Install a C++17 compiler (`apt install g++`, or `xcode-select --install` on a Mac) and "
    "install splitserve again (`make clean run` in a checkout)."
)


def select_kernels(
    name: str, num_threads: int, device_name: str = "cpu", is_deterministic: bool = False
) -> Kernels:
    """The backend that the `kernels` and `device` settings name. `auto` is the fastest here."""
    if name.startswith("cpu-") and device_name == "cuda":
        raise SetupError(f"kernels: {name} cannot run on device: cuda.")
    device = _select_device("cpu" if name.startswith("cpu-") else device_name)
    if name == "auto":
        name = _best_on_cpu() if device == CPU else "triton"
    # Only the reference computes with torch's threads. They would spin beside ours.
    torch.set_num_threads(num_threads if name == "reference" else 1)
    if name == "triton":
        return _triton(device, is_deterministic)
    if name != "reference":
        return _native(name, num_threads)
    if is_deterministic:
        raise SetupError("deterministic: true needs the native or Triton kernels, not reference.")
    return ReferenceKernels(device)


def describe_arithmetic(kernels: Kernels) -> str:
    """A description that differs between two backends whenever the bits of their KV could."""
    # Torch computes every backend's rotation table, and portable vectors round by architecture.
    parts = [kernels.name, f"v{ARITHMETIC_VERSION}", f"torch {torch.__version__}"]
    parts += [platform.machine(), torch.backends.cpu.get_cpu_capability()]
    if kernels.name == "triton":
        import triton

        is_invariant = getattr(kernels, "is_batch_invariant", False)
        parts += [f"triton {triton.__version__}", f"invariant={is_invariant}"]
    if kernels.device.type == "cuda":
        parts.append(torch.cuda.get_device_name(kernels.device))
    return ", ".join(parts)


def why_no_gpu() -> str | None:
    if not torch.cuda.is_available():
        if not visible_gpus():
            return "no NVIDIA GPU is visible"
        if torch.version.cuda is None:
            return "this torch was built without CUDA. Install one that has it (`make clean run`)"
        return f"torch cannot use the GPU. Check that its driver supports CUDA {torch.version.cuda}"
    if torch.cuda.get_device_capability() < (OLDEST_CAPABILITY, 0):
        return f"the {torch.cuda.get_device_name()} is older than compute capability 8.0 (Ampere)"
    return None


def _select_device(name: str) -> torch.device:
    if name == "cpu":
        return CPU
    problem = why_no_gpu()
    if problem is None:
        return torch.device("cuda", 0)  # every thread's default. CUDA_VISIBLE_DEVICES picks it.
    if name == "cuda":
        raise SetupError(f"device is cuda, but {problem}.")
    if visible_gpus():
        logger.warning("Using the CPU, because %s.", problem)
    return CPU


def _best_on_cpu() -> str:
    if usable := usable_instruction_sets():
        return f"cpu-{usable[-1]}"
    logger.warning(
        "The native CPU kernels were not built, so this worker is on the slow path, "
        "where answers can also vary with the batch. %s",
        HOW_TO_BUILD,
    )
    return "reference"


def _native(name: str, num_threads: int) -> Kernels:
    usable = [f"cpu-{instruction_set}" for instruction_set in usable_instruction_sets()]
    if name not in usable:
        choices = ", ".join(["auto", "reference", *usable])
        hint = "" if usable else f" {HOW_TO_BUILD}"
        raise SetupError(f"kernels: {name} cannot run here. Choose from {choices}.{hint}")
    return CpuKernels(name.removeprefix("cpu-"), num_threads)


def _triton(device: torch.device, is_deterministic: bool) -> Kernels:
    if device == CPU and os.environ.get("TRITON_INTERPRET") != "1":
        raise SetupError("kernels: triton needs a GPU or, for tests, TRITON_INTERPRET=1.")
    if device != CPU and not _can_build_extensions():
        raise SetupError(
            "Triton builds its launcher at run time, and needs a C compiler and Python's headers "
            "(`apt install gcc python3-dev`)."
        )
    try:
        from .cuda.backend import TritonKernels
    except ModuleNotFoundError as error:
        raise SetupError(f"The GPU kernels need {error.name}: pip install {error.name}") from None
    return TritonKernels(device, is_deterministic)


def _can_build_extensions() -> bool:
    has_compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return bool(has_compiler) and Path(sysconfig.get_path("include"), "Python.h").is_file()
