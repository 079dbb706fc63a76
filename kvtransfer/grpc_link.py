"""The GRPC backend: the owner streams the bytes. It works wherever gRPC does."""

import itertools
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

import grpc
import numpy as np
from torch import Tensor

from splitserve.v1.kv_transfer_pb2 import BlockPiece, ReadRequest, ReadResponse
from splitserve.v1.kv_transfer_pb2_grpc import KvTransferStub

from .link import TransferError
from .plan import Piece, Region
from .state import LocalPool

_MESSAGE_BYTES = 1 << 20


class GrpcLink:
    name = "grpc"

    def __init__(self, channel: grpc.aio.Channel, regions: list[Region]) -> None:
        self._channel = channel  # its own, so that heartbeats never queue behind KV
        self._stub = KvTransferStub(self._channel)
        self._regions = regions

    async def read(self, lease_id: bytes, pieces: list[Piece]) -> None:
        request = ReadRequest(lease_id=lease_id)
        for piece in pieces:
            request.pieces.add(
                group=piece.group,
                block_id=piece.source_block,
                offset_bytes=piece.source_offset,
                size_bytes=piece.size_bytes,
            )
        call = self._stub.Read(request)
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
    """The owner's side."""
    for group, run in itertools.groupby(pieces, key=lambda piece: piece.group):
        wanted = list(run)
        blocks = _blocks(pool, group, [piece.block_id for piece in wanted])
        async with aclosing(blocks):
            for piece in wanted:
                data = (await anext(blocks)).numpy()[piece.offset_bytes :][: piece.size_bytes]
                for start in range(0, len(data), _MESSAGE_BYTES):
                    yield ReadResponse(data=data[start : start + _MESSAGE_BYTES].tobytes())


async def _blocks(pool: LocalPool, group: int, block_ids: list[int]) -> AsyncGenerator[Tensor]:
    if pool.is_on_host:
        for block_id in block_ids:
            yield pool.regions[group][block_id]
    else:
        async for block in pool.staging.export(group, block_ids):
            yield block
