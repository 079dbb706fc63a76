"""Head norms, rotary embedding and the cache write, in one kernel."""

import triton.language as tl
from torch import Tensor

from ..interface import HeadNorm, PagedBatch
from .launch import Value, jit, launch, padded
from .pool import key_offsets, shape_of


@jit
def _rotate(
    source: Value,
    destination: Value,
    exists: Value,
    angles: Value,
    weight: Value,
    eps: Value,
    HALF: tl.constexpr,
    HALF_TILE: tl.constexpr,
) -> None:
    """Norms and turns a column of heads, each given by where it starts and where it goes."""
    dims = tl.arange(0, HALF_TILE)[None, :]
    inside = exists & (dims < HALF)
    a = tl.load(source + dims, inside, 0).to(tl.float32)
    b = tl.load(source + HALF + dims, inside, 0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1) / (2 * HALF) + eps)[:, None]
        a = a * scale * tl.load(weight + dims, dims < HALF, 0).to(tl.float32)
        b = b * scale * tl.load(weight + HALF + dims, dims < HALF, 0).to(tl.float32)
    cos, sin = tl.load(angles + dims, dims < HALF, 0), tl.load(angles + HALF + dims, dims < HALF, 0)
    tl.debug_barrier()  # in a small tile, several threads read each element that one overwrites
    tl.store(destination + dims, a * cos - b * sin, inside)
    tl.store(destination + HALF + dims, b * cos + a * sin, inside)


@jit
def _rotary_cache_write(
    qkv: Value,
    angles: Value,
    query_norm: Value,
    key_norm: Value,
    eps: Value,
    layer: Value,
    block_tables: Value,
    positions: Value,
    token_rows: Value,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    HEADS_TILE: tl.constexpr,
    KV_HEADS_TILE: tl.constexpr,
    HALF_TILE: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    position = tl.load(positions + token)
    if position < 0:  # padding
        return
    qkv += token.to(tl.int64) * (NUM_HEADS + 2 * NUM_KV_HEADS) * HEAD_SIZE
    angles += position.to(tl.int64) * HEAD_SIZE
    heads = tl.arange(0, HEADS_TILE)[:, None]
    queries = qkv + heads * HEAD_SIZE
    _rotate(queries, queries, heads < NUM_HEADS, angles, query_norm, eps, HEAD_SIZE // 2, HALF_TILE)

    table = block_tables + tl.load(token_rows + token).to(tl.int64) * TABLE_STRIDE
    block = tl.load(table + position // TOKENS_PER_BLOCK)
    kv_heads = tl.arange(0, KV_HEADS_TILE)[:, None]
    exists = kv_heads < NUM_KV_HEADS
    slots = layer + key_offsets(
        block, kv_heads, position, HEAD_SIZE, TOKENS_PER_BLOCK, BLOCK_STRIDE
    )
    keys = qkv + (NUM_HEADS + kv_heads) * HEAD_SIZE
    _rotate(keys, slots, exists, angles, key_norm, eps, HEAD_SIZE // 2, HALF_TILE)
    dims = tl.arange(0, 2 * HALF_TILE)[None, :]
    values = tl.load(keys + NUM_KV_HEADS * HEAD_SIZE + dims, exists & (dims < HEAD_SIZE))
    tl.store(slots + TOKENS_PER_BLOCK * HEAD_SIZE + dims, values, exists & (dims < HEAD_SIZE))


def rotary_cache_write(
    qkv: Tensor, angles: Tensor, norm: HeadNorm | None, batch: PagedBatch, layer: int
) -> None:
    shape = shape_of(qkv, batch)
    launch(
        _rotary_cache_write,
        (len(qkv),),
        qkv,
        angles,
        *((norm.query_weight, norm.key_weight, norm.eps) if norm else (None, None, 0.0)),
        batch.kv.layers[layer],
        batch.block_tables,
        batch.positions,
        batch.token_rows,
        **shape,
        HEADS_TILE=padded(shape["NUM_HEADS"]),
        KV_HEADS_TILE=padded(shape["NUM_KV_HEADS"]),
        HALF_TILE=padded(shape["HEAD_SIZE"] // 2),
    )
