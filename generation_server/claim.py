"""The destination's side of a `Claim` stream."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import TypeVar

from splitserve.v1.kv_transfer_pb2 import (
    BlockRange,
    ClaimDone,
    ClaimHeartbeat,
    ClaimMore,
    ClaimOpen,
    ClaimRequest,
    ClaimResponse,
)
from splitserve.v1.kv_transfer_pb2_grpc import KvTransferStub

from ..kvtransfer.layout.transport import TransferError

T = TypeVar("T")


class Claim:
    """Its methods raise `AioRpcError` if the source refuses or is gone.

    The source answers every message, so a frozen one is a `TransferError` after `silence_s`.
    """

    def __init__(self, stub: KvTransferStub, silence_s: float, timeout_s: float) -> None:
        self.deadline = asyncio.timeout(timeout_s)
        """For the caller to enter. It starts again whenever more of the prompt is ready."""
        self._timeout_s = timeout_s
        self._call = stub.Claim()
        self._silence_s = silence_s
        self._heartbeat_s = silence_s / 5

    async def open(self, request: ClaimOpen, may_wait: Callable[[], bool]) -> BlockRange:
        """While `may_wait` says so, the lease need not exist yet."""
        response = ClaimResponse()
        while not response.HasField("blocks"):
            request.wait_ms = self._wait_ms if may_wait() else 0
            response = await self._ask(ClaimRequest(open=request))
        self._extend_deadline()
        self._heartbeat_s = min(response.blocks.lease_timeout_ms / 1000 / 3, self._heartbeat_s)
        return response.blocks

    async def ask_for_more(self) -> BlockRange | None:
        """None if no more of the prompt is ready within a heartbeat."""
        response = await self._ask(ClaimRequest(more=ClaimMore(wait_ms=self._wait_ms)))
        if not response.HasField("blocks"):
            return None
        self._extend_deadline()
        return response.blocks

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
            raise TransferError("the source did not confirm the lease")

    def close(self) -> None:
        """Voids the lease, if it was not confirmed."""
        self._call.cancel()

    def _extend_deadline(self) -> None:
        self.deadline.reschedule(asyncio.get_running_loop().time() + self._timeout_s)

    @property
    def _wait_ms(self) -> int:
        return max(1, min(int(1000 * self._heartbeat_s), 1000))

    async def _ask(self, request: ClaimRequest) -> ClaimResponse:
        try:
            async with asyncio.timeout(self._silence_s):
                with contextlib.suppress(asyncio.InvalidStateError):  # reading tells why it ended
                    await self._call.write(request)
                response = await self._call.read()
        except TimeoutError:
            limit = f"freeze_timeout_s ({self._silence_s:g})"
            raise TransferError(f"the source did not answer within {limit}") from None
        if not isinstance(response, ClaimResponse):
            raise TransferError("the source ended the claim")
        return response
