"""Moving whole blocks between a pool and a staging buffer in pinned host memory."""

import triton.language as tl
from torch import Tensor

from splitserve.v1.kv_transfer_pb2 import KV_LAYOUT_PACKED, KvLayout

from ..paged_kv import PagedKv, pack_factor
from .common.launch import Value, ceil_div, jit, launch
from .common.pool import half_stride

_TILE = 8192
_MOST_PROGRAMS = 16  # enough to fill the bus, and few enough to leave the chip to the engine


@jit(do_not_specialize=["num_blocks"])
def _move_blocks(
    pool: Value,
    block_ids: Value,
    staging: Value,
    num_blocks: Value,
    BLOCK_STRIDE: tl.constexpr,
    HALF_STRIDE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    PACK: tl.constexpr,  # of the staged bytes, or 0 if they are token-major like the pool
    IS_GATHER: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tiles_per_block = tl.cdiv(BLOCK_STRIDE, TILE)
    for tile in range(tl.program_id(0), num_blocks * tiles_per_block, tl.num_programs(0)):
        index = tile // tiles_per_block
        staged = tile % tiles_per_block * TILE + tl.arange(0, TILE)  # the bus reads in order
        pooled = _unpack(staged, HALF_STRIDE, HEAD_SIZE, TOKENS_PER_BLOCK, PACK) if PACK else staged
        in_pool = pool + tl.load(block_ids + index).to(tl.int64) * BLOCK_STRIDE + pooled
        in_staging = staging + tl.cast(index, tl.int64) * BLOCK_STRIDE + staged
        inside = staged < BLOCK_STRIDE
        if IS_GATHER:
            tl.store(in_staging, tl.load(in_pool, inside), inside)
        else:
            tl.store(in_pool, tl.load(in_staging, inside), inside)


@jit
def _unpack(
    offsets: Value,
    HALF_STRIDE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    PACK: tl.constexpr,
) -> Value:
    """Where the elements of a packed block go in a token-major one."""
    half, within = offsets // HALF_STRIDE, offsets % HALF_STRIDE
    lane, part = within // PACK, within % PACK
    key = lane % TOKENS_PER_BLOCK * HEAD_SIZE + lane // TOKENS_PER_BLOCK * PACK + part
    value = (lane // HEAD_SIZE * PACK + part) * HEAD_SIZE + lane % HEAD_SIZE
    moved = half * HALF_STRIDE + tl.where(half % 2 == 0, key, value)
    return tl.where(within < TOKENS_PER_BLOCK * HEAD_SIZE, moved, offsets)  # scales stay in place


def move_blocks(
    kv: PagedKv, block_ids: Tensor, staging: Tensor, layout: KvLayout, is_gather: bool
) -> None:
    """`layout` is that of the bytes in `staging`, but a latent is token-major everywhere."""
    group = kv.group
    is_packed = layout == KV_LAYOUT_PACKED and group.spec.kv_factor == 2
    block_stride = group.block_size_bytes // group.spec.dtype.itemsize
    launch(
        _move_blocks,
        (min(_MOST_PROGRAMS, len(block_ids) * ceil_div(block_stride, _TILE)),),
        kv.blocks.view(group.spec.dtype),
        block_ids,
        staging.view(group.spec.dtype),
        len(block_ids),
        BLOCK_STRIDE=block_stride,
        HALF_STRIDE=half_stride(kv.spec),
        HEAD_SIZE=group.spec.head_size,
        TOKENS_PER_BLOCK=group.tokens_per_block,
        PACK=pack_factor(group.spec.dtype) if is_packed else 0,
        IS_GATHER=is_gather,
        TILE=_TILE,
        num_warps=8,
    )
