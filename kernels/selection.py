"""Choosing the backend for a worker."""

import logging

import torch

from ..core.errors import SetupError
from .cpu import CpuKernels
from .interface import Kernels
from .native import usable_instruction_sets
from .reference import ReferenceKernels

logger = logging.getLogger(__name__)

HOW_TO_BUILD = (
    "Install a C++17 compiler (`apt install g++`, or `xcode-select --install` on a Mac) and "
    "install splitserve again (`make clean run` in a checkout)."
)


def select_kernels(name: str, num_threads: int) -> Kernels:
    """The backend that the `kernels` setting names. `auto` is the fastest that runs here."""
    usable = [f"cpu-{instruction_set}" for instruction_set in usable_instruction_sets()]
    if name == "auto":
        name = usable[-1] if usable else "reference"
        if not usable:
            logger.warning(
                "The native CPU kernels were not built, so this worker is on the slow path, "
                "where answers can also vary with the batch. %s",
                HOW_TO_BUILD,
            )
    if name == "reference":
        torch.set_num_threads(num_threads)
        return ReferenceKernels()
    if name not in usable:
        choices = ", ".join(["auto", "reference", *usable])
        mend = "" if usable else f" {HOW_TO_BUILD}"
        raise SetupError(f"kernels: {name} cannot run here. Choose from {choices}.{mend}")
    torch.set_num_threads(1)  # torch's own threads would spin beside ours
    return CpuKernels(name.removeprefix("cpu-"), num_threads)
