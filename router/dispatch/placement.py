"""Choosing the worker for a request's next leg."""

from collections.abc import Callable

from grpc import StatusCode

from splitserve.v1.inference_pb2 import Request

from ...core.protocol.requests import (
    PARAMS,
    is_context_only,
    is_encoder_only,
    is_generation_first,
    is_generation_only,
)
from ...core.utils.errors import RequestError, invalid, unavailable
from ..registry.worker_registry import Membership
from ..registry.remote_worker import RemoteWorker, lively
from .policies import Policy, choose
from .routed_request import RoutedRequest

_VERSION_GONE = "weights_version_gone"


class Placement:
    def __init__(
        self, members: Membership, candidates: Callable[[], list[RemoteWorker]], policy: Policy
    ) -> None:
        self.candidates = candidates
        self.policy = policy
        self._members = members

    def has_room(self, journey: RoutedRequest) -> bool:
        """Whether a ready worker has, that it could move to with its tokens so far."""
        request, workers = journey.request, lively(_of_its_version(self.candidates(), journey))
        return any(_fits(worker, request) and worker.has_room(request) for worker in workers)

    def choose(self, journey: RoutedRequest, needs_room: bool = True) -> RemoteWorker | None:
        """Promise its leg room on a worker. None if it must wait. Raises if that is in vain.

        Unless it `needs_room`, a full worker will do, which then preempts others for it.
        """
        if (worker := self._best(journey, needs_room)) is not None:
            journey.place_on(worker)
            self.policy.give(worker, journey.leg_id, journey.prompt)
            worker.promise(journey.leg_id, journey.request)
        return worker

    def _best(self, journey: RoutedRequest, needs_room: bool) -> RemoteWorker | None:
        """A draining worker is better than none."""
        if self._members.barrier.holds(journey.is_new):
            return None
        request, candidates = journey.request, self.candidates()
        if (named := self._named_in(request)) is not None:
            return named  # its room may all be taken by the requests that wait for this one
        if journey.is_pinned and not _have_its_version(candidates, journey):
            if workers := self._in_version(journey, candidates):
                # One that has begun does not wait, or it would hold up those that any can serve.
                waits = needs_room and journey.is_new and journey.pin.is_shared
                return self._best_of(workers, journey, waits)
            if journey.pin.has_output:
                return self._wait_or_refuse(request, candidates)
        if candidates:  # asking them all for room would take longer than choosing
            best = choose(self.policy, lively(candidates), journey.prompt)
            if _fits(best, request) and best.has_room(request):
                return best
        workers = [worker for worker in candidates if _fits(worker, request)]
        workers = workers or [w for w in self._members.draining() if _fits(w, request)]
        if not workers and not self._members.is_paused:
            raise unavailable(self._members.why_not_ready())
        return self._best_of(workers, journey, needs_room)

    def _best_of(
        self, workers: list[RemoteWorker], journey: RoutedRequest, needs_room: bool
    ) -> RemoteWorker | None:
        roomy = [worker for worker in lively(workers) if worker.has_room(journey.request)]
        workers = roomy if roomy or needs_room else lively(workers)
        return choose(self.policy, workers, journey.prompt) if workers else None

    def _in_version(
        self, journey: RoutedRequest, candidates: list[RemoteWorker]
    ) -> list[RemoteWorker]:
        for group in (candidates, self._members.stand_ins(), self._members.draining()):
            if workers := [w for w in _of_its_version(group, journey) if _fits(w, journey.request)]:
                return workers
        return []

    def _wait_or_refuse(self, request: Request, candidates: list[RemoteWorker]) -> None:
        """For a request that no worker has the weights for."""
        if not any(_fits(worker, request) for worker in candidates):
            if self._members.is_paused:
                return
            raise unavailable(self._members.why_not_ready())
        if is_generation_only(request):
            problem = "come from weights that no ready worker has. Run the context phase again"
            raise invalid(PARAMS, problem, reason=_VERSION_GONE)
        message = "No ready worker has the weights that began this answer. Send the request again."
        raise RequestError(StatusCode.UNAVAILABLE, message, reason=_VERSION_GONE)

    def _named_in(self, request: Request) -> RemoteWorker | None:
        """The context server that a client's generation-only request is waiting on."""
        if is_context_only(request) and is_generation_first(request):
            worker = self._members.at(request.context_phase_params.disagg_info_endpoint)
            return worker if worker is not None and worker.state in ("ready", "draining") else None
        return None


def _of_its_version(workers: list[RemoteWorker], journey: RoutedRequest) -> list[RemoteWorker]:
    return [worker for worker in workers if worker.may_continue(journey.pin)]


def _have_its_version(workers: list[RemoteWorker], journey: RoutedRequest) -> bool:
    """Whether all do, and the request fits one of them."""
    are_all = all(worker.may_continue(journey.pin) for worker in workers)
    return are_all and any(_fits(worker, journey.request) for worker in workers)


def _fits(worker: RemoteWorker, request: Request) -> bool:
    """Only a worker that stands in for another fleet can be too small."""
    if is_encoder_only(request):
        return True
    if is_context_only(request):
        return len(request.input_token_ids) <= worker.info.max_prompt_len
    return len(request.input_token_ids) + request.max_tokens <= worker.info.max_decode_len
