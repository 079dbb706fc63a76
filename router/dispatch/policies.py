"""Routing policies: each picks one of the workers that could take a request."""

import itertools
from collections.abc import Sequence

from ...core.config.settings import Role, RoutingPolicy, Settings
from ..registry.cache_index import CacheIndex, Prompt
from ..registry.remote_worker import RemoteWorker
from ..registry.roster import Roster

# The terms of `KvCacheAware`. docs/caching.md explains them, and the benchmark tries them.
_OPEN_REQUEST = 0.25
_RECENT_WORK = 0.1
_FADING = 0.9
_LEAST_WORK = 0.05
_PULLING = 0.05
_WORTH_OF_AN_ADAPTER = 4  # requests, by which a worker that has it may be busier than the idlest


class RoundRobin:
    """The worker whose last turn was longest ago, which stays fair as workers come and go."""

    def __init__(self) -> None:
        self._turns = itertools.count(1)
        self._last_turn: dict[int, int] = {}  # by the number of its cache, which is reused

    def best(self, workers: Sequence[RemoteWorker], prompt: Prompt) -> RemoteWorker:
        return min(workers, key=lambda worker: self._last_turn.get(worker.cache.number, 0))

    def give(self, worker: RemoteWorker, request_id: int, prompt: Prompt) -> None:
        """Take note that the worker gets this request."""
        self._last_turn[worker.cache.number] = next(self._turns)


class LoadBalancing(RoundRobin):
    """The worker with the fewest requests, from any router. Equals take turns."""

    def best(self, workers: Sequence[RemoteWorker], prompt: Prompt) -> RemoteWorker:
        fewest = min(worker.num_requests for worker in workers)
        return super().best([w for w in workers if w.num_requests == fewest], prompt)


class KvCacheAware:
    """The worker whose load, less the prefix that it has, is least. Both count in tokens.

    Recent work is load too. Without it, an idle fleet would send every prompt to the one worker
    that had seen their common start.
    """

    def __init__(self, index: CacheIndex, computes_on_generation: bool) -> None:
        self._index = index
        self._worth = {"generation": 1 if computes_on_generation else _PULLING}
        self._worth |= {"context": 1, "mixed": 1}
        self._recent_work: list[float] = []  # by the number of a worker's cache
        self._mean_length = 0.0
        self._num_given = 0
        self._fleet: set[int] = set()

    def best(self, workers: Sequence[RemoteWorker], prompt: Prompt) -> RemoteWorker:
        if len(workers) == 1:
            return workers[0]
        matched, recent, worth = self._index.match(prompt), self._recent(), self._worth
        per_request = _OPEN_REQUEST * (self._mean_length or prompt.length)
        costs = [
            per_request * worker.num_requests
            + worth[worker.duty] * (recent[number := worker.cache.number] - matched[number])
            for worker in workers
        ]
        return workers[costs.index(min(costs))]

    def give(self, worker: RemoteWorker, request_id: int, prompt: Prompt) -> None:
        num_stored = worker.cache.count_stored(prompt)
        work = prompt.length - num_stored + _LEAST_WORK * prompt.length
        self._recent()[worker.cache.number] += _RECENT_WORK * work
        worker.cache.expect(request_id, prompt, num_stored)
        self._num_given += 1
        self._mean_length += (prompt.length - self._mean_length) / min(self._num_given, 100)
        self._fleet.add(worker.cache.number)
        if self._num_given % len(self._fleet) == 0:  # about once for each worker's turn
            self._recent_work = [_FADING * each for each in self._recent_work]

    def _recent(self) -> list[float]:
        self._recent_work += [0.0] * (len(self._index.views) - len(self._recent_work))
        return self._recent_work


Policy = RoundRobin | KvCacheAware


def choose(policy: Policy, workers: Sequence[RemoteWorker], prompt: Prompt) -> RemoteWorker:
    """Under any policy, those that have the request's adapter come first."""
    if digest := prompt.adapter_digest:
        most = min(worker.num_requests for worker in workers) + _WORTH_OF_AN_ADAPTER
        holders = [w for w in workers if digest in w.adapter_digests and w.num_requests <= most]
        workers = holders or workers
    return policy.best(workers, prompt)


def choose_policies(registry: Roster, settings: Settings) -> tuple[Policy, Policy]:
    """For the context phase, and for the rest."""

    def policy_for(role: Role) -> Policy:
        name = _policy_name(registry, settings, role)
        if name == "kv_cache_aware":
            return KvCacheAware(registry.cache_index, _is_conditional(settings))
        return {"round_robin": RoundRobin, "load_balancing": LoadBalancing}[name]()

    return policy_for("context"), policy_for("generation")


def watch_caches(registry: Roster, settings: Settings) -> None:
    """Only those that matter to a choice, as the fleets are now. Once watched, always."""
    contexts = [worker for worker in registry.workers if worker.duty == "context"]
    decoders = [worker for worker in registry.workers if worker.duty in ("generation", "mixed")]
    wanted = [w for w in decoders if w.duty == "generation"] if _is_conditional(settings) else []
    rivals: dict[Role, list[RemoteWorker]] = {"context": contexts, "generation": decoders}
    for role, workers in rivals.items():
        if len(workers) > 1 and _policy_name(registry, settings, role) == "kv_cache_aware":
            wanted += workers
    for worker in wanted:
        if not worker.cache.is_watched:
            worker.cache.is_watched = True
            worker.cache.set_info(worker.info)
            worker.outbox.wake()  # its next orders ask for events


def _policy_name(registry: Roster, settings: Settings, role: Role) -> RoutingPolicy:
    """Mixed workers compete with a fleet for its requests, under that fleet's policy."""
    return settings.fleets[role if role in registry.listed_roles else "mixed"].router.type


def _is_conditional(settings: Settings) -> bool:
    return settings.router.conditional_disagg_config.max_local_prefill_length > 0
