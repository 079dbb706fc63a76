"""The UCXX backend: the destination asks on a gRPC stream, and the source sends over UCX.

The UCX connection is set up on that stream and ends with it. So only a caller with the cluster's
key gets bytes, and gRPC notices a lost peer for both.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing

import grpc
import numpy as np

from splitserve.v1.kv_transfer_pb2 import (
    BlockPiece,
    ReadRequest,
    UcxxEnd,
    UcxxRequest,
    UcxxResponse,
)
from splitserve.v1.kv_transfer_pb2_grpc import KvTransferStub

from ...core.utils.network import join_address
from ..layout.plan import Piece, Region
from ..layout.state import LocalPool
from ..layout.transport import TransferError
from .interfaces import own_ip
from .reads import bytes_of, read_request
from .ucxx_socket import UcxxSocket

_WIRE_UP_TIMEOUT_S = 5.0
_BATCH_BYTES = 8 << 20  # the most that a source on a GPU holds on the host for one peer
_LEASE_CHECK_S = 0.1
_STATUS_WAIT_S = 0.2
_ENDED = "the owner ended the UCXX connection"


def _ack() -> list[np.ndarray]:
    return [np.zeros(1, np.uint8)]


class UcxxTransport:
    """One read at a time. A failed or cancelled one closes the connection, to stop its bytes."""

    name = "ucxx"

    def __init__(
        self, stub: KvTransferStub, host: str, source_host: str, regions: list[Region]
    ) -> None:
        self._stub = stub
        self._hosts = host, source_host
        self._regions = regions
        self._turn = asyncio.Lock()
        self._connection: _Connection | None = None

    async def open(self) -> None:
        """Raises `TransferError` unless a message has crossed in each direction."""
        async with self._connected():
            pass

    async def read(self, lease_id: bytes, pieces: list[Piece]) -> None:
        destinations = [piece.destination(self._regions).numpy() for piece in pieces]
        async with self._connected() as connection:
            await connection.read(read_request(lease_id, pieces), destinations)

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            await connection.close()

    @contextlib.asynccontextmanager
    async def _connected(self) -> AsyncIterator["_Connection"]:
        async with self._turn:
            try:
                if self._connection is not None and self._connection.call.done():
                    await self.close()
                if (connection := self._connection) is None:
                    ip = await asyncio.to_thread(own_ip, *self._hosts)
                    connection = self._connection = _Connection(self._stub.Ucxx())
                    await connection.open(ip)
                yield connection
            except BaseException:
                await self.close()
                raise


class _Connection:
    """The destination's side of `Ucxx`."""

    def __init__(self, call: grpc.aio.StreamStreamCall) -> None:
        self.call = call
        self._socket = UcxxSocket()
        self._ending = asyncio.ensure_future(call.code())

    async def open(self, ip: str) -> None:
        await self._write(UcxxRequest(end=await self._socket.listen(ip)))
        response = await self.call.read()
        if not isinstance(response, UcxxResponse):
            raise TransferError(_ENDED)
        async with self._with_source_status(), _wiring_up(response.end):
            await self._socket.connect(response.end)
            await self._socket.send(_ack())
            await self._receive(_ack())

    async def read(self, request: ReadRequest, destinations: list[np.ndarray]) -> None:
        await self._write(UcxxRequest(read=request))
        async with self._with_source_status():
            await self._receive(destinations)

    async def close(self) -> None:
        self.call.cancel()
        await self._socket.close()

    async def _write(self, request: UcxxRequest) -> None:
        with contextlib.suppress(asyncio.InvalidStateError):  # reading tells why it has ended
            await self.call.write(request)

    async def _receive(self, destinations: list[np.ndarray]) -> None:
        arrival = asyncio.ensure_future(self._socket.receive(destinations))
        try:
            await asyncio.wait([arrival, self._ending], return_when=asyncio.FIRST_COMPLETED)
            if not arrival.done():
                raise TransferError(_ENDED)
            arrival.result()
        finally:
            _drop(arrival)
        await self._socket.send(_ack())

    @contextlib.asynccontextmanager
    async def _with_source_status(self) -> AsyncIterator[None]:
        """UCX says only that the source has gone. If it refused, the gRPC status says why."""
        try:
            yield
        except TransferError:
            if (await asyncio.wait([self._ending], timeout=_STATUS_WAIT_S))[0]:
                await self.call.read()
            raise


class UcxxSender:
    """The source's side of `Ucxx`. Its methods raise `TransferError`."""

    def __init__(self, pool: LocalPool) -> None:
        self._pool = pool
        self._socket = UcxxSocket()

    async def accept(self, context: grpc.aio.ServicerContext, host: str, peer: UcxxEnd) -> None:
        ip = await asyncio.to_thread(own_ip, host, peer.socket.ip)
        await context.write(UcxxResponse(end=await self._socket.listen(ip)))
        async with _wiring_up(peer):
            await self._socket.connect(peer)
            await self._socket.receive(_ack())
            await self._socket.send(_ack())
            await self._socket.receive(_ack())

    async def send(self, pieces: Sequence[BlockPiece], is_leased: Callable[[], bool]) -> bool:
        """Returns False if the lease ended first. Then close this, which stops the bytes."""
        batch, size_bytes = [], 0
        async with aclosing(bytes_of(self._pool, pieces)) as messages:
            async for message in messages:
                if size_bytes >= _BATCH_BYTES:
                    if not await _send_while_leased(self._socket, batch, is_leased):
                        return False
                    batch, size_bytes = [], 0
                batch.append(message)
                size_bytes += len(message)
        if not await _send_while_leased(self._socket, batch, is_leased):
            return False
        # Once the destination has it all, it may end the lease before its ack is noticed here.
        await self._socket.receive(_ack())
        return True

    async def aclose(self) -> None:
        await self._socket.close()


async def _send_while_leased(
    socket: UcxxSocket, batch: list[np.ndarray], is_leased: Callable[[], bool]
) -> bool:
    """A frozen peer stalls a send, and meanwhile the blocks may become another prompt's."""
    if not is_leased():
        return False
    sending = asyncio.ensure_future(socket.send(batch))
    try:
        while not (await asyncio.wait([sending], timeout=_LEASE_CHECK_S))[0]:
            if not is_leased():
                return False
        sending.result()
        return True
    finally:
        _drop(sending)


def _drop(call: asyncio.Future[None]) -> None:
    if not call.cancel() and not call.cancelled():
        call.exception()  # or asyncio would log it as lost


@contextlib.asynccontextmanager
async def _wiring_up(peer: UcxxEnd) -> AsyncIterator[None]:
    problem = f"UCX cannot reach {join_address(peer.socket.ip, peer.socket.port)}"
    try:
        async with asyncio.timeout(_WIRE_UP_TIMEOUT_S):
            yield
    except TimeoutError:
        raise TransferError(f"{problem} within {_WIRE_UP_TIMEOUT_S:g} s") from None
    except TransferError as error:
        raise TransferError(f"{problem} ({error})") from None
