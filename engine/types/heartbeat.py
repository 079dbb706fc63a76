"""Telling an engine that is stuck from one whose step is merely long."""

import contextlib
import functools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

_GRACE_S_PER_TOKEN = 0.002  # a GPU shows no sign of life until its step has ended


@dataclass(slots=True)
class Heartbeat:
    """The engine's thread writes it, and any other may read it."""

    model_runs_on_cpu: bool = True
    num_beats: int = 0
    is_busy: bool = False
    is_in_model: bool = False
    num_tokens: int = 0  # in the steps under way
    cpu_clock: Callable[[], float] = time.process_time
    followers_cpu_s: float = 0.0  # what the threads that compute on other ranks have used

    def attach(self) -> None:
        """Call on the engine's thread."""
        if sys.platform == "linux":
            clock_id = time.pthread_getcpuclockid(threading.get_ident())
            self.cpu_clock = functools.partial(time.clock_gettime, clock_id)

    @contextlib.contextmanager
    def excused(self) -> Iterator[None]:
        """For long work on the engine's thread that is no step."""
        was_busy, self.is_busy = self.is_busy, False
        try:
            yield
        finally:
            self.is_busy = was_busy


class Watchdog:
    """Counts the time that it is told of, so a process that was suspended is not blamed for it."""

    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat
        self._signs = (0, 0.0)
        self._still_s = 0.0

    def check(self, elapsed_s: float) -> float:
        """For how long the engine has had work, and made no progress.

        The model's arithmetic always ends, so there any use of the CPU is progress. Elsewhere a
        busy CPU may be an endless loop.
        """
        heartbeat, (num_beats, cpu_s) = self._heartbeat, self._signs
        self._signs = (heartbeat.num_beats, heartbeat.cpu_clock() + heartbeat.followers_cpu_s)
        computes = heartbeat.is_in_model and heartbeat.model_runs_on_cpu and self._signs[1] > cpu_s
        is_moving = not heartbeat.is_busy or self._signs[0] != num_beats or computes
        self._still_s = 0.0 if is_moving else self._still_s + elapsed_s
        return max(0.0, self._still_s - _GRACE_S_PER_TOKEN * heartbeat.num_tokens)
