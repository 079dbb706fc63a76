"""Holds requests in a bounded queue until a worker has room for them.

Without this wait, a slow generation fleet fills the context pools with blocks that nobody pulls.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from sortedcontainers import SortedList

from ...core.protocol.requests import num_running
from ...core.serving.request_context import VersionPin
from ...core.tenancy.shares import Shares
from ...core.tenancy.tenants import EVERYONE, Tenant, current_tenant, tenant_of
from ...core.utils.errors import RequestError, overloaded, unavailable
from ..registry.remote_worker import RemoteWorker
from ..registry.worker_registry import WorkerRegistry
from .placement import Placement
from .routed_request import RoutedRequest

_WHOLE_WORKER = 1_000_000
_POLL_S = 0.25  # while the budget for replies is full


class _Entry(NamedTuple):
    """A queued request. A tenant's entries sort in the order in which they are served."""

    is_new: bool
    precedence: float
    arrival: int
    attempt_id: int
    tenant: Tenant
    routed: RoutedRequest
    future: asyncio.Future[RemoteWorker | None]


class AdmissionQueue:
    """Serves the tenant that has least on the workers for its weight.

    Within a tenant, requests that have begun go first, then the highest priority, then the oldest.
    """

    def __init__(self, registry: WorkerRegistry, placement: Placement, max_queued: int) -> None:
        self.placement = placement
        self.max_queued = max_queued
        self._registry = registry
        self._entries: dict[int, _Entry] = {}  # by attempt id
        self._queues: dict[Tenant, SortedList] = {}  # the one that was served last is last
        self._waiting, self._admitted = Shares(), Shares()
        self._sizes: dict[RoutedRequest, tuple[Tenant, int]] = {}  # of the admitted
        self._arrivals = itertools.count()
        registry.watchers.append(self._serve_queues)

    @property
    def num_waiting(self) -> int:
        return len(self._entries)

    def check_room(self) -> None:
        """Refuse a call that `reserve` would refuse, before any work is spent on it."""
        if not self._waiting.has_room(current_tenant.get(), max(1, self.max_queued)):
            raise self._full()

    def could_start(self, routed: RoutedRequest) -> bool:
        """Whether a ready worker has room for it, with nobody else waiting for that."""
        return not self._entries and self.placement.has_room(routed)

    async def reserve(self, routed: RoutedRequest) -> RemoteWorker | None:
        """Wait for a worker, and reserve room there. The caller must release it."""
        attempt_id, request, is_new = routed.attempt_id, routed.request, routed.is_new
        is_refusable = is_new and routed.request_context.is_first
        if is_refusable and not self.placement.candidates() and not self._registry.is_paused:
            raise unavailable(self._registry.why_not_ready())
        self.leave(routed)
        reply = routed.request_context.backlog.reply
        while reply.must_wait:  # outside the queue, where it blocks nobody
            await asyncio.sleep(_POLL_S)
            if routed.is_over:
                return None
        tenant, future = tenant_of(request), asyncio.Future[RemoteWorker | None]()
        order = is_new, -request.priority, next(self._arrivals)
        self._enqueue(_Entry(*order, attempt_id, tenant, routed, future))
        self._serve_queues()
        is_over = not future.done() and not self._waiting.has_room(tenant, self.max_queued, 0)
        if is_refusable and is_over:
            self.withdraw(attempt_id)
            raise self._full()
        try:
            return await future
        except asyncio.CancelledError:
            was_served = not future.cancelled() and future.exception() is None
            if was_served and (worker := future.result()):
                worker.release(attempt_id, abort=False)  # just as its turn came
            self.withdraw(attempt_id)
            raise

    def withdraw(self, attempt_id: int) -> None:
        """If the request still waits, have `reserve` return None."""
        if entry := self._entries.get(attempt_id):
            self._dequeue(entry)
            if not entry.future.done():
                entry.future.set_result(None)
        self._serve_queues()

    def leave(self, routed: RoutedRequest) -> None:
        """Stop counting the request against its tenant, since no worker has it."""
        if size := self._sizes.pop(routed, None):
            self._admitted.remove(*size)

    def _enqueue(self, entry: _Entry) -> None:
        self._entries[entry.attempt_id] = entry
        self._queues.setdefault(entry.tenant, SortedList()).add(entry)
        self._waiting.add(entry.tenant)

    def _dequeue(self, entry: _Entry) -> None:
        del self._entries[entry.attempt_id]
        (queue := self._queues.pop(entry.tenant)).remove(entry)
        if queue:
            self._queues[entry.tenant] = queue
        self._waiting.remove(entry.tenant)

    def _serve_queues(self) -> None:
        while self._queues:
            # Behind a barrier only those that have begun may pass, so they must not be overtaken.
            heads: list[_Entry] = [queue[0] for queue in self._queues.values()]  # pyright: ignore[reportAssignmentType]
            if self._registry.barrier.is_closed:
                heads = [head for head in heads if not head.is_new] or heads
            entry = min(heads, key=lambda head: self._admitted.usage(head.tenant))
            if not self._serve(entry):
                return
            self._dequeue(entry)

    def _serve(self, entry: _Entry) -> bool:
        """Returns False if it must keep waiting."""
        routed, future = entry.routed, entry.future
        if future.cancelled():
            return True
        try:
            worker = self.placement.choose(routed, needs_room=not self._is_owed_room(entry))
        except RequestError as error:
            future.set_exception(error)
            return True
        if worker is not None:
            self._sizes[routed] = size = entry.tenant, _size_on(worker, routed)
            self._admitted.add(*size)
            future.set_result(worker)
        return future.done()

    def _is_owed_room(self, entry: _Entry) -> bool:
        """Whether it is within its tenant's share, and so need not wait for others to end."""
        admitted, tenant = self._admitted, entry.tenant
        if not admitted[tenant]:  # what fills the workers may have come through another router
            return tenant != EVERYONE or bool(admitted)
        if (heaviest := admitted.heaviest()) == tenant:
            return False
        workers = self.placement.candidates()
        size = _size_on(workers[0], entry.routed) if workers else _WHOLE_WORKER
        share = admitted.share_of(tenant, len(workers) * _WHOLE_WORKER)
        is_within = admitted[tenant] + size <= share
        return is_within and admitted.usage(tenant, size) < admitted.usage(heaviest)

    def _full(self) -> RequestError:
        return overloaded(f"The router's queue is at max_queued_requests ({self.max_queued}).")


