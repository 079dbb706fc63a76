"""Picks the worker whose last turn was longest ago, which stays fair as workers come and go."""

import itertools
from collections.abc import Sequence

from ....core.config.settings import RouterSettings
from ...registry.cache_index import CacheIndex, Prompt
from ...registry.remote_worker import RemoteWorker
from .base import Policy


class RoundRobin(Policy):
    def __init__(self, cache_index: CacheIndex, settings: RouterSettings) -> None:
        super().__init__(cache_index, settings)
        self._turns = itertools.count(1)
        self._last_turn: dict[int, int] = {}  # by `CacheView.number`, which is reused

    def select(self, workers: Sequence[RemoteWorker], prompt: Prompt) -> RemoteWorker:
        return min(workers, key=lambda worker: self._last_turn.get(worker.cache.number, 0))

    def on_assigned(self, worker: RemoteWorker, request_id: int, prompt: Prompt) -> None:
        self._last_turn[worker.cache.number] = next(self._turns)
