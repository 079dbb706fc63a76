"""Bringing workers that join, as a restarted one does, into the fleet's state."""

import asyncio

from splitserve.v1.fleet_pb2 import SyncRequest

from ...core.protocol.admin import BUSY
from ...core.utils.errors import RequestError
from ..registry.remote_worker import RemoteWorker
from ..registry.worker_registry import RegistryListener, WorkerRegistry
from .fan_out import FanOut

_FIRST_DELAY_S, _LONGEST_DELAY_S = 0.25, 2.0


class Restore(RegistryListener):
    def __init__(self, registry: WorkerRegistry, fan_out: FanOut) -> None:
        self._registry = registry
        self._fan_out = fan_out
        self._tasks: dict[RemoteWorker, asyncio.Task[None]] = {}
        registry.listeners.append(self)

    def on_unrestored(self, worker: RemoteWorker) -> None:
        if worker not in self._tasks:
            self._tasks[worker] = asyncio.create_task(self._run(worker))

    async def _run(self, worker: RemoteWorker) -> None:
        """Until the worker says on its stream that it has the state, which lets it in."""
        delay_s = _FIRST_DELAY_S
        try:
            while worker.is_unrestored and worker.is_connected:
                try:
                    await self._fan_out.sync(worker, self._request_for(worker))
                except RequestError as error:
                    problem = f"it cannot take on the fleet's state. {error.message}"
                    if worker.is_unrestored and error.message != BUSY:
                        worker.set_unrestored(problem)
                await asyncio.sleep(delay_s)
                delay_s = min(2 * delay_s, _LONGEST_DELAY_S)
        finally:
            del self._tasks[worker]

    def _request_for(self, worker: RemoteWorker) -> SyncRequest:
        registry = self._registry
        request = SyncRequest(state=registry.fleet_state.missed_by(worker.info))
        carriers = [each.info.fleet_state for each in registry.workers if each.is_connected]
        carried = {adapter.entry.digest for state in carriers for adapter in state.adapters}
        for digest in {adapter.entry.digest for adapter in request.state.adapters} - carried:
            if digest and registry.adapters.get(digest) is None:
                request.missing_adapters.append(digest)
        return request
