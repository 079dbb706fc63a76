"""Chooses the worker for a request's next attempt."""

from collections.abc import Callable
from dataclasses import dataclass

from grpc import StatusCode

from splitserve.v1.inference_pb2 import Request

from ...core.protocol import requests
from ...core.utils.errors import RequestError, invalid, unavailable
from ..registry.remote_worker import RemoteWorker, responsive
from ..registry.worker_registry import WorkerRegistry
from .policies.base import Policy
from .routed_request import RoutedRequest

_VERSION_GONE = "weights_version_gone"


@dataclass
class Placement:
    _registry: WorkerRegistry
    candidates: Callable[[], list[RemoteWorker]]
    policy: Policy

    def has_room(self, routed: RoutedRequest) -> bool:
        """Whether a ready worker with the request's weights has room for it."""
        request, workers = routed.request, responsive(_with_weights(self.candidates(), routed))
        return any(_fits(worker, request) and worker.has_room(request) for worker in workers)

    def choose(self, routed: RoutedRequest, needs_room: bool = True) -> RemoteWorker | None:
        """Reserve room on a worker. Returns None if it must wait, and raises if waiting is futile.

        Unless it `needs_room`, a full worker will do, which then preempts others for it.
        """
        if (worker := self._best(routed, needs_room)) is not None:
            routed.pin_to(worker)
            self.policy.on_assigned(worker, routed.attempt_id, routed.prompt)
            worker.reserve(routed.attempt_id, routed.request)
        return worker

    def _best(self, routed: RoutedRequest, needs_room: bool) -> RemoteWorker | None:
        """Falls back to a draining worker if no ready one fits."""
        if self._registry.barrier.holds(routed.is_new):
            return None
        request, candidates = routed.request, self.candidates()
        if (named := self._named_in(request)) is not None:
            return named  # its room may all be taken by the requests that wait for this one
        if routed.is_pinned and not _all_have_weights(candidates, routed):
            if workers := self._pinned_candidates(routed, candidates):
                # One that has begun does not wait, or it would hold up those that any can serve.
                waits = needs_room and routed.is_new and routed.pin.is_shared
                return self._best_of(workers, routed, waits)
            if routed.pin.has_output:
                return self._wait_or_refuse(request, candidates)
        if candidates:  # asking them all for room would take longer than choosing
            best = self.policy.choose(responsive(candidates), routed.prompt)
            if _fits(best, request) and best.has_room(request):
                return best
        workers = [worker for worker in candidates if _fits(worker, request)]
        workers = workers or [w for w in self._registry.draining() if _fits(w, request)]
        if not workers and not self._registry.is_paused:
            raise unavailable(self._registry.why_not_ready())
        return self._best_of(workers, routed, needs_room)

    def _best_of(
        self, workers: list[RemoteWorker], routed: RoutedRequest, needs_room: bool
    ) -> RemoteWorker | None:
        roomy = [worker for worker in responsive(workers) if worker.has_room(routed.request)]
        workers = roomy if roomy or needs_room else responsive(workers)
        return self.policy.choose(workers, routed.prompt) if workers else None

    def _pinned_candidates(
        self, routed: RoutedRequest, candidates: list[RemoteWorker]
    ) -> list[RemoteWorker]:
        for group in (candidates, self._registry.fallbacks(), self._registry.draining()):
            if workers := [w for w in _with_weights(group, routed) if _fits(w, routed.request)]:
                return workers
        return []

    def _wait_or_refuse(self, request: Request, candidates: list[RemoteWorker]) -> None:
        """For a request that no worker has the weights for."""
        if not any(_fits(worker, request) for worker in candidates):
            if self._registry.is_paused:
                return
            raise unavailable(self._registry.why_not_ready())
        if requests.is_generation_only(request):
            problem = "come from weights that no ready worker has. Run the context phase again"
            raise invalid(requests.PARAMS, problem, reason=_VERSION_GONE)
        message = "No ready worker has the weights that began this answer. Send the request again."
        raise RequestError(StatusCode.UNAVAILABLE, message, reason=_VERSION_GONE)

    def _named_in(self, request: Request) -> RemoteWorker | None:
        """The context server that a client's generation-only request is waiting on."""
        if requests.is_context_only(request) and requests.is_generation_first(request):
            worker = self._registry.at(request.context_phase_params.disagg_info_endpoint)
            return worker if worker is not None and worker.state in ("ready", "draining") else None
        return None


def _with_weights(workers: list[RemoteWorker], routed: RoutedRequest) -> list[RemoteWorker]:
    return [worker for worker in workers if worker.may_continue(routed.pin)]


def _all_have_weights(workers: list[RemoteWorker], routed: RoutedRequest) -> bool:
    """Whether all have its weights, and the request fits one of them."""
    are_all = all(worker.may_continue(routed.pin) for worker in workers)
    return are_all and any(_fits(worker, routed.request) for worker in workers)


def _fits(worker: RemoteWorker, request: Request) -> bool:
    """Only a worker that covers for another fleet can be too small."""
    if requests.is_encoder_only(request):
        return True
    if requests.is_context_only(request):
        return len(request.input_token_ids) <= worker.info.max_prompt_len
    return len(request.input_token_ids) + request.max_tokens <= worker.info.max_decode_len
