"""Holding requests back until a worker has room to decode them.

Without this wait, a slow decode fleet fills the context pools with blocks that nobody takes.
"""

import asyncio
from collections import OrderedDict

from splitserve.v1.inference_pb2 import Request

from ..core.errors import unavailable
from .membership import Membership
from .policies import Policy
from .remote_worker import RemoteWorker


class Admission:
    """First come, first served."""

    def __init__(self, members: Membership, policy: Policy) -> None:
        self._members = members
        self._policy = policy
        self._queue: OrderedDict[int, tuple[Request, asyncio.Future[RemoteWorker]]] = OrderedDict()
        members.watchers.append(self._serve_queue)

    async def reserve(self, request_id: int, request: Request) -> RemoteWorker:
        """A worker on which the request has been promised room. The caller must release it."""
        turn = asyncio.Future[RemoteWorker]()
        self._queue[request_id] = (request, turn)
        self._serve_queue()
        try:
            return await turn
        except asyncio.CancelledError:
            if not turn.cancelled() and turn.exception() is None:  # just as its turn came
                turn.result().release(request_id, abort=False)
            self._queue.pop(request_id, None)
            self._serve_queue()
            raise

    def _serve_queue(self) -> None:
        while self._queue:
            request_id, (request, turn) = next(iter(self._queue.items()))
            decoders = self._members.decoders()
            if turn.cancelled():
                pass
            elif not decoders:
                turn.set_exception(unavailable(self._members.why_not_ready()))
            elif roomy := [worker for worker in decoders if worker.has_room(request)]:
                worker = self._policy.choose(roomy, request)
                worker.promise(request_id, request)
                turn.set_result(worker)
            else:
                return
            del self._queue[request_id]
