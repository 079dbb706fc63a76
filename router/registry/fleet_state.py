"""A router's knowledge of its fleet's state, which it merges from workers and from its file."""

import asyncio
import logging
from collections.abc import Callable

from splitserve.v1.worker_pb2 import FleetState, WorkerInfo

from ...core.protocol.fleet_state import STOPS, merge, next_stamp, updates_in, values_under
from ...core.utils.errors import RequestError
from .remote_worker import RemoteWorker
from .state_file import StateFile

logger = logging.getLogger(__name__)


class KnownState:
    def __init__(self, file: StateFile, workers: Callable[[], list[RemoteWorker]]) -> None:
        self.state = FleetState()
        self.file = file
        self.is_stopped = False
        """Whether the whole fleet is paused, or has released some memory."""
        self.watchers: list[Callable[[FleetState], None]] = []
        """Called with whatever is new."""
        self.followers: list[Callable[[FleetState], None]] = []
        """Likewise, unless it comes from a call on this router."""
        self._workers = workers
        self._writes = set[asyncio.Task[None]]()
        self._last_problem = ""

    def next_stamp(self) -> int:
        """To be taken as a call begins, so that of two calls the later one stands."""
        return next_stamp(self.state)

    def learn(self, state: FleetState, is_own: bool = False) -> bool:
        """Returns whether any of it was news."""
        if not (news := merge(self.state, state)).ListFields():
            return False
        self.is_stopped = any(values_under(STOPS, self.state).values())
        for watcher in self.watchers + ([] if is_own else self.followers):
            watcher(news)
        if news.adapters or news.HasField("weights"):
            self.store_soon()
        return True

    def missed_by(self, info: WorkerInfo) -> FleetState | None:
        news = updates_in(self.state, info.fleet_state)
        return news if news.ListFields() else None

    async def store(self) -> None:
        """Raises `RequestError`."""
        digests = [worker.info.checkpoint_digest for worker in self._workers()]
        await self.file.write(self.state, digests)

    def store_soon(self) -> None:
        if self.state.adapters or self.state.weights.number:
            self._writes.add(task := asyncio.create_task(self._store_or_warn()))
            task.add_done_callback(self._writes.discard)

    async def _store_or_warn(self) -> None:
        try:
            await self.store()
        except RequestError as error:
            if error.message != self._last_problem:
                logger.warning("%s", error.message)
            self._last_problem = error.message
