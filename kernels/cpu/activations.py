"""Memory for the CPU's activations.

Left to malloc, tensors of ever-changing sizes fragment the heap by a hundred megabytes.
"""

import weakref
from collections import defaultdict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_CACHE_LINE_FLOATS = 16


class Activations:
    """Lends out float32 matrices, and takes each back once no tensor or view uses it.

    It frees none, since a tape may have its address. Heights are rounded up to a power of two, so
    there are few kinds.
    """

    def __init__(self) -> None:
        self._spare: dict[tuple[int, int], list[NDArray[np.float32]]] = defaultdict(list)

    def empty(self, num_rows: int, width: int) -> Tensor:
        height = 1 << (num_rows - 1).bit_length()
        spare = self._spare[height, width]
        memory = spare.pop() if spare else _allocate(height * width)
        loan = memory[: num_rows * width].reshape(num_rows, width)
        weakref.finalize(loan, spare.append, memory)
        return torch.from_numpy(loan)


def _allocate(size: int) -> NDArray[np.float32]:
    memory = np.empty(size + _CACHE_LINE_FLOATS, np.float32)
    return memory[-memory.ctypes.data // memory.itemsize % _CACHE_LINE_FLOATS :]
