"""The `KvTransfer` service: the owner's side of a pull."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from typing import NoReturn

from grpc import StatusCode
from grpc.aio import ServicerContext

from splitserve.v1 import kv_transfer_pb2_grpc
from splitserve.v1.kv_transfer_pb2 import (
    CommState,
    ReadRequest,
    UcxxRequest,
)

from ..kvtransfer.backends.grpc_transport import read_responses
from ..kvtransfer.backends.nixl_probe import offer_pool
from ..kvtransfer.backends.ucxx_transport import UcxxSender
from ..kvtransfer.layout.transport import TransferError
from ..kvtransfer.transports import Transports
from .claims import GONE, Claims
from .early_leases import EarlyLeases
from .leases import Leases
from .pool_service import IsLeased, LeaseKeeper, Permit


async def _refuse(context: ServicerContext, reason: str) -> NoReturn:
    """If a call ends just as its reader writes, gRPC loses the status, so it reads first."""
    await context.read()
    await context.abort(StatusCode.FAILED_PRECONDITION, reason)


class PoolService(kv_transfer_pb2_grpc.KvTransferServicer):
    """What every rank serves: its share of the blocks."""

    def __init__(self, permit: Permit, transports: Transports) -> None:
        self._permit = permit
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
        async with self._permit(request, context) as is_leased:
            for piece in request.pieces:
                start, end = piece.offset_bytes, piece.offset_bytes + piece.size_bytes
                if not 0 <= start <= end <= sizes[piece.group]:
                    problem = "pieces names bytes outside a block"
                    await context.abort(StatusCode.OUT_OF_RANGE, problem)
            yield is_leased


class KvTransferService(PoolService):
    """Rank 0 answers claims too."""

    def __init__(
        self,
        leases: Leases,
        transports: Transports,
        early_leases: EarlyLeases | None = None,
        ranks: CommState | None = None,
    ) -> None:
        """`ranks` is for a worker that has several."""
        super().__init__(LeaseKeeper(leases).permit, transports)
        early_leases = early_leases or EarlyLeases(leases)
        self._claims = Claims(leases, early_leases, transports, ranks)

    async def Claim(self, request_iterator: object, context: ServicerContext) -> None:
        await self._claims.serve(context)
