"""Taking a host pool's memory ahead of its use, since page faults can outlast a step or a pull."""

import ctypes
import sys
from collections.abc import Sequence

from torch import Tensor

from .blocks.pool import BlockPool

_PIECE_BYTES = 2 << 20  # a huge page
_MADV_POPULATE_WRITE = 23  # which changes no byte. Linux before 5.14 refuses it, and does no harm.


class Prefaulter:
    """A pool still takes memory as it fills: at most twice as much as it has ever used."""

    def __init__(self, pools: Sequence[BlockPool], memories: Sequence[Tensor]) -> None:
        """Each memory has a row for each of its pool's blocks, and starts on a page."""
        self._groups = list(zip(pools, memories, strict=True)) if sys.platform == "linux" else []
        self._ends = [0] * len(self._groups)

    def take_piece(self) -> bool:
        """Returns False if it is far enough ahead."""
        for index, (pool, memory) in enumerate(self._groups):
            used_bytes = memory[: pool.num_ever_used].nbytes
            start = max(self._ends[index], used_bytes - used_bytes % _PIECE_BYTES)
            if start < min(2 * used_bytes, memory.nbytes):
                self._ends[index] = end = min(start + _PIECE_BYTES, memory.nbytes)
                span = ctypes.c_void_p(memory.data_ptr() + start), ctypes.c_size_t(end - start)
                ctypes.CDLL(None).madvise(*span, _MADV_POPULATE_WRITE)
                return True
        return False
