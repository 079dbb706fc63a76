"""A worker's calls that read and update its weights."""

import functools
from collections.abc import AsyncIterator, Awaitable, Callable

from grpc import StatusCode
from grpc.aio import ServicerContext

from splitserve.v1 import admin_pb2 as pb
from splitserve.v1.weights_pb2 import UpdateRequest, UpdateResponse
from splitserve.v1.worker_pb2 import WeightsVersion

from ....core.protocol.admin import (
    complete_group,
    not_applied,
    read_upload,
    update_timed_out,
    waits_for_requests,
)
from ....core.utils.async_utils import run_shielded
from ....core.utils.errors import RequestError, invalid
from ....core.utils.heap import return_free_heap
from ....core.utils.tensors import to_tensor
from ....kernels.quantization import dequantize
from ....models.loader.new_weights import NewWeights, find_name
from ...worker import Worker
from ..outcome import check_call, check_pausing_call, outcome_of
from .manager import WeightManager
from .sources import WeightSources, as_refusal, serve_weight

_DEFAULT_NUM_ROWS = 100
_MOST_ELEMENTS = 1 << 21


class WeightsAdmin:
    """Part of `Admin`, all of `Weights`, and `Worker.ReadWeights`."""

    def __init__(
        self, worker: Worker, weight_manager: WeightManager, sources: WeightSources
    ) -> None:
        self._worker = worker
        self._pauses = worker.pauses
        self._weight_manager = weight_manager
        self._sources = sources

    async def UpdateWeightsFromDisk(
        self, request: pb.UpdateWeightsFromDiskRequest, context: object
    ) -> pb.UpdateWeightsFromDiskResponse:
        check_pausing_call(self._worker, request)
        work = self._update(lambda: self._sources.from_disk(request.model_path), request.mode)
        return pb.UpdateWeightsFromDiskResponse(workers=[await run_shielded(work)])

    async def UpdateWeightsFromTensor(
        self, messages: AsyncIterator[pb.UpdateWeightsFromTensorRequest], context: object
    ) -> pb.UpdateWeightsFromTensorResponse:
        request, pieces = await read_upload(messages)
        check_pausing_call(self._worker, request)
        work = self._update(lambda: self._sources.from_bytes(pieces), request.mode)
        return pb.UpdateWeightsFromTensorResponse(workers=[await run_shielded(work)])

    async def InitWeightsUpdateGroup(
        self, request: pb.InitWeightsUpdateGroupRequest, context: object
    ) -> pb.InitWeightsUpdateGroupResponse:
        check_call(self._worker, request)
        self._weight_manager.check_access()
        complete_group(request, num_workers=1)
        await self._sources.join(request)
        return pb.InitWeightsUpdateGroupResponse(workers=[outcome_of(self._worker)])

    async def UpdateWeightsFromDistributed(
        self, request: pb.UpdateWeightsFromDistributedRequest, context: object
    ) -> pb.UpdateWeightsFromDistributedResponse:
        check_pausing_call(self._worker, request)
        work = self._update(lambda: self._sources.from_broadcast(request), request.mode)
        return pb.UpdateWeightsFromDistributedResponse(workers=[await run_shielded(work)])

    async def GetWeightsByName(
        self, request: pb.GetWeightsByNameRequest, context: object
    ) -> pb.GetWeightsByNameResponse:
        check_call(self._worker, request)
        self._weight_manager.check_access()
        parameters = self._weight_manager.model.parameters
        with as_refusal("name"):
            name = find_name(parameters, request.name)
        length, width = (*parameters.places[name].shape, 1)[:2]
        count = request.truncate_size if request.HasField("truncate_size") else _DEFAULT_NUM_ROWS
        if request.offset >= length:
            raise invalid("offset", f"must be under {length}, not {request.offset}")
        rows = range(length)[request.offset :][:count]
        if not 0 < len(rows) * width <= _MOST_ELEMENTS:
            raise invalid("truncate_size", f"must be from 1 to {_MOST_ELEMENTS // width} here")
        elements, scales, _ = await self._weight_manager.read(lambda: parameters.read(name, rows))
        weight = to_tensor(dequantize(elements, scales).numpy())
        return pb.GetWeightsByNameResponse(workers=[outcome_of(self._worker, weight=weight)])

    async def send_weights(self, context: ServicerContext) -> None:
        """If they change meanwhile, the digest that the reader arrives at is nobody's."""
        parameters = self._weight_manager.model.parameters
        self._weight_manager.check_access()
        for name in parameters.places:
            for piece in await self._weight_manager.read(
                functools.partial(serve_weight, parameters, name)
            ):
                await context.write(piece)

    async def Update(self, steps: AsyncIterator[UpdateRequest], context: ServicerContext) -> None:
        await run_shielded(self._follow(steps, context))

    async def _follow(self, steps: AsyncIterator[UpdateRequest], context: ServicerContext) -> None:
        """A router's update. The pause ends with the stream, so it cannot outlive the router."""
        self._weight_manager.check_access()
        first, turn = await anext(steps, UpdateRequest()), self._weight_manager.turn
        async with turn.borrow() if first.is_catch_up else turn.take():
            update = await self._stage(first, steps)
            self._weight_manager.check_weights()
            reply = UpdateResponse(weights_digest=update.digest(), is_whole=update.is_whole)
            await context.write(reply)
            keeps = False
            try:
                async for step in steps:
                    if step.HasField("pause"):
                        keeps = await self._pause(step.pause)
                    elif step.HasField("commit") and "updating" in self._pauses.reasons:
                        await self._apply(update, step.commit, keeps)
                    else:
                        raise invalid("step", "must be pause, and then commit")
                    await context.write(reply)
            finally:
                self._end_update(update)
        reply.outcome.CopyFrom(outcome_of(self._worker))
        await context.write(reply)

    async def _stage(self, first: UpdateRequest, steps: AsyncIterator[UpdateRequest]) -> NewWeights:
        sources = self._sources

        async def pieces() -> AsyncIterator[bytes]:
            data = first.data
            while data:
                yield data
                data = (await anext(steps, UpdateRequest())).data

        match first.WhichOneof("step"):
            case "model_path":
                return await sources.from_disk(first.model_path)
            case "data":
                return await sources.from_bytes(pieces())
            case "broadcast":
                return await sources.from_broadcast(first.broadcast)
            case "peer":
                return await sources.from_peer(first.peer)
        raise invalid("step", "must be a source at first")

    async def _update(
        self, stage: Callable[[], Awaitable[NewWeights]], mode: pb.PauseMode
    ) -> pb.WorkerOutcome:
        self._weight_manager.check_access()
        async with self._weight_manager.turn.take():
            update = await stage()
            self._weight_manager.check_weights()
            try:
                await self._apply(update, WeightsVersion(), keeps=await self._pause(mode))
            finally:
                self._end_update(update)
        return outcome_of(self._worker)

    async def _pause(self, mode: pb.PauseMode) -> bool:
        """Returns whether requests are to go on with the new weights, which takes a `keep`."""
        pauses, waits = self._pauses, waits_for_requests(mode)
        if await pauses.begin("updating", pb.PAUSE_MODE_WAIT if waits else mode):
            raise update_timed_out()
        if mode == pb.PAUSE_MODE_KEEP or (not mode and pauses.was_told_to_keep):
            return True
        if waits and self._worker.engine.num_requests:
            raise not_applied(
                "a pause has kept requests, whose answers would mix two versions. Give the update "
                "the mode keep or abort, or give the pause the mode wait"
            )
        return False

    async def _apply(self, update: NewWeights, version: WeightsVersion, keeps: bool) -> None:
        if 0 < version.number < self._worker.info.weights_version.number:
            raise RequestError(StatusCode.ABORTED, "It has had a later update.")
        async with self._weight_manager.turn.undisturbed():
            await self._weight_manager.apply(update, version if version.number else None, keeps)

    def _end_update(self, update: NewWeights) -> None:
        self._pauses.end("updating")
        update.values.clear()
        return_free_heap()
