"""The rotation of latent attention's queries, and the write of its latents, in one kernel."""

import triton.language as tl
from torch import Tensor

from ...interface import LatentRotary, PagedBatch
from ..common.launch import Value, jit, launch, padded
from ..common.pool import PER_TOKEN, latent_offsets, latent_shape_of
from .rotary import load_pairs, store_pairs, turn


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
    rotations: Value,
    token_rows: Value,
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
    dims = tl.arange(0, TAIL_TILE // 2)[None, :]
    if IS_INTERLEAVED:
        pairs = (2 * dims, 2 * dims + 1, dims < TAIL // 2)
    else:
        pairs = (dims, TAIL // 2 + dims, dims < TAIL // 2)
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
        batch.kv.layers[layer],
        batch.block_tables,
        batch.positions,
        batch.rotations,
        batch.token_rows,
        **latent_shape_of(queries, rotary.num_heads, len(rotary.norm_weight), batch),
        HEADS_TILE=padded(rotary.num_heads),
        IS_INTERLEAVED=rotary.is_interleaved,
    )
