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
from ..servicer import Outcome, check_request, describe_outcome
from .manager import WeightManager
from .sources import WeightSources, as_refusal, serve_weight

_DEFAULT_NUM_ROWS = 100
_MAX_ELEMENTS = 1 << 21


class WeightsAdmin:
    """Part of `Admin`, all of `Weights`, and `Worker.ReadWeights`."""

    def __init__(self, worker: Worker, manager: WeightManager, sources: WeightSources) -> None:
        self._worker = worker
        self._pauses = worker.pauses
        self._manager = manager
        self._sources = sources

    async def UpdateWeightsFromDisk(self, request: pb.UpdateWeightsFromDiskRequest) -> Outcome:
        return await self._update(lambda: self._sources.from_disk(request.model_path), request.mode)

    async def UpdateWeightsFromTensor(
        self, messages: AsyncIterator[pb.UpdateWeightsFromTensorRequest]
    ) -> Outcome:
        request, pieces = await read_upload(messages)
        check_request(self._worker, request)
        return await self._update(lambda: self._sources.from_bytes(pieces), request.mode)

    async def InitWeightsUpdateGroup(self, request: pb.InitWeightsUpdateGroupRequest) -> Outcome:
        self._manager.check_access()
        complete_group(request, num_workers=1)
        await self._sources.join(request)

    async def UpdateWeightsFromDistributed(
        self, request: pb.UpdateWeightsFromDistributedRequest
    ) -> Outcome:
        return await self._update(lambda: self._sources.from_broadcast(request), request.mode)

    async def GetWeightsByName(self, request: pb.GetWeightsByNameRequest) -> Outcome:
        self._manager.check_access()
        parameters = self._manager.model.parameters
        with as_refusal("name"):
            name = find_name(parameters, request.name)
        length, width = (*parameters.places[name].shape, 1)[:2]
        count = request.truncate_size if request.HasField("truncate_size") else _DEFAULT_NUM_ROWS
        if request.offset >= length:
            raise invalid("offset", f"must be under {length}, not {request.offset}")
        rows = range(length)[request.offset :][:count]
        if not 0 < len(rows) * width <= _MAX_ELEMENTS:
            raise invalid("truncate_size", f"must be from 1 to {_MAX_ELEMENTS // width} here")
        elements, scales, _ = await self._manager.read(lambda: parameters.read(name, rows))
        weight = to_tensor(dequantize(elements, scales).numpy())
        return pb.WorkerOutcome(weight=weight)

    async def send_weights(self, context: ServicerContext) -> None:
        """If they change meanwhile, the receiver's digest matches no version."""
        parameters = self._manager.model.parameters
        self._manager.check_access()
        for name in parameters.places:
            for piece in await self._manager.read(
                functools.partial(serve_weight, parameters, name)
            ):
                await context.write(piece)

    async def Update(self, steps: AsyncIterator[UpdateRequest], context: ServicerContext) -> None:
        await run_shielded(self._update_in_steps(steps, context))

    async def _update_in_steps(
        self, steps: AsyncIterator[UpdateRequest], context: ServicerContext
    ) -> None:
        """A router's update. The pause ends with the stream, so it cannot outlive the router."""
        self._manager.check_access()
        first, lock = await anext(steps, UpdateRequest()), self._manager.update_lock
        async with lock.for_catch_up() if first.is_catch_up else lock.for_operator():
            update = await self._stage(first, steps)
            await self._manager.prepare_for_update()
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
        reply.outcome.CopyFrom(describe_outcome(self._worker))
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

    async def _update(self, stage: Callable[[], Awaitable[NewWeights]], mode: pb.PauseMode) -> None:
        async def run() -> None:
            async with self._manager.update_lock.for_operator():
                update = await stage()
                await self._manager.prepare_for_update()
                try:
                    await self._apply(update, WeightsVersion(), keeps=await self._pause(mode))
                finally:
                    self._end_update(update)

        self._manager.check_access()
        await run_shielded(run())

    async def _pause(self, mode: pb.PauseMode) -> bool:
        """Returns whether requests continue on the new weights, which needs the mode `keep`."""
        pauses, waits = self._pauses, waits_for_requests(mode)
        if await pauses.begin("updating", pb.PAUSE_MODE_WAIT if waits else mode):
            raise update_timed_out()
        if mode == pb.PAUSE_MODE_KEEP or (not mode and pauses.keeps_requests):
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
        async with self._manager.update_lock.no_preemption():
            await self._manager.apply(update, version if version.number else None, keeps)

    def _end_update(self, update: NewWeights) -> None:
        self._pauses.end("updating")
        update.values.clear()
        return_free_heap()
