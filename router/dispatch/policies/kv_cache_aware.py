"""Picks the worker with the lowest load minus cached prefix, both counted in tokens.

Recent work counts as load. Without that, an idle fleet would send every prompt to the one worker
that has their common prefix.
"""

from collections.abc import Sequence

from ....core.config.settings import RouterSettings
from ...registry.cache_index import CacheIndex, Prompt
from ...registry.remote_worker import RemoteWorker
from .base import Policy

# The terms of the cost. The docs explain them, and benchmarks/routing.py measures them.
_OPEN_REQUEST = 0.25
_RECENT_WORK = 0.1
_DECAY = 0.9
_MIN_WORK = 0.05
_PULL_WEIGHT = 0.05


class KvCacheAware(Policy):
    uses_cache_index = True

    def __init__(self, cache_index: CacheIndex, settings: RouterSettings) -> None:
        super().__init__(cache_index, settings)
        may_prefill = settings.conditional_disagg_config.max_local_prefill_length > 0
        self._weights = {"context": 1, "mixed": 1, "generation": 1 if may_prefill else _PULL_WEIGHT}
        self._recent_work: list[float] = []  # by `CacheView.number`
        self._mean_length = 0.0
        self._num_assigned = 0
        self._fleet: set[int] = set()

    def select(self, workers: Sequence[RemoteWorker], prompt: Prompt) -> RemoteWorker:
        if len(workers) == 1:
            return workers[0]
        matched, recent, weights = self.cache_index.match(prompt), self._recent(), self._weights
        per_request = _OPEN_REQUEST * (self._mean_length or prompt.length)
        costs = [
            per_request * worker.num_requests
            + weights[worker.duty] * (recent[number := worker.cache.number] - matched[number])
            for worker in workers
        ]
        return workers[costs.index(min(costs))]

    def on_assigned(self, worker: RemoteWorker, request_id: int, prompt: Prompt) -> None:
        num_stored = worker.cache.count_stored(prompt)
        work = prompt.length - num_stored + _MIN_WORK * prompt.length
        self._recent()[worker.cache.number] += _RECENT_WORK * work
        worker.cache.expect(request_id, prompt, num_stored)
        self._num_assigned += 1
        self._mean_length += (prompt.length - self._mean_length) / min(self._num_assigned, 100)
        self._fleet.add(worker.cache.number)
        if self._num_assigned % len(self._fleet) == 0:  # about once for each round of the fleet
            self._recent_work = [_DECAY * each for each in self._recent_work]

    def _recent(self) -> list[float]:
        self._recent_work += [0.0] * (len(self.cache_index.views) - len(self._recent_work))
        return self._recent_work
