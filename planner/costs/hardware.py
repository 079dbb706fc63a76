"""GPUs, by their makers' data sheets."""

from typing import NamedTuple

from ...core.utils.errors import SetupError

GPUS_PER_HOST = 8


class Gpu(NamedTuple):
    title: str
    memory_gb: float
    memory_gb_per_s: float
    tflops: float
    """The rate of 16-bit matrix products, without sparsity."""
    link_gb_per_s: float
    """The bandwidth to the other GPUs of its host, both ways together."""
    has_fp8: bool = True


GPUS = {
    "a100-sxm": Gpu("NVIDIA A100 SXM 80 GB", 80, 2039, 312, 600, has_fp8=False),
    "h100-pcie": Gpu("NVIDIA H100 PCIe", 80, 2000, 756, 128),
    "h100-sxm": Gpu("NVIDIA H100 SXM", 80, 3350, 989, 900),
    "h200-sxm": Gpu("NVIDIA H200 SXM", 141, 4800, 989, 900),
    "l4": Gpu("NVIDIA L4", 24, 300, 121, 64),
    "l40s": Gpu("NVIDIA L40S", 48, 864, 362, 64),
}


def find_gpu(name: str) -> Gpu:
    if name.lower() not in GPUS:
        raise SetupError(f"--hardware is {name!r}, but must be one of {', '.join(GPUS)}.")
    return GPUS[name.lower()]
