"""Launching Triton kernels, and the types and sizes that they share."""

import threading
from typing import TYPE_CHECKING, Any

import triton

# Whatever a kernel computes with: a pointer, a scalar or a tile. Triton allows only its own types.
if TYPE_CHECKING:
    Value = Any
    DType = Any
else:
    Value = triton.language.tensor
    DType = triton.language.constexpr

jit: Any = triton.jit  # its own type says that calling a device function never returns

# Transfers launch kernels beside the engine. Triton's compiler and interpreter take one at a time.
_lock = threading.Lock()


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    if all(grid):
        with _lock:
            kernel[grid](*arguments, **constants)


def padded(size: int, at_least: int = 1) -> int:
    """The length of a tile that holds `size` elements."""
    return max(at_least, 1 << (size - 1).bit_length())


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
