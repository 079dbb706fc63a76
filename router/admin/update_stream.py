"""One worker's part in an update of the weights, as its router drives it."""

import asyncio
import contextlib
from collections.abc import Iterable

import grpc
from grpc import StatusCode

from splitserve.v1.admin_pb2 import WorkerOutcome
from splitserve.v1.weights_pb2 import UpdateRequest, UpdateResponse
from splitserve.v1.weights_pb2_grpc import WeightsStub

from ...core.serving.channels import ChannelFactory
from ...core.utils.errors import RequestError, unavailable
from ..registry.remote_worker import RemoteWorker
from .fan_out import failure_of, is_down, unless_lost


class UpdateStream:
    """No method raises. After a failure, which is kept in `error`, they do nothing."""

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
