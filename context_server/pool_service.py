"""What every rank serves of `KvTransfer`: its shard of the leased blocks.

Only a claimed lease's blocks may be read. Rank 0 has the leases, so the other ranks ask it.
"""

import functools
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, suppress
from typing import NoReturn

from grpc import StatusCode
from grpc.aio import AioRpcError, ServicerContext

from splitserve.v1 import kv_transfer_pb2_grpc, ranks_pb2_grpc
from splitserve.v1.kv_transfer_pb2 import ReadRequest, UcxxRequest
from splitserve.v1.ranks_pb2 import HoldRequest, HoldResponse

from ..core.utils.async_utils import until
from ..kvtransfer.backends.grpc_transport import read_responses
from ..kvtransfer.backends.nixl_probe import offer_pool
from ..kvtransfer.backends.ucxx_transport import UcxxSender
from ..kvtransfer.layout.transport import TransferError
from ..kvtransfer.transports import Transports
from .leases import GONE, Leases

IsLeased = Callable[[], bool]
ReadGuard = Callable[[ReadRequest, ServicerContext], AbstractAsyncContextManager[IsLeased]]
"""Aborts a read that is not allowed. Otherwise it yields a check that the lease still holds."""


class PoolService(kv_transfer_pb2_grpc.KvTransferServicer):
    def __init__(self, guard: ReadGuard, transports: Transports) -> None:
        self._guard = guard
        self._transports = transports

    async def Connect(self, request_iterator: object, context: ServicerContext) -> None:
        if self._transports.nixl is None:
            await _refuse(context, self._transports.why_no_nixl)
        try:
            await offer_pool(context, self._transports.nixl)
        except TransferError as error:
            await context.abort(StatusCode.FAILED_PRECONDITION, str(error))

    async def Read(self, request: ReadRequest, context: ServicerContext) -> None:
        if not self._transports.allows_grpc:
            await context.abort(StatusCode.FAILED_PRECONDITION, "the owner's backend excludes GRPC")
        responses = aclosing(read_responses(self._transports.pool, request.pieces))
        async with self._reading(request, context) as is_leased, responses as each:
            with suppress(TransferError):  # the pool was released, and the lease ended before that
                async for response in each:
                    if not is_leased():  # the block may be another prompt's by now
                        break
                    await context.write(response)
                else:
                    return
        await context.abort(StatusCode.NOT_FOUND, GONE)

    async def Ucxx(self, request_iterator: object, context: ServicerContext) -> None:
        transports = self._transports
        if transports.why_no_ucxx:
            await _refuse(context, transports.why_no_ucxx)
        request = await context.read()
        if not isinstance(request, UcxxRequest) or not request.HasField("end"):
            await context.abort(StatusCode.INVALID_ARGUMENT, "the stream must start with end")
        async with aclosing(UcxxSender(transports.pool)) as sender:
            try:
                await sender.accept(context, transports.host, request.end)
                while isinstance(request := await context.read(), UcxxRequest):
                    async with self._reading(request.read, context) as is_leased:
                        if not await sender.send(request.read.pieces, is_leased):
                            await context.abort(StatusCode.NOT_FOUND, GONE)
            except TransferError as error:
                await context.abort(StatusCode.FAILED_PRECONDITION, str(error))

    @asynccontextmanager
    async def _reading(
        self, request: ReadRequest, context: ServicerContext
    ) -> AsyncIterator[IsLeased]:
        sizes = [region.shape[1] for region in self._transports.pool.regions]
        async with self._guard(request, context) as is_leased:
            for piece in request.pieces:
                start, end = piece.offset_bytes, piece.offset_bytes + piece.size_bytes
                if not 0 <= start <= end <= sizes[piece.group]:
                    problem = "pieces names bytes outside a block"
                    await context.abort(StatusCode.OUT_OF_RANGE, problem)
            yield is_leased


class LeaderService(ranks_pb2_grpc.LeaderServicer):
    """Checks reads against rank 0's leases, for itself and for the other ranks."""

    def __init__(self, leases: Leases) -> None:
        self._leases = leases

    @asynccontextmanager
    async def guard_read(
        self, request: ReadRequest, context: ServicerContext, dp_rank: int = 0
    ) -> AsyncIterator[IsLeased]:
        lease = self._leases.find(request.lease_id)
        if lease is None or not lease.is_claimed:
            await context.abort(StatusCode.NOT_FOUND, GONE)
        leased = lease.readable() if lease.dp_rank == dp_rank else ()
        if any((piece.group, piece.block_id) not in leased for piece in request.pieces):
            await context.abort(StatusCode.INVALID_ARGUMENT, "pieces names a block not leased")
        yield functools.partial(self._leases.holds, lease)

    async def Hold(self, request: HoldRequest, context: ServicerContext) -> None:
        async with self.guard_read(request.read, context, request.dp_rank) as is_leased:
            await context.write(HoldResponse())
            await until(lambda: not is_leased())


@asynccontextmanager
async def ask_leader(
    leader: ranks_pb2_grpc.LeaderStub, dp_rank: int, request: ReadRequest, context: ServicerContext
) -> AsyncIterator[IsLeased]:
    """The `ReadGuard` of any rank but the first."""
    call = leader.Hold(HoldRequest(read=request, dp_rank=dp_rank))
    try:
        try:
            await call.read()
        except AioRpcError as error:
            await context.abort(error.code(), error.details() or "")
        yield lambda: not call.done()
    finally:
        call.cancel()


async def _refuse(context: ServicerContext, reason: str) -> NoReturn:
    """If a call ends just as its client writes, gRPC loses the status, so read first."""
    await context.read()
    await context.abort(StatusCode.FAILED_PRECONDITION, reason)
