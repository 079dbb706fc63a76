"""Picks the worker with the fewest requests, from any router. Ties go round robin."""

from collections.abc import Sequence

from ...registry.cache_index import Prompt
from ...registry.remote_worker import RemoteWorker
from .round_robin import RoundRobin


class LoadBalancing(RoundRobin):
    def select(self, workers: Sequence[RemoteWorker], prompt: Prompt) -> RemoteWorker:
        fewest = min(worker.num_requests for worker in workers)
        return super().select([w for w in workers if w.num_requests == fewest], prompt)
