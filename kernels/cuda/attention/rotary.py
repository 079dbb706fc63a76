"""Head norms, RoPE and the cache write in one kernel, and the same for latent attention.

A head is held as two tiles, a and b, whose matching elements rotate together.
"""

import triton.language as tl
from torch import Tensor

from ...interface import PLAIN_ROTARY, HeadNorm, LatentRotary, PagedBatch, RotaryOptions
from ..common.eight_bits import narrow, scale_for
from ..common.launch import Value, jit, launch, padded
from ..common.pool import (
    PER_TOKEN,
    key_offsets,
    latent_offsets,
    latent_shape_of,
    pool_arguments,
    shape_of,
)


@jit
def _pair_up(
    dims: Value, HALF: tl.constexpr, TURNED: tl.constexpr, IS_INTERLEAVED: tl.constexpr
) -> Value:
    """Where in a head a and b lie. The pairs after the first TURNED share out the rest of it."""
    a_at, b_at = dims, HALF + dims
    if IS_INTERLEAVED:
        a_at, b_at = 2 * dims, 2 * dims + 1
    elif TURNED > 0 and TURNED < HALF:
        a_at = tl.where(dims < TURNED, dims, TURNED + dims)
        b_at = tl.where(dims < TURNED, TURNED + dims, b_at)
    return a_at, b_at, dims < HALF


@jit
def load_pairs(heads: Value, exists: Value, pairs: Value) -> Value:
    """Load tiles a and b of a column of heads, each given by where it starts."""
    a_at, b_at, is_pair = pairs
    a, b = tl.load(heads + a_at, exists & is_pair, 0), tl.load(heads + b_at, exists & is_pair, 0)
    return a.to(tl.float32), b.to(tl.float32)


@jit
def store_pairs(
    heads: Value, scales: Value, a: Value, b: Value, exists: Value, pairs: Value
) -> None:
    """Heads of eight bits are quantized, and only they write to `scales`."""
    a_at, b_at, is_pair = pairs
    dtype = heads.dtype.element_ty
    if dtype.primitive_bitwidth == 8:
        scale = scale_for(tl.max(tl.maximum(tl.abs(a), tl.abs(b)), 1)[:, None], dtype)
        tl.store(scales.to(tl.pointer_type(tl.bfloat16)), scale, exists)
        a, b = narrow(a, scale, dtype), narrow(b, scale, dtype)
    tl.store(heads + a_at, a, exists & is_pair)
    tl.store(heads + b_at, b, exists & is_pair)


@jit
def turn(a: Value, b: Value, angles: Value, TURNED: tl.constexpr) -> Value:
    """Rotate the first TURNED pairs by one row of angles."""
    if TURNED > 0:
        dims = tl.arange(0, a.shape[1])[None, :]
        cos = tl.load(angles + dims, dims < TURNED, 1)
        sin = tl.load(angles + TURNED + dims, dims < TURNED, 0)
        a, b = a * cos - b * sin, b * cos + a * sin
    return a, b


@jit
def _norm_scale(a: Value, b: Value, eps: Value, HEAD_SIZE: tl.constexpr) -> Value:
    return tl.rsqrt(tl.sum(a * a + b * b, 1) / HEAD_SIZE + eps)[:, None]


@jit
def _load_normed(
    heads: Value,
    exists: Value,
    pairs: Value,
    weight: Value,
    eps: Value,
    offset: Value,
    HEAD_SIZE: tl.constexpr,
) -> Value:
    a, b = load_pairs(heads, exists, pairs)
    if weight is not None:
        scale = _norm_scale(a, b, eps, HEAD_SIZE)
        a_weight, b_weight = load_pairs(weight, True, pairs)
        a, b = a * scale * (a_weight + offset), b * scale * (b_weight + offset)
    return a, b


