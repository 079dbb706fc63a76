"""The queued prompts of lists that have begun, which must start before their version goes."""

import contextlib
from collections.abc import Callable, Iterator

from ...core.serving.request_context import VersionPin
from ..registry.worker_registry import Membership
from .routed_request import RoutedRequest


class WaitingLists:
    """They wait their turn like any others, until an update waits or their last worker drains."""

    def __init__(self, members: Membership) -> None:
        self._members = members
        self._lists: dict[VersionPin, dict[RoutedRequest, Callable[[], None]]] = {}
        members.watchers.append(self._look)

    @contextlib.contextmanager
    def watching(self, journey: RoutedRequest, withdraw: Callable[[], None]) -> Iterator[None]:
        """If it can wait no longer, it becomes `is_urgent` and is withdrawn from its queue."""
        if not journey.is_new or not journey.pin.is_shared:
            yield
            return
        (waiting := self._lists.setdefault(journey.pin, {}))[journey] = withdraw
        try:
            yield
        finally:
            del waiting[journey]
            if not waiting and self._lists.get(journey.pin) is waiting:
                del self._lists[journey.pin]

    def _look(self) -> None:
        for pin in [pin for pin in self._lists if pin.weights_digest and self._is_going(pin)]:
            for journey, withdraw in self._lists.pop(pin).items():
                journey.is_urgent = True
                withdraw()

    def _is_going(self, pin: VersionPin) -> bool:
        members = self._members
        if members.barrier.lets_begun_pass:
            return True
        if not any(worker.may_continue(pin) for worker in members.draining()):
            return False
        return not any(worker.may_continue(pin) for worker in members.stand_ins())
