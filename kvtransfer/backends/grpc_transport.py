"""The gRPC backend: the source streams the bytes. It works wherever gRPC does."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

import grpc
import numpy as np

from splitserve.v1.kv_transfer_pb2 import BlockPiece, ReadResponse
from splitserve.v1.kv_transfer_pb2_grpc import KvTransferStub

from ..layout.plan import Piece, Region
from ..layout.state import LocalPool
from ..layout.transport import TransferError
from .reads import bytes_of, read_request

_MESSAGE_BYTES = 1 << 20


class GrpcTransport:
    name = "grpc"

    def __init__(self, channel: grpc.aio.Channel, regions: list[Region]) -> None:
        self._channel = channel  # its own, so that heartbeats never queue behind KV
        self._stub = KvTransferStub(self._channel)
        self._regions = regions

    async def read(self, lease_id: bytes, pieces: list[Piece]) -> None:
        call = self._stub.Read(read_request(lease_id, pieces))
        try:
            for piece in pieces:
                unfilled = piece.destination(self._regions).numpy()
                while len(unfilled):
                    response = await call.read()
                    data = b"" if response is grpc.aio.EOF else response.data
                    if not 0 < len(data) <= len(unfilled):
                        raise TransferError("the owner did not send the bytes asked for")
                    unfilled[: len(data)] = np.frombuffer(data, np.uint8)
                    unfilled = unfilled[len(data) :]
        finally:
            call.cancel()

    async def close(self) -> None:
        await self._channel.close()


async def read_responses(
    pool: LocalPool, pieces: Sequence[BlockPiece]
) -> AsyncGenerator[ReadResponse]:
    """The source's side of `Read`."""
    async with aclosing(bytes_of(pool, pieces)) as wanted:
        async for data in wanted:
            for start in range(0, len(data), _MESSAGE_BYTES):
                yield ReadResponse(data=data[start : start + _MESSAGE_BYTES].tobytes())
