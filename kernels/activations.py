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
    """Lends out float32 matrices, and takes each back once no tensor or view uses it."""

    def __init__(self, keeps_outgrown: bool = False) -> None:
        self._spare: dict[int, list[NDArray[np.float32]]] = defaultdict(list)  # by width
        self._kept: list[NDArray[np.float32]] | None = [] if keeps_outgrown else None

    def empty(self, num_rows: int, width: int) -> Tensor:
        spare, size = self._spare[width], num_rows * width
        memory = spare.pop() if spare else None
        if memory is None or len(memory) < size:
            memory = np.empty(size + _CACHE_LINE_FLOATS, np.float32)
            memory = memory[-memory.ctypes.data // memory.itemsize % _CACHE_LINE_FLOATS :]
            if self._kept is not None:
                self._kept.append(memory)
        loan = memory[:size].reshape(num_rows, width)
        weakref.finalize(loan, spare.append, memory)
        return torch.from_numpy(loan)
