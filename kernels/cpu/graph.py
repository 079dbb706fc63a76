"""The CPU's counterpart of a CUDA graph: native calls, captured and replayed with no Python.

Each kernel pushes the interpreter out of the cache, so Python is several times slower between two
of them than in one go. A graph pays even if it is replayed only once.
"""

import ctypes
import functools
import struct
from collections.abc import Callable

from .native import SIGNATURES

_CALL_BYTES = 20 * 8  # `Call` in csrc/graph.h
_FORMATS = str.maketrans("pif", "Qqd")


class CpuGraph:
    """Stands in for a library. It stores each call, and makes none until it is replayed."""

    def __init__(self, library: ctypes.CDLL, inputs: object) -> None:
        self._library = library
        self.inputs = [inputs]  # the calls hold only addresses, so this keeps the memory alive
        self._calls: list[bytes] = []

    def __getattr__(self, name: str) -> Callable[..., None]:
        pack = _packer(self._library, name)
        return lambda *arguments: self._calls.append(pack(*[word or 0 for word in arguments]))

    def replay(self) -> None:
        self._library.play(self._joined, len(self._calls))

    @functools.cached_property
    def _joined(self) -> bytes:
        return b"".join(self._calls)


@functools.cache
def _packer(library: ctypes.CDLL, name: str) -> Callable[..., bytes]:
    player = ctypes.cast(library[f"play_{name}"], ctypes.c_void_p).value
    words = f"Q{SIGNATURES[name].translate(_FORMATS)}"
    call = struct.Struct(f"{words}{_CALL_BYTES - 8 * len(words)}x")
    return functools.partial(call.pack, player)
