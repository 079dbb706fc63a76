"""Which GPUs this process may use. It asks the CUDA driver, so it needs no torch."""

import contextlib
import ctypes
import importlib.util
import os
import runpy
from pathlib import Path
from typing import Any, NamedTuple

VARIABLE = "CUDA_VISIBLE_DEVICES"
OLDEST_CAPABILITY = 8  # the major version

_DRIVER = "libcuda.so.1"
_CAPABILITY_MAJOR = 75  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR


class Gpu(NamedTuple):
    name: str
    memory_bytes: int
    """Its total memory, used or not. 0 if the driver does not say."""
    is_usable: bool = True
    """Whether `device: auto` takes it: torch has CUDA, and the card and driver are new enough."""


def visible_gpus() -> list[str]:
    """The GPUs' names, as `CUDA_VISIBLE_DEVICES` gives them."""
    count = ctypes.c_int()
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        return []
    if driver.cuInit(0) != 0 or driver.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return []
    names = os.environ[VARIABLE].split(",") if VARIABLE in os.environ else range(count.value)
    return [str(name).strip() for name in names[: count.value]]


def describe_gpus() -> list[Gpu]:
    """The visible GPUs. This creates no CUDA context, so it takes none of their memory."""
    if not (names := visible_gpus()):
        return []
    driver, found = ctypes.CDLL(_DRIVER), []

    def ask(function: str, answer: Any, *arguments: int) -> int:
        """Call the driver. `answer` keeps its value if the call fails."""
        with contextlib.suppress(AttributeError):
            getattr(driver, function)(ctypes.byref(answer), *arguments)
        return answer.value

    needed = _torch_cuda_major()
    has_cuda = needed is not None and ask("cuDriverGetVersion", ctypes.c_int()) >= 1000 * needed
    for ordinal, name in enumerate(names):
        device = ask("cuDeviceGet", ctypes.c_int(ordinal), ordinal)
        capability = ask("cuDeviceGetAttribute", ctypes.c_int(), _CAPABILITY_MAJOR, device)
        memory_bytes = ask("cuDeviceTotalMem_v2", ctypes.c_size_t(), device)
        found.append(Gpu(name, memory_bytes, has_cuda and capability >= OLDEST_CAPABILITY))
    return found


def env_starting_at(names: list[str], index: int) -> dict[str, str]:
    """The environment of a process that computes on GPU `index`, and can pull KV from any."""
    return {VARIABLE: ",".join(names[index:] + names[:index])}


def _torch_cuda_major() -> int | None:
    """Read from torch's version.py, since importing torch takes seconds."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    version = runpy.run_path(str(Path(spec.origin).with_name("version.py")))["cuda"]
    return int(version.partition(".")[0]) if version else None
