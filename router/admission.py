"""Holding requests back until a worker has room to decode them.

Without this wait, a slow decode fleet fills the context pools with blocks that nobody takes.
"""

import asyncio
import heapq
import itertools

from splitserve.v1.inference_pb2 import Request

from ..core.errors import unavailable
from .membership import Membership
from .policies import Policy
from .remote_worker import RemoteWorker


class Admission:
    """The highest priority first, and among equals the first to come."""

    def __init__(self, members: Membership, policy: Policy) -> None:
        self._members = members
        self._policy = policy
        self._waiting: dict[int, tuple[Request, asyncio.Future[RemoteWorker | None]]] = {}
        self._queue: list[tuple[float, int, int]] = []  # a heap, which may name some that left
        self._arrivals = itertools.count()
        members.watchers.append(self._serve_queue)

    async def reserve(self, request_id: int, request: Request) -> RemoteWorker | None:
        """A worker on which the request has been promised room. The caller must release it."""
        turn = asyncio.Future[RemoteWorker | None]()
        self._waiting[request_id] = (request, turn)
        heapq.heappush(self._queue, (-request.priority, next(self._arrivals), request_id))
        self._serve_queue()
        try:
            return await turn
        except asyncio.CancelledError:
            if not turn.cancelled() and turn.exception() is None and (worker := turn.result()):
                worker.release(request_id, abort=False)  # just as its turn came
            self.withdraw(request_id)
            raise

    def withdraw(self, request_id: int) -> None:
        """If the request still waits, have `reserve` return None."""
        if (entry := self._waiting.pop(request_id, None)) and not entry[1].done():
            entry[1].set_result(None)
        self._serve_queue()

    def _serve_queue(self) -> None:
        while self._queue:
            request_id = self._queue[0][-1]
            if entry := self._waiting.get(request_id):
                if not self._serve(request_id, *entry):
                    return
                del self._waiting[request_id]
            heapq.heappop(self._queue)

    def _serve(
        self, request_id: int, request: Request, turn: asyncio.Future[RemoteWorker | None]
    ) -> bool:
        """Returns False if it must wait on."""
        if turn.cancelled():
            return True
        if not (decoders := self._members.decoders()):
            turn.set_exception(unavailable(self._members.why_not_ready()))
        elif roomy := [worker for worker in decoders if worker.has_room(request)]:
            worker = self._policy.choose(roomy, request)
            worker.promise(request_id, request)
            turn.set_result(worker)
        return turn.done()
