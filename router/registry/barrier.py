"""Holds requests in the router's queue while the fleet is paused or is being changed."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ...core.protocol.fleet_state import STOPS, values_under
from .fleet_state import FleetStateTracker
from .remote_worker import RemoteWorker


@dataclass
class Barrier:
    """Workers pause and resume one by one. Without this, requests would pile onto the first."""

    _known: FleetStateTracker
    _workers: Callable[[], list[RemoteWorker]]
    _on_change: Callable[[], None]
    _num_calls = 0
    admits_started = False
    is_fleet_paused = False  # and not only for an admin call, which will soon be over

    @property
    def is_closed(self) -> bool:
        return self.is_fleet_paused or bool(self._num_calls)

    def holds(self, is_new: bool) -> bool:
        return self.is_closed and (is_new or not self.admits_started)

    @contextlib.contextmanager
    def closed(self) -> Iterator[None]:
        """Close it for the length of an admin call."""
        self._num_calls += 1
        try:
            yield
        finally:
            self._num_calls -= 1
            self._on_change()

    @contextlib.contextmanager
    def admitting_started(self) -> Iterator[None]:
        """Let requests that have begun pass, while an admin call waits for them to end."""
        self.admits_started = True
        try:
            self._on_change()
            yield
        finally:
            self.admits_started = False

    def update(self) -> None:
        """Call this after any change in a worker, or in the fleet's state."""
        if self._known.is_stopped:
            self.is_fleet_paused = True
        elif self.is_fleet_paused:
            self.is_fleet_paused = any(map(self._is_about_to_resume, self._workers()))

    def _is_about_to_resume(self, worker: RemoteWorker) -> bool:
        """Whether another router has resumed the fleet, and this worker has yet to report it."""
        if not worker.is_paused:
            return False
        now, own = (values_under(STOPS, s) for s in (self._known.state, worker.info.fleet_state))
        return any(is_on and now.get(name) is False for name, is_on in own.items())
