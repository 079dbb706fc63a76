"""A server's open requests, indexed so that `Abort` can find them."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from splitserve.v1.inference_pb2 import AbortRequest, Request
from splitserve.v1.metrics_pb2 import Origin

from ..observability.tracing import origin_of
from ..tenancy.tenants import current_tenant
from .output_queue import OutputBacklog

_Key = tuple[str, str, int | str]
"""A tenant's name, a field of `AbortRequest`, and its value."""


@dataclass(eq=False)
class VersionPin:
    """The version of the weights that a reply comes from. The requests of a list share one."""

    weights_digest: bytes = b""
    since: float = 0.0  # by the monotonic clock
    has_output: bool = False  # until then, it can restart on other weights
    is_shared: bool = False


class RequestContext:
    """One request's id, arrival time and cancellation."""

    def __init__(
        self, request_id: int, is_first: bool = True, origin: Origin | None = None
    ) -> None:
        self.request_id = request_id
        self.is_first = is_first  # of its list, which is admitted or refused as a whole
        self.backlog = OutputBacklog()
        self.pin = VersionPin()
        self.origin = origin or Origin(request_id=request_id)
        self.arrival_time = time.time()
        self.is_cancelled = False
        self._start = time.monotonic()
        self._on_cancel: Callable[[], None] = lambda: None

    def time_left_ms(self, allotted_time_ms: int) -> int:
        return max(0, math.ceil(allotted_time_ms - 1000 * (time.monotonic() - self._start)))

    def on_cancel(self, callback: Callable[[], None]) -> None:
        """Replace the callback. It runs at once if the request is already cancelled."""
        self._on_cancel = callback
        if self.is_cancelled:
            callback()

    def cancel(self) -> None:
        self.is_cancelled = True
        self._on_cancel()


class RequestContexts:
    def __init__(self) -> None:
        self._by_key: dict[_Key, set[RequestContext]] = {}

    def __contains__(self, request_id: int) -> bool:
        return _key("request_id", request_id) in self._by_key

    @contextlib.contextmanager
    def register(self, first_id: int, request: Request, index: int = 0) -> Iterator[RequestContext]:
        """Register the `index`-th request of a list. Aborting `first_id` ends the whole list."""
        context = RequestContext(first_id + index, index == 0, origin_of(first_id, index))
        keys = [_key("request_id", first_id)]
        if index:
            context.pin = next(iter(self._by_key[keys[0]])).pin
            context.pin.is_shared = True
        if request.HasField("client_id"):
            keys.append(_key("client_id", request.client_id))
        if request.label:
            keys.append(_key("label", request.label))
        for key in keys:
            self._by_key.setdefault(key, set()).add(context)
        try:
            yield context
        finally:
            for key in keys:
                self._by_key[key].remove(context)
                if not self._by_key[key]:
                    del self._by_key[key]

    def cancel_all(self) -> None:
        _cancel(set[RequestContext]().union(*self._by_key.values()))

    def cancel(self, request: AbortRequest) -> int:
        """Cancel the calling tenant's matching requests. Returns how many were still running."""
        name = request.WhichOneof("key") or ""
        return _cancel(self._by_key.get(_key(name, getattr(request, name, "")), set()))


def _cancel(contexts: set[RequestContext]) -> int:
    running = [context for context in contexts if not context.is_cancelled]
    for context in running:
        context.cancel()
    return len(running)


def _key(name: str, value: int | str) -> _Key:
    return current_tenant.get().name, name, value
