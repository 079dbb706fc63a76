"""Only bytes of a claimed lease's blocks may leave a rank. Rank 0 has the leases, so others ask."""

import functools
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from grpc import StatusCode
from grpc.aio import AioRpcError, ServicerContext

from splitserve.v1 import ranks_pb2_grpc
from splitserve.v1.kv_transfer_pb2 import ReadRequest
from splitserve.v1.ranks_pb2 import HoldRequest, HoldResponse

from ..core.utils.async_utils import until
from .claims import GONE
from .leases import Leases

IsLeased = Callable[[], bool]
Permit = Callable[[ReadRequest, ServicerContext], AbstractAsyncContextManager[IsLeased]]
"""It aborts a read that is not allowed. Otherwise it tells for how long the bytes may leave."""


class LeaseKeeper(ranks_pb2_grpc.LeaderServicer):
    def __init__(self, leases: Leases) -> None:
        self._leases = leases

    @asynccontextmanager
    async def permit(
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
        async with self.permit(request.read, context, request.dp_rank) as is_leased:
            await context.write(HoldResponse())
            await until(lambda: not is_leased())


@asynccontextmanager
async def ask_leader(
    leader: ranks_pb2_grpc.LeaderStub, dp_rank: int, request: ReadRequest, context: ServicerContext
) -> AsyncIterator[IsLeased]:
    call = leader.Hold(HoldRequest(read=request, dp_rank=dp_rank))
    try:
        try:
            await call.read()
        except AioRpcError as error:
            await context.abort(error.code(), error.details() or "")
        yield lambda: not call.done()
    finally:
        call.cancel()
