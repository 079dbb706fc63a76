"""Having workers that missed an update, as a restarted one has, fetch the current weights."""

import asyncio
import random

from splitserve.v1.admin_pb2 import PAUSE_MODE_UNSPECIFIED
from splitserve.v1.weights_pb2 import UpdateRequest
from splitserve.v1.worker_pb2 import WeightsVersion

from ...core.protocol.admin import BUSY
from ...core.serving.channels import ChannelFactory
from ...core.utils.errors import RequestError, unavailable
from ..registry.remote_worker import RemoteWorker
from ..registry.worker_registry import RegistryListener, WorkerRegistry
from .update_stream import UpdateStream

_FIRST_DELAY_S, _LONGEST_DELAY_S = 0.25, 10.0


class CatchUp(RegistryListener):
    def __init__(
        self, registry: WorkerRegistry, dialer: ChannelFactory, turn: asyncio.Lock
    ) -> None:
        """No update of this router's runs while it has `turn`."""
        self._registry = registry
        self._dialer = dialer
        self._turn = turn
        self._task: asyncio.Task[None] | None = None
        registry.listeners.append(self)

    def on_outdated(self) -> None:
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        delay_s = _FIRST_DELAY_S
        while True:
            await asyncio.sleep(delay_s)
            async with self._turn:
                workers = [w for w in self._registry.workers if w.is_outdated and w.is_connected]
                if not workers:
                    return
                awake = [worker for worker in workers if worker.state != "sleeping"]
                await asyncio.gather(*map(self._catch_up, awake))
            delay_s = min(2 * delay_s, _LONGEST_DELAY_S) if awake else _FIRST_DELAY_S

    async def _catch_up(self, worker: RemoteWorker) -> None:
        error = unavailable("No worker has them.")
        for source in self._sources():
            if (error := await self._fetch(worker, source)) is None:
                return
        if worker.is_outdated and error.message != BUSY:
            problem = f"it has old weights, and could not fetch the new. {error.message}"
            file, mend = (
                self._registry.fleet_state.file,
                "Send an update that has all of the weights",
            )
            if file.was_taken:
                mend += f", or stop the fleet and delete {file.path}"
            worker.set_outdated(f"{problem} {mend}")

    def _sources(self) -> list[UpdateRequest]:
        """A peer comes before the checkpoint, which may have been written over."""
        known = self._registry.fleet_state
        peers = [
            w
            for w in self._registry.workers
            if w.is_connected and known.has_current_weights(w.info)
        ]
        peers.sort(key=lambda peer: (peer.state == "sleeping", random.random()))
        sources = [UpdateRequest(peer=peer.peer_address, is_catch_up=True) for peer in peers[:1]]
        if model_path := known.weights.model_path:
            sources.append(UpdateRequest(model_path=model_path, is_catch_up=True))
        return sources

    async def _fetch(self, worker: RemoteWorker, source: UpdateRequest) -> RequestError | None:
        version, error = WeightsVersion(), None
        version.CopyFrom(self._registry.fleet_state.weights)  # which may change meanwhile
        stream = UpdateStream(worker, self._dialer)
        await stream.send([source])
        if stream.reply.weights_digest == version.weights_digest:
            await stream.send([UpdateRequest(pause=PAUSE_MODE_UNSPECIFIED)])
            await stream.send([UpdateRequest(commit=version)])
        else:
            error = unavailable(f"{source.peer or source.model_path} has other weights by now.")
        await stream.end()
        return stream.error or error
