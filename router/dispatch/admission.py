"""Holding requests back until a worker has room for them, in a queue of bounded length.

Without this wait, a slow decode fleet fills the context pools with blocks that nobody takes.
"""

import asyncio
import itertools
from typing import NamedTuple

from sortedcontainers import SortedList

from ...core.protocol.requests import num_running
from ...core.tenancy.shares import Shares
from ...core.tenancy.tenants import EVERYONE, Tenant, current_tenant, tenant_of
from ...core.utils.errors import RequestError, overloaded, unavailable
from ..registry.remote_worker import RemoteWorker
from ..registry.worker_registry import WorkerRegistry
from .placement import Placement
from .routed_request import RoutedRequest

_WHOLE_WORKER = 1_000_000
_BETWEEN_LOOKS_S = 0.25  # at the budget for replies


class _Place(NamedTuple):
    """They sort in the order of a tenant's turns."""

    is_new: bool
    precedence: float
    arrival: int
    attempt_id: int
    tenant: Tenant
    routed: RoutedRequest
    turn: asyncio.Future[RemoteWorker | None]


class AdmissionQueue:
    """The tenant that has least on the workers, for its weight, goes next.

    Of its requests, those that have begun go first, then the highest priority, then the oldest.
    """

    def __init__(self, registry: WorkerRegistry, placement: Placement, max_queued: int) -> None:
        self.placement = placement
        self.max_queued = max_queued
        self._registry = registry
        self._places: dict[int, _Place] = {}  # by leg
        self._queues: dict[Tenant, SortedList] = {}  # the one that was served last is last
        self._waiting, self._admitted = Shares(), Shares()
        self._sizes: dict[RoutedRequest, tuple[Tenant, int]] = {}  # of the admitted
        self._arrivals = itertools.count()
        registry.watchers.append(self._serve_queues)

    @property
    def num_waiting(self) -> int:
        return len(self._places)

    def check_room(self) -> None:
        """Refuse, before any work is spent on it, a call that `reserve` would."""
        if not self._waiting.has_room(current_tenant.get(), max(1, self.max_queued)):
            raise self._full()

    def could_start(self, routed: RoutedRequest) -> bool:
        """Whether a ready worker has room for it, with nobody else waiting for that."""
        return not self._places and self.placement.has_room(routed)

    async def reserve(self, routed: RoutedRequest) -> RemoteWorker | None:
        """A worker on which its leg has been promised room. The caller must release it."""
        attempt_id, request, is_new = routed.attempt_id, routed.request, routed.is_new
        is_refusable = is_new and routed.request_context.is_first
        if is_refusable and not self.placement.candidates() and not self._registry.is_paused:
            raise unavailable(self._registry.why_not_ready())
        self.leave(routed)
        while (
            routed.request_context.backlog.reply.must_wait
        ):  # outside the queue, where it blocks nobody
            await asyncio.sleep(_BETWEEN_LOOKS_S)
            if routed.is_over:
                return None
        tenant, turn = tenant_of(request), asyncio.Future[RemoteWorker | None]()
        order = is_new, -request.priority, next(self._arrivals)
        self._join(_Place(*order, attempt_id, tenant, routed, turn))
        self._serve_queues()
        is_over = not turn.done() and not self._waiting.has_room(tenant, self.max_queued, 0)
        if is_refusable and is_over:
            self.withdraw(attempt_id)
            raise self._full()
        try:
            return await turn
        except asyncio.CancelledError:
            if not turn.cancelled() and turn.exception() is None and (worker := turn.result()):
                worker.release(attempt_id, abort=False)  # just as its turn came
            self.withdraw(attempt_id)
            raise

    def withdraw(self, attempt_id: int) -> None:
        """If the request still waits, have `reserve` return None."""
        if place := self._places.get(attempt_id):
            self._give_up(place)
            if not place.turn.done():
                place.turn.set_result(None)
        self._serve_queues()

    def leave(self, routed: RoutedRequest) -> None:
        """It is on no worker any more, and so counts against its tenant no more."""
        if size := self._sizes.pop(routed, None):
            self._admitted.remove(*size)

    def _join(self, place: _Place) -> None:
        self._places[place.attempt_id] = place
        self._queues.setdefault(place.tenant, SortedList()).add(place)
        self._waiting.add(place.tenant)

    def _give_up(self, place: _Place) -> None:
        del self._places[place.attempt_id]
        (queue := self._queues.pop(place.tenant)).remove(place)
        if queue:
            self._queues[place.tenant] = queue
        self._waiting.remove(place.tenant)

    def _serve_queues(self) -> None:
        while self._queues:
            # Behind a barrier only those that have begun may pass, so they must not be overtaken.
            heads: list[_Place] = [queue[0] for queue in self._queues.values()]  # pyright: ignore[reportAssignmentType]
            if self._registry.barrier.is_closed:
                heads = [head for head in heads if not head.is_new] or heads
            place = min(heads, key=lambda head: self._admitted.usage(head.tenant))
            if not self._serve(place):
                return
            self._give_up(place)

    def _serve(self, place: _Place) -> bool:
        """Returns False if it must wait on."""
        routed, turn = place.routed, place.turn
        if turn.cancelled():
            return True
        try:
            worker = self.placement.choose(routed, needs_room=not self._is_owed_room(place))
        except RequestError as error:
            turn.set_exception(error)
            return True
        if worker is not None:
            self._sizes[routed] = size = place.tenant, _size_on(worker, routed)
            self._admitted.add(*size)
            turn.set_result(worker)
        return turn.done()

    def _is_owed_room(self, place: _Place) -> bool:
        """Whether it is within its tenant's share, so that it need not wait for others to end."""
        admitted, tenant = self._admitted, place.tenant
        if not admitted[tenant]:  # what fills the workers may have come through another router
            return tenant != EVERYONE or bool(admitted)
        if (heaviest := admitted.heaviest()) == tenant:
            return False
        workers = self.placement.candidates()
        size = _size_on(workers[0], place.routed) if workers else _WHOLE_WORKER
        share = admitted.share_of(tenant, len(workers) * _WHOLE_WORKER)
        is_within = admitted[tenant] + size <= share
        return is_within and admitted.usage(tenant, size) < admitted.usage(heaviest)

    def _full(self) -> RequestError:
        return overloaded(f"The router's queue is at max_queued_requests ({self.max_queued}).")


def _size_on(worker: RemoteWorker, routed: RoutedRequest) -> int:
    """Its part of the worker's batch or of its pool, whichever is larger."""
    load, request = worker.load, routed.request
    batch_size = load.num_running + load.num_waiting + load.num_spare_sequences
    of_batch = num_running(request) / max(1, batch_size)
    of_pool = worker.blocks_for(request) / max(1, load.blocks.total)
    return max(1, int(_WHOLE_WORKER * min(1, max(of_batch, of_pool))))
