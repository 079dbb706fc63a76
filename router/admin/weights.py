"""Updating a fleet's weights: every worker checks the update before any applies it."""

import asyncio
import contextlib
import copy
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from typing import Any

import grpc
from grpc import StatusCode

from splitserve.v1 import admin_pb2 as pb
from splitserve.v1.admin_pb2 import WorkerOutcome
from splitserve.v1.weights_pb2 import UpdateRequest, UpdateResponse
from splitserve.v1.weights_pb2_grpc import WeightsStub
from splitserve.v1.worker_pb2 import FleetState, WeightsVersion, WorkerInfo

from ...core.protocol.admin import (
    PIECE_BYTES,
    check_mode,
    check_upload_size,
    complete_group,
    not_applied,
    read_upload,
    update_timed_out,
    waits_for_requests,
)
from ...core.serving.channels import ChannelFactory
from ...core.utils.async_utils import run_shielded
from ...core.utils.errors import RequestError, invalid, unavailable
from ..registry.fleet_state import FleetStateTracker
from ..registry.remote_worker import RemoteWorker
from .control import FleetControl, in_stages, reported
from .fan_out import FanOut, Outcomes, failure_of, is_down, unless_lost

_Source = Callable[[], Iterable[UpdateRequest]]


class UpdateStream:
    """One worker's part in an update. No method raises: after an `error`, they do nothing."""

    def __init__(self, worker: RemoteWorker, channels: ChannelFactory) -> None:
        self.worker = worker
        self.error = None if worker.is_connected else is_down(worker)
        self.reply = UpdateResponse()
        self._channel = channels.open(worker.address, worker.host_name)
        self._call = WeightsStub(self._channel).Update()

    @property
    def is_lost(self) -> bool:
        return self.error is not None and self.error.status == StatusCode.UNAVAILABLE

    async def send(self, steps: Iterable[UpdateRequest]) -> None:
        """Send one step's messages and wait for the answer. With none, end the stream."""
        if self.error is None:
            try:
                self.reply = await unless_lost(self.worker, self._ask(steps))
            except RequestError as error:
                self.error = error
                self._call.cancel()

    async def end(self, error: RequestError | None = None) -> WorkerOutcome:
        """Let the worker resume. `error` is for one that did not fail, but was not updated."""
        await self.send(())
        await self._channel.close()
        if self.error is not None:
            return failure_of(self.worker, self.error)
        outcome = self.reply.outcome
        outcome.address = self.worker.address
        if error is not None:
            outcome.error.CopyFrom(error.to_proto())
        return outcome

    async def _ask(self, steps: Iterable[UpdateRequest]) -> UpdateResponse:
        # If the call has ended, reading tells why.
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            is_end = True
            for step in steps:
                is_end = False
                await self._call.write(step)
            if is_end:
                await self._call.done_writing()
        if not isinstance(reply := await self._call.read(), UpdateResponse):
            raise unavailable("It ended the update.")
        return reply


