"""Allocators. Long-lived host memory is on huge pages, which spare a read most TLB misses."""

import contextlib
import ctypes
import logging
import mmap
import os
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..core.utils.errors import SetupError

logger = logging.getLogger(__name__)

CPU = torch.device("cpu")
CACHE_LINE_BYTES = 64

_HUGE_PAGE_BYTES = 2 << 20
_ARENA_CHUNK_BYTES = 64 << 20
_MLOCK_ONFAULT = 1
_MOVE_AND_KEEP_SOURCE = 7  # MREMAP_MAYMOVE, MREMAP_FIXED and MREMAP_DONTUNMAP
_FREE_THE_GPU = "Use a smaller model, or free the GPU."


def allocate(size_bytes: int) -> Tensor:
    """Zeroed bytes on a huge-page boundary. Kernels may read a vector past their end."""
    padded = size_bytes + _HUGE_PAGE_BYTES + CACHE_LINE_BYTES
    region = mmap.mmap(-1, padded, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory = torch.frombuffer(on_huge_pages(region), dtype=torch.uint8)
    start = -memory.data_ptr() % _HUGE_PAGE_BYTES
    return memory[start : start + size_bytes]


def on_huge_pages(region: mmap.mmap) -> mmap.mmap:
    """Call it before the first read. A file that was read in small pages stays in them."""
    with contextlib.suppress(AttributeError, OSError):  # only Linux has them, and not always
        region.madvise(mmap.MADV_HUGEPAGE)
    return region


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
        if tensor.nbytes > len(self._spare):
            self._spare = allocate(max(tensor.nbytes, _ARENA_CHUNK_BYTES))
        return self._take(tensor).copy_(tensor)

    def _take(self, like: Tensor) -> Tensor:
        memory = self._spare[: like.nbytes]
        self._spare = self._spare[like.nbytes + -like.nbytes % CACHE_LINE_BYTES :]
        return memory.view(like.dtype).view(like.shape)


class MappedArena(Arena):
    """A private mapping of a file that already holds each tensor that it will be given."""

    def __init__(self, region: mmap.mmap) -> None:
        self._spare = self._memory = torch.frombuffer(region, dtype=torch.uint8)
        self.is_locked = False

    def copy(self, tensor: Tensor) -> Tensor:
        return self._take(tensor)

    def keep_resident(self) -> None:
        """Read it in, and lock it if this process may. Unlocked, it is paged out while idle."""
        if sys.platform == "linux":
            span = ctypes.c_void_p(self._memory.data_ptr()), ctypes.c_size_t(len(self._memory))
            # A plain lock would copy each page.
            self.is_locked = ctypes.CDLL(None).mlock2(*span, _MLOCK_ONFAULT) == 0
        self._memory[:: mmap.PAGESIZE].sum()

    def __contains__(self, tensor: Tensor) -> bool:
        return 0 <= tensor.data_ptr() - self._memory.data_ptr() < len(self._memory)

    def detach(self) -> None:
        """Move it to memory of its own at the same addresses, even while it is being read.

        Writes would do that too, but a page at a time, and to small pages. So whatever this cannot
        move is left to them.
        """
        if sys.platform != "linux":
            return
        remap = ctypes.CDLL(None, use_errno=True).mremap
        remap.restype = ctypes.c_void_p
        remap.argtypes = ctypes.c_void_p, *[ctypes.c_size_t] * 2, ctypes.c_int, ctypes.c_void_p
        try:
            for part in self._memory.split(_ARENA_CHUNK_BYTES):
                own, size, place = allocate(len(part)).copy_(part), len(part), part.data_ptr()
                if remap(own.data_ptr(), size, size, _MOVE_AND_KEEP_SOURCE, place) != place:
                    raise OSError(f"mremap failed: {os.strerror(ctypes.get_errno())}")
        except OSError as error:  # the flags need Linux 5.7, and a sandbox may refuse them
            logger.warning("Updated weights will be on small pages, which is slower: %s.", error)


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
    memory = np.empty(size + CACHE_LINE_BYTES // 4, np.float32)
    return memory[-memory.ctypes.data % CACHE_LINE_BYTES // 4 :]
