"""Brings a worker that has missed changes, as a restarted one has, up to date with its fleet."""

import asyncio
import copy
import random

from splitserve.v1.admin_pb2 import PAUSE_MODE_UNSPECIFIED
from splitserve.v1.fleet_pb2 import SyncRequest
from splitserve.v1.weights_pb2 import UpdateRequest

from ...core.protocol.admin import BUSY
from ...core.utils.errors import RequestError, unavailable
from ..registry.remote_worker import RemoteWorker
from ..registry.worker_registry import RegistryListener
from .fan_out import FanOut
from .weights import UpdateStream

_FIRST_DELAY_S, _MAX_RESTORE_DELAY_S, _MAX_FETCH_DELAY_S = 0.25, 2.0, 10.0


class WorkerRecovery(RegistryListener):
    def __init__(self, fan_out: FanOut, update_lock: asyncio.Lock) -> None:
        """Weights are fetched under `update_lock`, and so never during an update by this router."""
        self._fan_out, self._registry, self._known = fan_out, fan_out.registry, fan_out.fleet_state
        self._update_lock = update_lock
        self._restores: dict[RemoteWorker, asyncio.Task[None]] = {}
        self._fetching: asyncio.Task[None] | None = None
        self._registry.listeners.append(self)

    def on_unrestored(self, worker: RemoteWorker) -> None:
        if worker not in self._restores:
            self._restores[worker] = asyncio.create_task(self._restore(worker))

    def on_outdated(self) -> None:
        if self._fetching is None or self._fetching.done():
            self._fetching = asyncio.create_task(self._fetch_all())

    async def _restore(self, worker: RemoteWorker) -> None:
        """Send the fleet's state until the worker reports on its stream that it has it."""
        delay_s = _FIRST_DELAY_S
        try:
            while worker.is_unrestored and worker.is_connected:
                try:
                    await self._fan_out.sync(worker, self._sync_request(worker))
                except RequestError as error:
                    problem = f"it cannot take on the fleet's state. {error.message}"
                    if worker.is_unrestored and error.message != BUSY:
                        worker.set_unrestored(problem)
                await asyncio.sleep(delay_s)
                delay_s = min(2 * delay_s, _MAX_RESTORE_DELAY_S)
        finally:
            del self._restores[worker]

    def _sync_request(self, worker: RemoteWorker) -> SyncRequest:
        request = SyncRequest(state=self._known.missed_by(worker.info))
        states = [each.info.fleet_state for each in self._connected()]
        held = {adapter.entry.digest for state in states for adapter in state.adapters}
        for digest in {adapter.entry.digest for adapter in request.state.adapters} - held:
            if digest and self._registry.adapters.get(digest) is None:
                request.missing_adapters.append(digest)
        return request

    async def _fetch_all(self) -> None:
        delay_s = _FIRST_DELAY_S
        while True:
            await asyncio.sleep(delay_s)
            async with self._update_lock:
                if not (workers := [w for w in self._connected() if w.is_outdated]):
                    return
                awake = [worker for worker in workers if worker.state != "sleeping"]
                await asyncio.gather(*map(self._fetch_weights, awake))
            delay_s = min(2 * delay_s, _MAX_FETCH_DELAY_S) if awake else _FIRST_DELAY_S

    async def _fetch_weights(self, worker: RemoteWorker) -> None:
        """Try a peer before the checkpoint, which may have been overwritten."""
        known, error = self._known, unavailable("No worker has them.")
        peers = [w for w in self._connected() if known.has_current_weights(w.info)]
        peers.sort(key=lambda peer: (peer.state == "sleeping", random.random()))
        sources = [UpdateRequest(peer=peer.peer_address, is_catch_up=True) for peer in peers[:1]]
        if model_path := known.weights.model_path:
            sources.append(UpdateRequest(model_path=model_path, is_catch_up=True))
        for source in sources:
            if (error := await self._fetch_from(worker, source)) is None:
                return
        if worker.is_outdated and error.message != BUSY:
            problem = f"it has old weights, and could not fetch the new. {error.message}"
            hint = "Send an update that has all of the weights"
            if known.file.was_taken:
                hint += f", or stop the fleet and delete {known.file.path}"
            worker.set_outdated(f"{problem} {hint}")

    async def _fetch_from(self, worker: RemoteWorker, source: UpdateRequest) -> RequestError | None:
        version, error = copy.deepcopy(self._known.weights), None  # it may change meanwhile
        stream = UpdateStream(worker, self._fan_out.channels)
        await stream.send([source])
        if stream.reply.weights_digest == version.weights_digest:
            await stream.send([UpdateRequest(pause=PAUSE_MODE_UNSPECIFIED)])
            await stream.send([UpdateRequest(commit=version)])
        else:
            error = unavailable(f"{source.peer or source.model_path} has other weights by now.")
        await stream.end()
        return stream.error or error

    def _connected(self) -> list[RemoteWorker]:
        return [worker for worker in self._registry.workers if worker.is_connected]
