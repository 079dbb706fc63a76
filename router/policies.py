"""Routing policies: each picks one of the workers that could take a request."""

import itertools
from collections.abc import Callable, Sequence
from typing import Protocol

from splitserve.v1.inference_pb2 import Request

from ..core.settings import RoutingPolicy
from .remote_worker import RemoteWorker


class Policy(Protocol):
    def choose(self, workers: Sequence[RemoteWorker], request: Request) -> RemoteWorker: ...


class RoundRobin:
    """The worker whose last turn was longest ago, which stays fair as workers come and go."""

    def __init__(self) -> None:
        self._turns = itertools.count(1)
        self._last_turn: dict[RemoteWorker, int] = {}

    def choose(self, workers: Sequence[RemoteWorker], request: Request) -> RemoteWorker:
        worker = min(workers, key=lambda worker: self._last_turn.get(worker, 0))
        self._last_turn[worker] = next(self._turns)
        return worker


class LoadBalancing(RoundRobin):
    """The worker with the fewest requests, from any router. Equals take turns."""

    def choose(self, workers: Sequence[RemoteWorker], request: Request) -> RemoteWorker:
        fewest = min(worker.num_requests for worker in workers)
        return super().choose([w for w in workers if w.num_requests == fewest], request)


POLICIES: dict[RoutingPolicy, Callable[[], Policy]] = {
    "round_robin": RoundRobin,
    "load_balancing": LoadBalancing,
}
