"""What the two-sided backends share: asking for pieces, and finding them in the source's pool."""

import itertools
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

import numpy as np
from torch import Tensor

from splitserve.v1.kv_transfer_pb2 import BlockPiece, ReadRequest

from ..layout.plan import Piece
from ..layout.state import LocalPool


def read_request(lease_id: bytes, pieces: Sequence[Piece]) -> ReadRequest:
    request = ReadRequest(lease_id=lease_id)
    for group, block_id, offset, _, _, size in pieces:
        request.pieces.add(group=group, block_id=block_id, offset_bytes=offset, size_bytes=size)
    return request


async def bytes_of(pool: LocalPool, pieces: Sequence[BlockPiece]) -> AsyncGenerator[np.ndarray]:
    """Each piece in host memory. That may be the pool itself, so send it while the lease holds."""
    for group, run in itertools.groupby(pieces, key=lambda piece: piece.group):
        by_block = [list(each) for _, each in itertools.groupby(run, lambda piece: piece.block_id)]
        blocks = _blocks(pool, group, [wanted[0].block_id for wanted in by_block])
        async with aclosing(blocks):
            for wanted in by_block:
                block = (await anext(blocks)).numpy()
                for piece in wanted:
                    yield block[piece.offset_bytes :][: piece.size_bytes]


async def _blocks(pool: LocalPool, group: int, block_ids: list[int]) -> AsyncGenerator[Tensor]:
    if pool.is_on_host:
        for block_id in block_ids:
            yield pool.regions[group][block_id]
    else:
        async for block in pool.staging.export(group, block_ids):
            yield block
