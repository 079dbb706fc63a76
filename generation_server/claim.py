"""The reader's side of a `Claim` stream."""

import asyncio
from typing import TypeVar

from splitserve.v1.kv_transfer_pb2 import (
    BlockRange,
    ClaimDone,
    ClaimHeartbeat,
    ClaimOpen,
    ClaimRequest,
    ClaimResponse,
)
from splitserve.v1.kv_transfer_pb2_grpc import KvTransferStub

from ..kvtransfer.link import TransferError

T = TypeVar("T")


class Claim:
    """Its methods raise `AioRpcError` if the owner refuses or is gone."""

    def __init__(self, stub: KvTransferStub) -> None:
        self._call = stub.Claim()
        self._heartbeat_s = 0.0

    async def open(self, request: ClaimOpen) -> BlockRange:
        await self._send(ClaimRequest(open=request))
        blocks = (await self._receive()).blocks
        self._heartbeat_s = blocks.lease_timeout_ms / 1000 / 3
        return blocks

    async def hold_until(self, future: asyncio.Future[T]) -> T:
        """Keep the lease alive while waiting. Cancelling this leaves `future` running."""
        while not future.done():
            await asyncio.wait([future], timeout=self._heartbeat_s)
            if not future.done():
                await self._send(ClaimRequest(heartbeat=ClaimHeartbeat()))
        return future.result()

    async def confirm(self) -> None:
        """Returns only if the lease has held all along."""
        await self._send(ClaimRequest(done=ClaimDone()))
        if not (await self._receive()).HasField("confirmation"):
            raise TransferError("the owner did not confirm the lease")

    def close(self) -> None:
        """Voids the lease, if it was not confirmed."""
        self._call.cancel()

    async def _send(self, request: ClaimRequest) -> None:
        try:
            await self._call.write(request)
        except asyncio.InvalidStateError:  # the call has ended, and reading raises the reason
            await self._receive()

    async def _receive(self) -> ClaimResponse:
        response = await self._call.read()
        if not isinstance(response, ClaimResponse):
            raise TransferError("the owner ended the claim")
        return response
