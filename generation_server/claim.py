"""The reader's side of a `Claim` stream."""

import asyncio
import contextlib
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
    """Its methods raise `AioRpcError` if the owner refuses or is gone.

    The owner answers every message, so a frozen one is a `TransferError` after `silence_s`.
    """

    def __init__(self, stub: KvTransferStub, silence_s: float) -> None:
        self._call = stub.Claim()
        self._silence_s = silence_s
        self._heartbeat_s = 0.0

    async def open(self, request: ClaimOpen) -> BlockRange:
        blocks = (await self._ask(ClaimRequest(open=request))).blocks
        self._heartbeat_s = min(blocks.lease_timeout_ms / 1000 / 3, self._silence_s / 5)
        return blocks

    async def hold_until(self, future: asyncio.Future[T]) -> T:
        """Keep the lease alive while waiting. Cancelling this leaves `future` running."""
        while not future.done():
            await asyncio.wait([future], timeout=self._heartbeat_s)
            if not future.done():
                await self._ask(ClaimRequest(heartbeat=ClaimHeartbeat()))
        return future.result()

    async def confirm(self) -> None:
        """Returns only if the lease has held all along."""
        if not (await self._ask(ClaimRequest(done=ClaimDone()))).HasField("confirmation"):
            raise TransferError("the owner did not confirm the lease")

    def close(self) -> None:
        """Voids the lease, if it was not confirmed."""
        self._call.cancel()

    async def _ask(self, request: ClaimRequest) -> ClaimResponse:
        try:
            async with asyncio.timeout(self._silence_s):
                with contextlib.suppress(asyncio.InvalidStateError):  # reading tells why it ended
                    await self._call.write(request)
                response = await self._call.read()
        except TimeoutError:
            limit = f"freeze_timeout_s ({self._silence_s:g})"
            raise TransferError(f"the owner did not answer within {limit}") from None
        if not isinstance(response, ClaimResponse):
            raise TransferError("the owner ended the claim")
        return response
