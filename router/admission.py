"""Holding requests back until a worker has room for them, in a queue of bounded length.

Without this wait, a slow decode fleet fills the context pools with blocks that nobody takes.
"""

import asyncio
import heapq
import itertools
from collections.abc import Callable

from splitserve.v1.inference_pb2 import Request

from ..core.errors import RequestError, overloaded, unavailable
from ..core.requests import is_context_only, is_encoder_only, is_generation_first
from .journey import Journey
from .membership import Membership
from .policies import Policy, choose
from .remote_worker import RemoteWorker, lively

_Turn = asyncio.Future[RemoteWorker | None]


class Admission:
    """Requests that have begun go first, then the highest priority, then the first to come."""

    def __init__(
        self,
        members: Membership,
        candidates: Callable[[], list[RemoteWorker]],
        policy: Policy,
        max_queued: int,
    ) -> None:
        self._members = members
        self._candidates = candidates
        self.policy = policy
        self.max_queued = max_queued
        self._waiting: dict[int, tuple[Journey, _Turn]] = {}
        self._queue: list[tuple[bool, float, int, int]] = []  # a heap; may name some that left
        self._arrivals = itertools.count()
        members.watchers.append(self._serve_queue)

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    def check_room(self) -> None:
        """Refuse, before any work is spent on it, a request that `reserve` would."""
        if len(self._waiting) >= max(1, self.max_queued):
            raise self._full()

    def could_start(self, request: Request) -> bool:
        """Whether a ready worker has room for it, with nobody else waiting for that."""
        workers = () if self._waiting else lively(self._candidates())
        return any(_fits(worker, request) and worker.has_room(request) for worker in workers)

    async def reserve(self, journey: Journey) -> RemoteWorker | None:
        """A worker on which its leg has been promised room. The caller must release it."""
        leg_id, request, is_new = journey.leg_id, journey.request, journey.is_new
        is_hopeless = not self._candidates() and not self._members.is_paused
        if is_new and journey.ticket.is_first and is_hopeless:
            raise unavailable(self._members.why_not_ready())
        turn = _Turn()
        self._waiting[leg_id] = (journey, turn)
        heapq.heappush(self._queue, (is_new, -request.priority, next(self._arrivals), leg_id))
        self._serve_queue()
        is_refusable = is_new and journey.ticket.is_first and not turn.done()
        if is_refusable and len(self._waiting) > self.max_queued:
            self.withdraw(leg_id)
            raise self._full()
        try:
            return await turn
        except asyncio.CancelledError:
            if not turn.cancelled() and turn.exception() is None and (worker := turn.result()):
                worker.release(leg_id, abort=False)  # just as its turn came
            self.withdraw(leg_id)
            raise

    def withdraw(self, leg_id: int) -> None:
        """If the request still waits, have `reserve` return None."""
        if (entry := self._waiting.pop(leg_id, None)) and not entry[1].done():
            entry[1].set_result(None)
        if len(self._queue) > 2 * len(self._waiting):
            self._queue = sorted(each for each in self._queue if each[-1] in self._waiting)
        self._serve_queue()

    def _serve_queue(self) -> None:
        while self._queue:
            leg_id = self._queue[0][-1]
            if entry := self._waiting.get(leg_id):
                if not self._serve(*entry):
                    return
                del self._waiting[leg_id]
            heapq.heappop(self._queue)

    def _serve(self, journey: Journey, turn: _Turn) -> bool:
        """Returns False if it must wait on."""
        if turn.cancelled():
            return True
        try:
            worker = self.choose(journey)
        except RequestError as error:
            turn.set_exception(error)
        else:
            if worker is not None:
                turn.set_result(worker)
        return turn.done()

    def choose(self, journey: Journey) -> RemoteWorker | None:
        """Promise its leg room on a worker, if one has any. Raises if none ever will."""
        if (worker := self._best_with_room(journey)) is not None:
            self.policy.give(worker, journey.leg_id, journey.prompt)
            worker.promise(journey.leg_id, journey.request)
        return worker

    def _best_with_room(self, journey: Journey) -> RemoteWorker | None:
        """A draining worker is better than none."""
        if self._members.barrier.holds(journey.is_new):
            return None
        request, candidates = journey.request, self._candidates()
        if (named := self._named_in(request)) is not None:
            return named  # its room may all be taken by the requests that wait for this one
        if candidates:  # asking them all for room would take longer than choosing
            best = choose(self.policy, lively(candidates), journey.prompt)
            if _fits(best, request) and best.has_room(request):
                return best
        workers = [worker for worker in candidates if _fits(worker, request)]
        workers = workers or [w for w in self._members.draining() if _fits(w, request)]
        if not workers and not self._members.is_paused:
            raise unavailable(self._members.why_not_ready())
        roomy = [worker for worker in lively(workers) if worker.has_room(request)]
        return choose(self.policy, roomy, journey.prompt) if roomy else None

    def _named_in(self, request: Request) -> RemoteWorker | None:
        """The context server that a client's generation-only request is waiting on."""
        if is_context_only(request) and is_generation_first(request):
            worker = self._members.at(request.context_phase_params.disagg_info_endpoint)
            return worker if worker is not None and worker.state in ("ready", "draining") else None
        return None

    def _full(self) -> RequestError:
        return overloaded(f"The router's queue is at max_queued_requests ({self.max_queued}).")


def _fits(worker: RemoteWorker, request: Request) -> bool:
    """Only a worker that stands in for another fleet can be too small."""
    if is_encoder_only(request):
        return True
    if is_context_only(request):
        return len(request.input_token_ids) <= worker.info.max_prompt_len
    return len(request.input_token_ids) + request.max_tokens <= worker.info.max_decode_len
