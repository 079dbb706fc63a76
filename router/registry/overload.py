"""Detects when the router has no time to write each token separately.

Most of a token's cost is waking its stream and writing to the socket. An overloaded router asks
its workers to coalesce tokens for `ROUND_MS`, so that each write carries several.
"""

import contextlib
import math
import time
from collections.abc import Callable
from pathlib import Path

ROUND_MS = 50
MIN_STREAMS = 64  # fewer never wait

_MAX_BUSY_SHARE = 0.7
_WINDOW_S = 0.2
# Coalescing lowers the share itself, so it must lapse to show whether it is still needed.
_OVERLOAD_S = 2.0


def busy_time() -> float:
    """Seconds that this thread has run or, where Linux tells, has waited for a core to run on."""
    waited_ns = 0
    with contextlib.suppress(OSError):
        waited_ns = int(Path("/proc/thread-self/schedstat").read_bytes().split()[1])
    return time.thread_time() + waited_ns / 1e9


class OverloadDetector:
    """Watches how much of its time the event loop has work to do."""

    def __init__(
        self,
        count_streams: Callable[[], int],
        clock: Callable[[], float] = time.monotonic,
        busy_clock: Callable[[], float] = busy_time,
    ) -> None:
        self._count_streams = count_streams
        self._clock = clock
        self._busy_clock = busy_clock
        self._window_start, self._busy_start = clock(), busy_clock()
        self._end = -math.inf

    def round_ms(self) -> int:
        """How long workers should hold tokens back for now: 0, unless the router is overloaded."""
        now = self._clock()
        if (window_s := now - self._window_start) >= _WINDOW_S:
            busy_now = self._busy_clock()
            if busy_now - self._busy_start > _MAX_BUSY_SHARE * window_s:
                self._end = now + _OVERLOAD_S
            self._window_start, self._busy_start = now, busy_now
        return ROUND_MS if now < self._end and self._count_streams() >= MIN_STREAMS else 0
