"""Addressing a token-major KV pool. The layout is described in kernels/paged_kv.py."""

import triton.language as tl
from torch import Tensor

from ...interface import PagedBatch, num_query_heads
from ...paged_kv import CacheSpec
from .launch import Value, jit, padded

# Under attention DP these start anywhere, and each alignment would be compiled on its own.
PER_TOKEN = ["positions", "rotations", "token_rows"]


def half_stride(spec: CacheSpec) -> int:
    """The elements from a head's keys to its values in one block, with any scales between."""
    return spec.head_bytes // spec.dtype.itemsize // spec.kv_factor


def pool_arguments(batch: PagedBatch, layer: int) -> tuple[Tensor, ...]:
    """A kernel's `layer`, `block_tables`, `positions` and `token_rows`."""
    return batch.kv.layers[layer], batch.block_tables, batch.positions, batch.token_rows


def shape_of(qkv: Tensor, batch: PagedBatch) -> dict[str, int]:
    """The constants that kernels over the pool are compiled for."""
    group, spec = batch.kv.group, batch.kv.spec
    return {
        "NUM_HEADS": num_query_heads(qkv, batch),
        "NUM_KV_HEADS": spec.num_kv_heads,
        "HEAD_SIZE": spec.head_size,
        "TOKENS_PER_BLOCK": group.tokens_per_block,
        "HALF_STRIDE": half_stride(spec),
        "HEAD_STRIDE": half_stride(spec) * 2 * group.num_layers,
        "BLOCK_STRIDE": group.block_size_bytes // spec.dtype.itemsize,
        "TABLE_STRIDE": batch.block_tables.stride(0),
    }


def latent_shape_of(
    queries: Tensor, num_heads: int, rank: int, batch: PagedBatch
) -> dict[str, int]:
    """The same for a pool of latents, each a body of `rank` elements and a rotated tail."""
    group, spec = batch.kv.group, batch.kv.spec
    return {
        "NUM_HEADS": num_heads,
        "QUERY_SIZE": queries.shape[1] // num_heads,
        "RANK": rank,
        "TAIL": spec.head_size - rank,
        "TOKENS_PER_BLOCK": group.tokens_per_block,
        "BLOCK_STRIDE": group.block_size_bytes // spec.dtype.itemsize,
        "TABLE_STRIDE": batch.block_tables.stride(0),
        "RANK_TILE": padded(rank, 16),
        "TAIL_TILE": padded(spec.head_size - rank, 16),
    }


@jit
def latent_offsets(
    table: Value,
    positions: Value,
    SIZE: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
) -> Value:
    """Where one sequence's latents start, from their layer's start in block 0."""
    blocks = tl.load(table + positions // TOKENS_PER_BLOCK).to(tl.int64)
    return blocks * BLOCK_STRIDE + positions % TOKENS_PER_BLOCK * SIZE


@jit
def key_offsets(
    blocks: Value,
    heads: Value,
    positions: Value,
    HEAD_SIZE: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
) -> Value:
    """Where keys start, and where their scales lie if they have eight bits.

    Both count from their layer's start in block 0, and a pool can outgrow 32 bits. Each value is
    HALF_STRIDE after its key, and so is its scale.
    """
    first = blocks.to(tl.int64) * BLOCK_STRIDE + heads * HEAD_STRIDE
    slots = positions % TOKENS_PER_BLOCK
    return first + slots * HEAD_SIZE, first + TOKENS_PER_BLOCK * HEAD_SIZE + slots * 2


@jit
def load_scales(layer: Value, offsets: Value, positions: Value) -> Value:
    """As float32. Each comes with its neighbour, as only whole words can be loaded ahead.

    `positions` say which of the two is meant.
    """
    words = tl.load(layer.to(tl.pointer_type(tl.int32)) + (offsets >> 2))
    return (tl.where(positions & 1 == 0, words, words >> 16) << 16).to(tl.float32, bitcast=True)
