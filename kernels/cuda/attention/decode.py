"""Attention for sequences with one token each, which is limited by memory.

Each sequence's keys are split between several programs. The tiles that a window hides are left out
before the split, so that the programs share the rest evenly.
"""

import triton.language as tl
from torch import Tensor

from ...interface import PagedBatch
from ..common.launch import Value, jit, launch, padded
from ..common.pool import PER_TOKEN, pool_arguments, shape_of
from .softmax_tiles import attend, hidden_tiles, nothing_seen, score_factors, window_of
from .splits import Splits, split_length, store_split

_PROGRAMS_PER_MULTIPROCESSOR = 4
_REGISTERS = 128  # of a thread, for so many programs to fit


@jit(do_not_specialize=["fewest_tiles"], do_not_specialize_on_alignment=PER_TOKEN)
def _attend_to_split(
    qkv: Value,
    outs: Value,
    log_totals: Value,
    layer: Value,
    block_tables: Value,
    positions: Value,
    token_rows: Value,
    scale: Value,
    cap: Value,
    min_tiles: Value,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    HALF_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    NUM_SINKS: tl.constexpr,
    IS_CHUNKED: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    token, kv_head = tl.program_id(0) // NUM_KV_HEADS, tl.program_id(0) % NUM_KV_HEADS
    split, num_splits = tl.program_id(1), tl.num_programs(1)
    position = tl.load(positions + token)
    gap_start, gap_length = 0, 0
    if WINDOW > 0:
        gap_start, gap_length = hidden_tiles(
            position, 0, position + 1, WINDOW, NUM_SINKS, IS_CHUNKED, KEYS
        )
    length = split_length(position + 1 - gap_length, num_splits, min_tiles, KEYS)
    start = split * length
    if WINDOW > 0:
        is_after = start >= gap_start
        length += tl.where(~is_after & (start + length > gap_start), gap_length, 0)
        start += tl.where(is_after, gap_length, 0)
    if start > position:
        return
    exists = tl.arange(0, ROWS) < GROUP
    heads = kv_head * GROUP + tl.arange(0, ROWS)
    dims = tl.arange(0, DIMS)[None, :]
    inside = exists[:, None] & (dims < HEAD_SIZE)
    qkv += token.to(tl.int64) * (NUM_HEADS + 2 * NUM_KV_HEADS) * HEAD_SIZE
    queries = tl.load(qkv + heads[:, None] * HEAD_SIZE + dims, inside, 0)
    table = block_tables + tl.load(token_rows + token).to(tl.int64) * TABLE_STRIDE

    top, total, mixed = nothing_seen(ROWS, DIMS)
    end = tl.minimum(start + length, position + 1)
    own = tl.full([ROWS], position, tl.int32)
    top, total, mixed = attend(
        queries, own, own, top, total, mixed, layer, table, kv_head,
        start, end, scale, cap, HEAD_SIZE, TOKENS_PER_BLOCK, HALF_STRIDE, HEAD_STRIDE, BLOCK_STRIDE,
        DIMS, KEYS, WINDOW, NUM_SINKS, IS_CHUNKED, IS_MASKED=True,
    )  # fmt: skip
    heads = token.to(tl.int64) * NUM_HEADS + heads
    store_split(outs, log_totals, heads, exists, top, total, mixed, HEAD_SIZE)


def decode_attention(
    qkv: Tensor,
    out: Tensor,
    batch: PagedBatch,
    layer: int,
    scale: float,
    soft_cap: float,
    sink_logits: Tensor | None,
    num_multiprocessors: int,
) -> None:
    """Attend for the batch's first `num_decodes` sequences."""
    shape = shape_of(qkv, batch)
    num_heads, num_kv_heads = shape["NUM_HEADS"], shape["NUM_KV_HEADS"]
    num_runs = batch.num_decodes * num_kv_heads
    room = _PROGRAMS_PER_MULTIPROCESSOR * num_multiprocessors // num_runs
    splits = Splits(out, batch, num_heads, room)
    min_tiles = 2 if room else 8  # on a full chip, short splits only add traffic
    rows, dims = padded(num_heads // num_kv_heads, 16), padded(shape["HEAD_SIZE"], 16)
    keys = max(16, min(64, 16384 // (dims * qkv.element_size())))
    # Widening would take more registers than it needs, and leave room for a program less.
    is_capped = batch.kv.spec.is_quantized and rows * dims * qkv.element_size() <= 4096
    launch(
        _attend_to_split,
        (num_runs, splits.count),
        qkv,
        splits.outs,
        splits.log_totals,
        *pool_arguments(batch, layer),
        *score_factors(scale, soft_cap),
        min_tiles,
        DIMS=dims,
        ROWS=rows,
        KEYS=keys,
        maxnreg=_REGISTERS if is_capped else None,
        num_warps=4 if dims <= 256 else 8,
        num_stages=3 if dims * qkv.element_size() <= 1024 else 1,
        **shape,
        **window_of(batch),
    )
    splits.merge(min_tiles, keys, sink_logits)
