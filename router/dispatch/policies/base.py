"""The interface of a routing policy, and finding one by its name."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Sequence

from ....core.config.settings import RouterSettings, RoutingPolicy
from ...registry.cache_index import CacheIndex, Prompt
from ...registry.remote_worker import RemoteWorker

_ADAPTER_BONUS = 4  # requests by which a worker that has the adapter may be busier than the idlest


class Policy(ABC):
    uses_cache_index = False
    """Workers send cache events only if this is set. Otherwise the index stays empty."""

    def __init__(self, cache_index: CacheIndex, settings: RouterSettings) -> None:
        self.cache_index = cache_index

    @abstractmethod
    def select(self, workers: Sequence[RemoteWorker], prompt: Prompt) -> RemoteWorker:
        """Pick one of a non-empty list. The pick may be discarded, so change no state here."""

    def on_assigned(self, worker: RemoteWorker, request_id: int, prompt: Prompt) -> None:  # noqa: B027
        """Called once a request has been assigned to a worker."""

    def choose(self, workers: Sequence[RemoteWorker], prompt: Prompt) -> RemoteWorker:
        """Call `select`, preferring the workers that already hold the request's adapter."""
        if digest := prompt.adapter_digest:
            most = min(worker.num_requests for worker in workers) + _ADAPTER_BONUS
            holders = [w for w in workers if digest in w.adapter_digests and w.num_requests <= most]
            workers = holders or workers
        return self.select(workers, prompt)


def policy_class(name: RoutingPolicy) -> type[Policy]:
    module = importlib.import_module(f".{name}", __package__)
    return getattr(module, name.title().replace("_", ""))
