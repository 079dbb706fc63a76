"""The queued prompts of a multi-prompt call must start before that call's weights go away."""

import contextlib
from collections.abc import Callable, Iterator

from ...core.serving.request_context import VersionPin
from ..registry.worker_registry import WorkerRegistry
from .routed_request import RoutedRequest


class WaitingLists:
    """They queue as usual until a weight update waits, or their last worker drains."""

    def __init__(self, registry: WorkerRegistry) -> None:
        self._registry = registry
        self._lists: dict[VersionPin, dict[RoutedRequest, Callable[[], None]]] = {}
        registry.watchers.append(self._check)

    @contextlib.contextmanager
    def watching(self, routed: RoutedRequest, withdraw: Callable[[], None]) -> Iterator[None]:
        """If it can wait no longer, it becomes `is_urgent` and is withdrawn from its queue."""
        if not routed.is_new or not routed.pin.is_shared:
            yield
            return
        (waiting := self._lists.setdefault(routed.pin, {}))[routed] = withdraw
        try:
            yield
        finally:
            del waiting[routed]
            if not waiting and self._lists.get(routed.pin) is waiting:
                del self._lists[routed.pin]

    def _check(self) -> None:
        for pin in [pin for pin in self._lists if pin.weights_digest and self._is_going(pin)]:
            for routed, withdraw in self._lists.pop(pin).items():
                routed.is_urgent = True
                withdraw()

    def _is_going(self, pin: VersionPin) -> bool:
        registry = self._registry
        if registry.barrier.lets_begun_pass:
            return True
        if not any(worker.may_continue(pin) for worker in registry.draining()):
            return False
        return not any(worker.may_continue(pin) for worker in registry.fallbacks())
