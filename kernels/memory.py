"""Allocators. Long-lived host memory is on huge pages, which spare a read most TLB misses."""

import contextlib
import mmap
import weakref
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..core.utils.errors import SetupError

CPU = torch.device("cpu")

_HUGE_PAGE_BYTES = 2 << 20
_CACHE_LINE_BYTES = 64
_ARENA_CHUNK_BYTES = 64 << 20
_FREE_THE_GPU = "Use a smaller model, or free the GPU."


def allocate(size_bytes: int) -> Tensor:
    """Zeroed bytes on a huge-page boundary. Kernels may read a vector past their end."""
    padded = size_bytes + _HUGE_PAGE_BYTES + _CACHE_LINE_BYTES
    region = mmap.mmap(-1, padded, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # only Linux has them, and not always
        region.madvise(mmap.MADV_HUGEPAGE)
    memory = torch.frombuffer(region, dtype=torch.uint8)
    start = -memory.data_ptr() % _HUGE_PAGE_BYTES
    return memory[start : start + size_bytes]


def allocate_staging(size_bytes: int, device: torch.device) -> Tensor:
    """Host memory that `device` can read and write by itself."""
    if device.type == "cuda":
        return torch.empty(size_bytes, dtype=torch.uint8, pin_memory=True)
    return allocate(size_bytes)


@contextlib.contextmanager
def if_gpu_is_full(doing: str, hint: str = _FREE_THE_GPU) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # only torch's own allocator has a type for it
        if not any(words in str(error) for words in ("out of memory", "ALLOC_FAILED")):
            raise
        raise SetupError(f"The GPU ran out of memory while {doing}. {hint}") from None


class Arena:
    """Lays tensors end to end, so that small ones share huge pages."""

    def __init__(self) -> None:
        self._spare = torch.empty(0, dtype=torch.uint8)

    def copy(self, tensor: Tensor) -> Tensor:
        size_bytes = tensor.numel() * tensor.element_size()
        if size_bytes > len(self._spare):
            self._spare = allocate(max(size_bytes, _ARENA_CHUNK_BYTES))
        memory = self._spare[:size_bytes]
        self._spare = self._spare[size_bytes + -size_bytes % _CACHE_LINE_BYTES :]
        return memory.view(tensor.dtype).view(tensor.shape).copy_(tensor)


class Activations:
    """A pool of float32 matrices for the CPU. Each returns to it once no tensor or view uses it.

    Left to malloc, ever-changing sizes fragment the heap by a hundred megabytes, so heights are
    rounded up to a power of two. It frees nothing, since a graph may have the address.
    """

    def __init__(self) -> None:
        self._spare: dict[tuple[int, int], list[NDArray[np.float32]]] = defaultdict(list)

    def empty(self, num_rows: int, width: int) -> Tensor:
        height = 1 << (num_rows - 1).bit_length()
        spare = self._spare[height, width]
        memory = spare.pop() if spare else _aligned_floats(height * width)
        loan = memory[: num_rows * width].reshape(num_rows, width)
        weakref.finalize(loan, spare.append, memory)
        return torch.from_numpy(loan)


def _aligned_floats(size: int) -> NDArray[np.float32]:
    memory = np.empty(size + _CACHE_LINE_BYTES // 4, np.float32)
    return memory[-memory.ctypes.data % _CACHE_LINE_BYTES // 4 :]
