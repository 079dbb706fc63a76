"""A recording of native calls: to the CPU what a CUDA graph is to a GPU.

Between two kernels, Python costs a small batch a sixth of its step. A tape plays in one call.
"""

import ctypes
import struct
from collections.abc import Callable

from .activations import Activations
from .native import SIGNATURES

_CALL_BYTES = 12 * 8  # `Call` in csrc/tape.h
_FORMATS = str.maketrans("pif", "Qqd")


class Tape:
    """Stands in for a library. It notes each call, and makes none until it is played."""

    def __init__(self, library: ctypes.CDLL, inputs: object) -> None:
        self._library = library
        self._inputs = inputs  # the calls hold only addresses, so this keeps the memory alive
        self._calls = b""
        self.empty = Activations(keeps_outgrown=True).empty

    def __getattr__(self, name: str) -> Callable[..., None]:
        player = ctypes.cast(self._library[f"play_{name}"], ctypes.c_void_p).value

        def note(*arguments: float | None) -> None:
            words = (0 if argument is None else argument for argument in arguments)
            call = struct.pack(f"Q{SIGNATURES[name].translate(_FORMATS)}", player, *words)
            self._calls += call.ljust(_CALL_BYTES, b"\0")

        return note

    def play(self) -> None:
        self._library.play(self._calls, len(self._calls) // _CALL_BYTES)