def _size_on(worker: RemoteWorker, routed: RoutedRequest) -> int:
    """Its share of the worker's batch or KV pool, whichever is larger."""
    load, request = worker.load, routed.request
    batch_size = load.num_running + load.num_waiting + load.num_spare_sequences
    of_batch = num_running(request) / max(1, batch_size)
    of_pool = worker.blocks_for(request) / max(1, load.blocks.total)
    return max(1, int(_WHOLE_WORKER * min(1, max(of_batch, of_pool))))


class WaitingLists:
    """The queued prompts of multi-prompt calls that have begun, and so are pinned to weights.

    They queue as usual until a weight update waits, or the last worker with those weights drains.
    """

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
        if routed.weights_digest and self._is_at_risk(routed.pin):  # a long list comes in slices
            asyncio.get_running_loop().call_soon(self._check)
        try:
            yield
        finally:
            del waiting[routed]
            if not waiting and self._lists.get(routed.pin) is waiting:
                del self._lists[routed.pin]

    def _check(self) -> None:
        for pin in [pin for pin in self._lists if pin.weights_digest and self._is_at_risk(pin)]:
            for routed, withdraw in self._lists.pop(pin).items():
                routed.is_urgent = True
                withdraw()

    def _is_at_risk(self, pin: VersionPin) -> bool:
        """Whether no worker will have these weights for much longer."""
        registry = self._registry
        if registry.barrier.admits_started:
            return True
        if not any(worker.may_continue(pin) for worker in registry.draining()):
            return False
        return not any(worker.may_continue(pin) for worker in registry.fallbacks())
