"""Addressing a token-major KV pool. The layout is described in kernels/paged_kv.py."""

import triton.language as tl
from torch import Tensor

from ..interface import PagedBatch, num_query_heads
from .launch import Value, jit


def shape_of(qkv: Tensor, batch: PagedBatch) -> dict[str, int]:
    """The constants that kernels over the pool are compiled for."""
    group = batch.kv.group
    return {
        "NUM_HEADS": num_query_heads(qkv, batch),
        "NUM_KV_HEADS": group.num_kv_heads,
        "HEAD_SIZE": group.head_size,
        "TOKENS_PER_BLOCK": group.tokens_per_block,
        "BLOCK_STRIDE": group.block_size_bytes // group.dtype.itemsize,
        "TABLE_STRIDE": batch.block_tables.stride(0),
    }


@jit
def key_offsets(
    blocks: Value,
    heads: Value,
    positions: Value,
    HEAD_SIZE: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
) -> Value:
    """Where keys start, from their layer's start in block 0. A pool can outgrow 32 bits.

    Each value is TOKENS_PER_BLOCK * HEAD_SIZE after its key.
    """
    in_block = (heads * 2 * TOKENS_PER_BLOCK + positions % TOKENS_PER_BLOCK) * HEAD_SIZE
    return blocks.to(tl.int64) * BLOCK_STRIDE + in_block