@jit(do_not_specialize_on_alignment=PER_TOKEN)
def _rotary_cache_write(
    qkv: Value,
    angles: Value,
    query_norm: Value,
    key_norm: Value,
    eps: Value,
    offset: Value,
    query_scales: Value,
    layer: Value,
    block_tables: Value,
    positions: Value,
    token_rows: Value,
    rotations: Value,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    HALF_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    HEADS_TILE: tl.constexpr,
    KV_HEADS_TILE: tl.constexpr,
    HALF_TILE: tl.constexpr,
    TURNED: tl.constexpr,
    IS_INTERLEAVED: tl.constexpr,
    NORMS_VALUES: tl.constexpr,
    STORES: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    position = tl.load(positions + token)
    if position < 0:  # padding
        return
    qkv += token.to(tl.int64) * (NUM_HEADS + 2 * NUM_KV_HEADS) * HEAD_SIZE
    if TURNED > 0:
        angles += tl.load(rotations + token).to(tl.int64) * 2 * TURNED
    pairs = _pair_up(tl.arange(0, HALF_TILE)[None, :], HEAD_SIZE // 2, TURNED, IS_INTERLEAVED)
    if TURNED > 0 or query_norm is not None or query_scales is not None:
        heads = tl.arange(0, HEADS_TILE)[:, None]
        queries = qkv + heads * HEAD_SIZE
        a, b = _load_normed(queries, heads < NUM_HEADS, pairs, query_norm, eps, offset, HEAD_SIZE)
        a, b = turn(a, b, angles, TURNED)
        if query_scales is not None:
            factor = tl.load(query_scales + tl.load(rotations + token))
            a, b = a * factor, b * factor
        tl.debug_barrier()  # in a small tile, several threads read each element that one overwrites
        store_pairs(queries, None, a, b, heads < NUM_HEADS, pairs)
    if not STORES:
        return

    table = block_tables + tl.load(token_rows + token).to(tl.int64) * TABLE_STRIDE
    block = tl.load(table + position // TOKENS_PER_BLOCK)
    kv_heads = tl.arange(0, KV_HEADS_TILE)[:, None]
    exists = kv_heads < NUM_KV_HEADS
    offsets, scale_offsets = key_offsets(
        block, kv_heads, position, HEAD_SIZE, TOKENS_PER_BLOCK, HEAD_STRIDE, BLOCK_STRIDE
    )
    slots, scales = layer + offsets, layer + scale_offsets
    keys = qkv + (NUM_HEADS + kv_heads) * HEAD_SIZE
    a, b = _load_normed(keys, exists, pairs, key_norm, eps, offset, HEAD_SIZE)
    a, b = turn(a, b, angles, TURNED)
    store_pairs(slots, scales, a, b, exists, pairs)
    a, b = load_pairs(keys + NUM_KV_HEADS * HEAD_SIZE, exists, pairs)
    if NORMS_VALUES:
        scale = _norm_scale(a, b, eps, HEAD_SIZE)
        a, b = a * scale, b * scale
    store_pairs(slots + HALF_STRIDE, scales + HALF_STRIDE, a, b, exists, pairs)


def rotary_cache_write(
    qkv: Tensor,
    angles: Tensor,
    norm: HeadNorm | None,
    batch: PagedBatch,
    layer: int,
    options: RotaryOptions = PLAIN_ROTARY,
) -> None:
    shape = shape_of(qkv, batch)
    norms = (None,) * 4
    if norm is not None:
        norms = (norm.query_weight, norm.key_weight, norm.eps, float(norm.offset))
    launch(
        _rotary_cache_write,
        (len(qkv),),
        qkv,
        angles if angles.shape[1] else None,
        *norms,
        options.query_scales,
        *pool_arguments(batch, layer),
        batch.rotations,
        **shape,
        HEADS_TILE=padded(shape["NUM_HEADS"]),
        KV_HEADS_TILE=padded(shape["NUM_KV_HEADS"]),
        HALF_TILE=padded(shape["HEAD_SIZE"] // 2),
        TURNED=angles.shape[1] // 2,
        IS_INTERLEAVED=options.is_interleaved,
        NORMS_VALUES=norm is not None and norm.norms_values,
        STORES=options.stores,
    )


@jit(do_not_specialize_on_alignment=PER_TOKEN)
def _latent_cache_write(
    queries: Value,
    latents: Value,
    angles: Value,
    norm_weight: Value,
    eps: Value,
    layer: Value,
    block_tables: Value,
    positions: Value,
    token_rows: Value,
    rotations: Value,
    NUM_HEADS: tl.constexpr,
    QUERY_SIZE: tl.constexpr,
    RANK: tl.constexpr,
    TAIL: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    RANK_TILE: tl.constexpr,
    TAIL_TILE: tl.constexpr,
    HEADS_TILE: tl.constexpr,
    IS_INTERLEAVED: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + token)
    if position < 0:  # padding
        return
    angles += tl.load(rotations + token).to(tl.int64) * TAIL
    pairs = _pair_up(tl.arange(0, TAIL_TILE // 2)[None, :], TAIL // 2, TAIL // 2, IS_INTERLEAVED)
    heads = tl.arange(0, HEADS_TILE)[:, None]
    tails = queries + (token * NUM_HEADS + heads + 1) * QUERY_SIZE - TAIL
    a, b = load_pairs(tails, heads < NUM_HEADS, pairs)
    a, b = turn(a, b, angles, TAIL // 2)
    tl.debug_barrier()  # in a small tile, several threads read each element that one overwrites
    store_pairs(tails, None, a, b, heads < NUM_HEADS, pairs)

    table = block_tables + tl.load(token_rows + token).to(tl.int64) * TABLE_STRIDE
    slot = layer + latent_offsets(table, position, RANK + TAIL, TOKENS_PER_BLOCK, BLOCK_STRIDE)
    latents += token * (RANK + TAIL)
    a, b = load_pairs(latents + RANK, True, pairs)
    a, b = turn(a, b, angles, TAIL // 2)
    store_pairs(slot + RANK, None, a, b, True, pairs)
    columns = tl.arange(0, RANK_TILE)
    body = tl.load(latents + columns, columns < RANK, 0).to(tl.float32)
    body *= tl.rsqrt(tl.sum(body * body) / RANK + eps)
    body *= tl.load(norm_weight + columns, columns < RANK).to(tl.float32)
    tl.store(slot + columns, body, columns < RANK)


def latent_cache_write(
    queries: Tensor, latents: Tensor, rotary: LatentRotary, batch: PagedBatch, layer: int
) -> None:
    launch(
        _latent_cache_write,
        (len(queries),),
        queries,
        latents,
        rotary.angles,
        rotary.norm_weight,
        rotary.eps,
        *pool_arguments(batch, layer),
        batch.rotations,
        **latent_shape_of(queries, rotary.num_heads, len(rotary.norm_weight), batch),
        HEADS_TILE=padded(rotary.num_heads),
        IS_INTERLEAVED=rotary.is_interleaved,
    )
