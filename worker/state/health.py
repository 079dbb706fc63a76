"""A worker's state: whether its engine makes progress, and whether it is drained or paused."""

import asyncio
import logging
import time
from collections.abc import Callable

from splitserve.v1.worker_pb2 import (
    WORKER_STATE_DRAINING,
    WORKER_STATE_PAUSED,
    WORKER_STATE_READY,
    WORKER_STATE_SLEEPING,
    WORKER_STATE_STALLED,
    WorkerState,
)

from ...core.serving.channels import HEARTBEAT_MS
from ...core.utils.errors import SetupError
from ...engine.types.heartbeat import Heartbeat, Watchdog

logger = logging.getLogger(__name__)

_TICK_S = HEARTBEAT_MS / 1000
_NUM_TIMEOUTS_TO_EXIT = 12


class Health:
    def __init__(self, heartbeat: Heartbeat, freeze_timeout_s: float) -> None:
        self.is_draining = self.is_paused = self.is_sleeping = False
        self.watchers: set[Callable[[], None]] = set()
        """Called at every tick, and when a drain or a pause begins or ends."""
        self.was_accepted = asyncio.Event()
        """Set once any router has accepted the worker."""
        self._accepted_at: float | None = None
        self._is_stalled = False
        self._watchdog = Watchdog(heartbeat)
        self.freeze_timeout_s = freeze_timeout_s

    @property
    def state(self) -> WorkerState:
        if self._is_stalled:
            return WORKER_STATE_STALLED
        if self.is_paused:
            return WORKER_STATE_SLEEPING if self.is_sleeping else WORKER_STATE_PAUSED
        return WORKER_STATE_DRAINING if self.is_draining else WORKER_STATE_READY

    @property
    def accepted_s(self) -> float:
        return 0.0 if self._accepted_at is None else time.monotonic() - self._accepted_at

    def set_accepted(self) -> None:
        self._accepted_at = self._accepted_at or time.monotonic()
        self.was_accepted.set()

    def set_draining(self, is_draining: bool) -> None:
        if is_draining != self.is_draining:
            logger.info("Draining." if is_draining else "Back in service.")
        self.is_draining = is_draining
        self._notify()

    def set_paused(self, is_paused: bool) -> None:
        if is_paused != self.is_paused:
            logger.info("Pausing." if is_paused else "Resumed.")
        self.is_paused = is_paused
        self._notify()

    def set_sleeping(self, is_sleeping: bool) -> None:
        if is_sleeping != self.is_sleeping:
            logger.info("Memory is released." if is_sleeping else "All memory is back.")
        self.is_sleeping = is_sleeping
        self._notify()

    async def run(self) -> None:
        """Until cancelled. Raises if the engine stays stuck, so that a supervisor restarts it."""
        while True:
            await asyncio.sleep(_TICK_S)
            stalled_s = self._watchdog.check(_TICK_S)
            if stalled_s >= _NUM_TIMEOUTS_TO_EXIT * self.freeze_timeout_s:
                raise SetupError(f"The engine has made no progress for {stalled_s:.0f} s.")
            if (is_stalled := stalled_s >= self.freeze_timeout_s) != self._is_stalled:
                self._is_stalled = is_stalled
                logger.warning("The engine %s.", "is stalled" if is_stalled else "has recovered")
            self._notify()

    def _notify(self) -> None:
        for watcher in self.watchers:
            watcher()
