"""Timing the garbage collector, and returning freed memory to the operating system."""

import asyncio
import contextlib
import ctypes
import gc
import time
from collections.abc import Iterator

_SWEEP_BYTES = 64 << 20
_UNWIND_S = 0.05  # for the call's cancelled tasks to end
_REST_RATIO = 50  # so sweeps take at most 2 % of the time


def return_free_heap() -> None:
    """glibc would otherwise keep what has been freed."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """For work that makes many objects and no garbage, which collections would only slow down."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class MemoryReclaimer:
    """Runs the garbage collector after large calls have ended.

    A failed call's buffers stay in reference cycles, through its error's traceback. Python triggers
    a collection by the number of objects, whatever their size, and this by their bytes.
    """

    def __init__(self) -> None:
        self._size_bytes = 0
        self._next_sweep_time = 0.0
        self._is_due = False

    def add(self, size_bytes: int) -> None:
        """Call on the event loop when a call that held `size_bytes` ends."""
        self._size_bytes += size_bytes
        if self._size_bytes >= _SWEEP_BYTES and not self._is_due:
            self._is_due = True
            delay_s = max(_UNWIND_S, self._next_sweep_time - time.monotonic())
            asyncio.get_running_loop().call_later(delay_s, self._sweep)

    def _sweep(self) -> None:
        self._size_bytes, self._is_due, start = 0, False, time.monotonic()
        gc.collect()
        return_free_heap()
        self._next_sweep_time = start + _REST_RATIO * (time.monotonic() - start)
