"""Long-lived memory. The host's is on huge pages, which spare a read most of its TLB misses."""

import contextlib
import mmap
from collections.abc import Iterator

import torch
from torch import Tensor

from ..core.utils.errors import SetupError

CPU = torch.device("cpu")

_HUGE_PAGE_BYTES = 2 << 20
_CACHE_LINE_BYTES = 64
_ARENA_CHUNK_BYTES = 64 << 20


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
def if_gpu_is_full(doing: str, mend: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # only torch's own allocator has a type for it
        if not any(words in str(error) for words in ("out of memory", "ALLOC_FAILED")):
            raise
        raise SetupError(f"The GPU ran out of memory while {doing}. {mend}") from None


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
