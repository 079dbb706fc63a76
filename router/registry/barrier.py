"""Holding requests in the router's queue while its fleet is paused, or is changing."""

import contextlib
from collections.abc import Callable, Iterator

from ...core.protocol.fleet_state import STOPS, values_under
from .fleet_state import FleetStateTracker
from .remote_worker import RemoteWorker


class Barrier:
    """Workers pause and resume one by one. Without this, all would pile onto the first back."""

    def __init__(
        self,
        known: FleetStateTracker,
        workers: Callable[[], list[RemoteWorker]],
        on_change: Callable[[], None],
    ) -> None:
        self.lets_begun_pass = False
        self.is_for_a_pause = False
        """As against a call that will be over soon."""
        self._known = known
        self._workers = workers
        self._on_change = on_change
        self._num_calls = 0

    @property
    def is_closed(self) -> bool:
        return self.is_for_a_pause or bool(self._num_calls)

    def holds(self, is_new: bool) -> bool:
        return self.is_closed and (is_new or not self.lets_begun_pass)

    @contextlib.contextmanager
    def closed(self) -> Iterator[None]:
        """For the length of a call."""
        self._num_calls += 1
        try:
            yield
        finally:
            self._num_calls -= 1
            self._on_change()

    @contextlib.contextmanager
    def letting_begun_pass(self) -> Iterator[None]:
        """While a call waits for them to end."""
        self.lets_begun_pass = True
        try:
            self._on_change()
            yield
        finally:
            self.lets_begun_pass = False

    def update(self) -> None:
        """After any change in a worker, or in the fleet's state."""
        if self._known.is_stopped:
            self.is_for_a_pause = True
        elif self.is_for_a_pause:
            self.is_for_a_pause = any(map(self._is_about_to_resume, self._workers()))

    def _is_about_to_resume(self, worker: RemoteWorker) -> bool:
        """Another router has resumed the fleet, and this worker's word of it is on its way."""
        if not worker.is_paused:
            return False
        now, own = (values_under(STOPS, s) for s in (self._known.state, worker.info.fleet_state))
        return any(is_on and now.get(name) is False for name, is_on in own.items())
