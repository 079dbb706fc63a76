"""A fleet's adapters. The router keeps a copy of each, to give to any worker that lacks it."""

import asyncio
import contextlib
import logging

from grpc import StatusCode

from splitserve.v1 import admin_pb2 as pb
from splitserve.v1.adapters_pb2 import AdapterEntry, AdapterPiece
from splitserve.v1.worker_pb2 import FleetState, GetAdapterRequest, LoadedAdapter
from splitserve.v1.worker_pb2_grpc import WorkerStub

from ...core.adapters.adapter import Adapter, join_pieces
from ...core.adapters.store import unknown_adapter
from ...core.protocol.checks import refuse_unknown_fields
from ...core.utils.async_utils import run_in_background
from ...core.utils.errors import RequestError, unavailable
from ..registry.remote_worker import RemoteWorker
from ..registry.worker_registry import RegistryListener
from .fan_out import FanOut, Outcomes, unless_lost

logger = logging.getLogger(__name__)

_GONE = "lora_config names an adapter that no server has any more. Send or load it again."


class FleetAdapters(RegistryListener):
    def __init__(self, fan_out: FanOut) -> None:
        self._fan_out, self._registry = fan_out, fan_out.registry
        self._store = self._registry.adapters
        self._fetching = asyncio.Lock()
        self._registry.listeners.append(self)

    async def LoadLoraAdapter(self, request: pb.LoadLoraAdapterRequest) -> Outcomes:
        """One worker that can read it is enough. The others are sent it when they need it."""
        refuse_unknown_fields(request, "request")
        catalog = self._store.catalog
        catalog.check_new_name(request.lora_name, self._registry.model.name)
        await self._registry.fleet_state.file.check()
        request.version = catalog.next_version(request.lora_name)
        outcomes = await self._fan_out.call("LoadLoraAdapter", request, self._registry.workers)
        entries = [each.adapter for each in outcomes if each.HasField("adapter")]
        if not entries:
            errors = [RequestError.from_proto(each.error) for each in outcomes]
            refusals = [error for error in errors if error.status != StatusCode.UNAVAILABLE]
            raise refusals[0] if refusals else unavailable(self._registry.why_not_ready())
        self._store.update(entry := max(entries, key=lambda each: each.digest))  # as catalogs do
        for each in outcomes:
            if each.HasField("adapter") and each.adapter.digest != entry.digest:
                message = "lora_path has other weights on its host. It is given those of another."
                each.error.CopyFrom(RequestError(StatusCode.DATA_LOSS, message).to_proto())
        await self._find(entry.digest)
        loaded = LoadedAdapter(entry=entry, path=request.lora_path)
        await self._registry.fleet_state.commit(FleetState(adapters=[loaded]))
        return outcomes

    async def UnloadLoraAdapter(self, request: pb.UnloadLoraAdapterRequest) -> Outcomes:
        refuse_unknown_fields(request, "request")
        name, catalog = request.lora_name, self._store.catalog
        if catalog.find(name) is None:
            raise unknown_adapter(name, catalog)
        await self._registry.fleet_state.file.check()
        request.version = catalog.next_version(name)
        self._store.update(entry := AdapterEntry(name=name, version=request.version))
        outcomes = await self._fan_out.call("UnloadLoraAdapter", request, self._registry.workers)
        await self._registry.fleet_state.commit(FleetState(adapters=[LoadedAdapter(entry=entry)]))
        return outcomes

    def on_adapter_wanted(self, worker: RemoteWorker, digest: bytes) -> None:
        run_in_background(self._give(worker, digest))

    def on_new_adapter(self, entry: AdapterEntry) -> None:
        """Fetch a copy, so that it outlives the workers that have it."""
        if entry.name and entry.digest:
            run_in_background(self._find(entry.digest, only_if_room=True))

    async def _give(self, worker: RemoteWorker, digest: bytes) -> None:
        adapter = await self._find(digest)
        pieces = adapter.pieces() if adapter else iter([AdapterPiece(digest=digest, problem=_GONE)])
        try:
            async with self._registry.channels.open(worker.address, worker.host_name) as channel:
                await unless_lost(worker, WorkerStub(channel).PutAdapter(pieces))
        except RequestError as error:
            logger.warning("%s could not be given an adapter: %s", worker.info.id, error.message)

    async def _find(self, digest: bytes, only_if_room: bool = False) -> Adapter | None:
        """The router's own copy, which it fetches from a worker if it has none."""
        if (adapter := self._store.get(digest)) is not None:
            return adapter
        async with self._fetching:
            if (adapter := self._store.get(digest)) or (only_if_room and self._store.is_full):
                return adapter
            workers = [worker for worker in self._registry.workers if worker.admitted_id]
            # One that has evicted it may still have a request that holds it, or its folder.
            for worker in sorted(workers, key=lambda each: digest not in each.adapter_digests):
                with contextlib.suppress(RequestError):
                    adapter = await unless_lost(worker, self._fetch(worker, digest))
                    if adapter.digest == digest:
                        return self._store.put(adapter)
        return None

    async def _fetch(self, worker: RemoteWorker, digest: bytes) -> Adapter:
        async with self._registry.channels.open(worker.address, worker.host_name) as channel:
            pieces = WorkerStub(channel).GetAdapter(GetAdapterRequest(digest=digest))
            data = await join_pieces(pieces, self._store.max_bytes)
        return await asyncio.to_thread(Adapter, data)