class FleetWeights:
    def __init__(self, fan_out: FanOut, control: FleetControl, max_upload_bytes: int) -> None:
        self.max_upload_bytes = max_upload_bytes
        self._fan_out, self._known, self._control = fan_out, fan_out.fleet_state, control
        self.update_lock = asyncio.Lock()

    async def UpdateWeightsFromDisk(self, request: pb.UpdateWeightsFromDiskRequest) -> Outcomes:
        if not request.model_path:
            raise invalid("model_path", "is required")
        steps = [UpdateRequest(model_path=request.model_path)]
        return await self._update(request, lambda: steps, request.model_path)

    async def UpdateWeightsFromTensor(
        self, messages: AsyncIterator[pb.UpdateWeightsFromTensorRequest]
    ) -> Outcomes:
        request, arriving = await read_upload(messages)
        self._fan_out.named_in(request)
        pieces, size_bytes = list[bytes](), 0
        async for piece in arriving:
            check_upload_size(size_bytes := size_bytes + len(piece), self.max_upload_bytes)
            pieces.append(piece)
        return await self.update_from_pieces(request, pieces)

    async def update_from_pieces(
        self, request: pb.UpdateWeightsFromTensorRequest, pieces: Sequence[bytes]
    ) -> Outcomes:
        if not any(pieces):
            raise invalid("data", "is required: the bytes of a safetensors file")

        def steps() -> Iterator[UpdateRequest]:
            for piece in pieces:
                for start in range(0, len(piece), PIECE_BYTES):
                    yield UpdateRequest(data=piece[start : start + PIECE_BYTES])
            yield UpdateRequest(data=b"")

        return await self._update(request, steps)

    async def InitWeightsUpdateGroup(self, request: pb.InitWeightsUpdateGroupRequest) -> Outcomes:
        workers, calls = self._fan_out.named_in(request), []
        complete_group(request, sum(worker.is_connected for worker in workers))
        for worker in workers:
            own = copy.deepcopy(request)
            calls.append(self._fan_out.call_one(worker, "InitWeightsUpdateGroup", own))
            request.rank_offset += worker.is_connected
        return await asyncio.gather(*calls)

    async def UpdateWeightsFromDistributed(
        self, request: pb.UpdateWeightsFromDistributedRequest
    ) -> Outcomes:
        return await self._update(request, lambda: [UpdateRequest(broadcast=request)])

    async def _update(self, request: Any, source: _Source, model_path: str = "") -> Outcomes:
        workers, is_for_all = self._fan_out.named_in(request), not request.HasField("worker")
        check_mode(request.mode)

        async def update() -> Outcomes:
            if is_for_all:
                await self._known.file.check()
            async with self.update_lock:
                streams = [UpdateStream(worker, self._fan_out.channels) for worker in workers]
                await asyncio.gather(*(stream.send(source()) for stream in streams))
                barrier, version = self._fan_out.registry.barrier, None
                with barrier.closed() if is_for_all else contextlib.nullcontext():
                    try:
                        version = self._next_version(streams, model_path) if is_for_all else None
                        outcomes = await self._apply(streams, request.mode, version)
                    except RequestError as error:
                        outcomes = await asyncio.gather(*(s.end(error) for s in streams))
                    await reported(workers, outcomes)
                if version and any(not outcome.HasField("error") for outcome in outcomes):
                    await self._known.commit(FleetState(weights=version))
                return outcomes

        return await run_shielded(update())

    def _next_version(self, streams: list[UpdateStream], model_path: str) -> WeightsVersion:
        """Raises if the update is not to be applied. Lost and outdated workers have no say."""
        known = self._known
        present = [stream for stream in streams if not stream.is_lost]
        voters = [stream for stream in present if not stream.worker.is_outdated] or present
        if not voters or any(stream.error for stream in voters):
            raise not_applied("another worker could not take it")
        first = max(voters, key=lambda stream: _closeness(known, stream))
        if not first.reply.is_whole:
            _check_base(known, [stream.worker.info for stream in voters])
        elif len({stream.reply.weights_digest for stream in voters}) > 1:
            raise not_applied("the workers found different weights in it")
        infos = [stream.worker.info for stream in streams]
        return known.next_weights(first.reply.weights_digest, model_path, infos)

    async def _apply(
        self, streams: list[UpdateStream], mode: pb.PauseMode, version: WeightsVersion | None
    ) -> Outcomes:
        """With no version, the update is one worker's own. Raises if none has applied it."""
        updating = {
            stream.worker: stream
            for stream in streams
            if version is None or stream.reply.weights_digest == version.weights_digest
        }
        if version is not None:
            if not await self._control.settle_requests(mode or pb.PAUSE_MODE_WAIT):
                raise update_timed_out()
        else:  # it has not missed the fleet's last update either, unless it had before
            (worker, *_), known = updating, self._known
            version = WeightsVersion() if worker.is_outdated else known.weights
        # If requests are to finish, context servers pause first, so other routers' hand-offs end.
        pause, waits = [UpdateRequest(pause=mode)], waits_for_requests(mode)
        await in_stages(list(updating), lambda w: updating[w].send(pause), contexts_first=waits)
        if any(stream.error and not stream.is_lost for stream in updating.values()):
            raise not_applied("another worker could not pause for it")
        commit = [UpdateRequest(commit=version)]
        await asyncio.gather(*(stream.send(commit) for stream in updating.values()))
        behind = not_applied("it had other weights than the fleet. It will fetch the new ones")
        return await asyncio.gather(
            *(s.end(None if s.worker in updating else behind) for s in streams)
        )


def _check_base(known: FleetStateTracker, workers: list[WorkerInfo]) -> None:
    """A partial update needs exactly one fleet version to build on."""
    bases = {
        info.cache_state.weights_digest
        for info in workers
        if known.has_current_weights(info)
        or not (info.cache_state.is_updated or known.is_outdated(info))
    }
    if len(bases) > 1:
        raise not_applied("the fleet is in a roll between checkpoints, so it must have all weights")
    if known.weights.number and not bases:
        raise not_applied("no worker has the current weights, so it must have them all")


def _closeness(known: FleetStateTracker, stream: UpdateStream) -> tuple[bool, bool]:
    """A partial update builds on the fleet's weights, and not on one worker's own."""
    info = stream.worker.info
    return known.has_current_weights(info), not info.cache_state.is_updated
