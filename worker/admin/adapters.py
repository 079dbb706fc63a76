"""A worker's `Admin` calls that load and unload adapters."""

from splitserve.v1 import admin_pb2 as pb
from splitserve.v1.worker_pb2 import FleetState, LoadedAdapter

from ...core.protocol.checks import refuse_unknown_fields
from ..worker import Worker
from .carried_state import carry
from .outcome import outcome_of


class AdapterAdmin:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    async def LoadLoraAdapter(
        self, request: pb.LoadLoraAdapterRequest, context: object
    ) -> pb.LoadLoraAdapterResponse:
        refuse_unknown_fields(request, "request")
        entry = await self._worker.adapters.load(
            request.lora_name, request.lora_path, request.version
        )
        loaded = LoadedAdapter(entry=entry, path=request.lora_path)
        carry(self._worker, FleetState(adapters=[loaded]))
        return pb.LoadLoraAdapterResponse(workers=[outcome_of(self._worker, adapter=entry)])

    async def UnloadLoraAdapter(
        self, request: pb.UnloadLoraAdapterRequest, context: object
    ) -> pb.UnloadLoraAdapterResponse:
        refuse_unknown_fields(request, "request")
        entry = self._worker.adapters.unload(request.lora_name, request.version)
        carry(self._worker, FleetState(adapters=[LoadedAdapter(entry=entry)]))
        return pb.UnloadLoraAdapterResponse(workers=[outcome_of(self._worker, adapter=entry)])
