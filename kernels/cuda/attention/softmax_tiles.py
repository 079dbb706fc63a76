"""The inner loop of attention: an online softmax for a tile of queries over a run of keys."""

import math

import triton.language as tl

from ...interface import PagedBatch
from ..common.eight_bits import widen
from ..common.elementwise import tanh
from ..common.launch import DType, Value, jit
from ..common.pool import key_offsets, load_scales

LOG2_E = math.log2(math.e)  # scores are powers of two
_LOG2_E = tl.constexpr(LOG2_E)
_LOWEST = tl.constexpr(-3e38)
_BEYOND_ANY_POSITION = 1 << 30  # and small enough to round up in 32 bits


def window_of(batch: PagedBatch) -> dict[str, int]:
    """The window as constants for a kernel. A WINDOW of 0 compiles to nothing."""
    window = batch.kv.spec.window
    num_sinks = min(window.num_sinks, _BEYOND_ANY_POSITION)
    return {"WINDOW": window.size, "NUM_SINKS": num_sinks, "IS_CHUNKED": window.is_chunked}


@jit
def hidden_end(
    position: Value, WINDOW: tl.constexpr, NUM_SINKS: tl.constexpr, IS_CHUNKED: tl.constexpr
) -> Value:
    """The query at `position` does not see the keys from NUM_SINKS up to this one."""
    if IS_CHUNKED:
        end = tl.maximum(position, 0) // WINDOW * WINDOW
    else:
        end = NUM_SINKS + tl.maximum(position + 1 - WINDOW, 0)
    return end


@jit
def hidden_tiles(
    position: Value,
    start: Value,
    end: Value,
    WINDOW: tl.constexpr,
    NUM_SINKS: tl.constexpr,
    IS_CHUNKED: tl.constexpr,
    KEYS: tl.constexpr,
) -> Value:
    """The whole tiles between `start` and `end` that it does not see: (first key, keys)."""
    first = tl.maximum(start, (NUM_SINKS + KEYS - 1) // KEYS * KEYS)
    last = tl.minimum(end, hidden_end(position, WINDOW, NUM_SINKS, IS_CHUNKED) // KEYS * KEYS)
    return first, tl.maximum(last - first, 0)


def score_factors(scale: float, soft_cap: float) -> tuple[float, float | None]:
    """The `scale` and `cap` that `attend` takes."""
    return (scale / soft_cap, soft_cap * LOG2_E) if soft_cap else (scale * LOG2_E, None)


@jit
def attend(
    queries: Value,
    positions: Value,
    last_keys: Value,
    top: Value,
    total: Value,
    out: Value,
    layer: Value,
    table: Value,
    kv_head: Value,
    start: Value,
    end: Value,
    scale: Value,
    cap: Value,
    HEAD_SIZE: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    HALF_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    DIMS: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    NUM_SINKS: tl.constexpr,
    IS_CHUNKED: tl.constexpr,
    IS_MASKED: tl.constexpr,
) -> Value:
    """Folds the keys from `start` to `end` into each query's running (top, total, out).

    Weights are 2^(score - top), and add up to `total`. Unless IS_MASKED, the run is whole tiles
    that every query sees. A tile that a query sees none of leaves its bits as they are.

    Eight-bit keys and values enter the products unscaled. Their scales go to scores and weights.
    """
    HAS_HOLE: tl.constexpr = IS_MASKED and WINDOW > 0
    gap_start, gap_length, hole_end, stop = 0, 0, 0, end
    if HAS_HOLE:  # what the first query does not see, none does
        earliest = tl.min(positions)
        gap_start, gap_length = hidden_tiles(
            earliest, start, end, WINDOW, NUM_SINKS, IS_CHUNKED, KEYS
        )
        hole_end, stop = hidden_end(earliest, WINDOW, NUM_SINKS, IS_CHUNKED), end - gap_length
    for first in range(start, stop, KEYS):
        keys = first + tl.arange(0, KEYS)
        if HAS_HOLE:
            keys += tl.where(first >= gap_start, gap_length, 0)
        # Past the end, read the last key again: what lies there could be NaN, or no block at all.
        stored = tl.minimum(keys, end - 1) if IS_MASKED else keys
        if HAS_HOLE:  # a hidden key could be NaN too, so read the first one after the hole
            stored = tl.where(_is_outside(keys, NUM_SINKS, hole_end), stored, hole_end)
        blocks = tl.load(table + stored // TOKENS_PER_BLOCK)
        offsets, scale_offsets = key_offsets(
            blocks, kv_head, stored, HEAD_SIZE, TOKENS_PER_BLOCK, HEAD_STRIDE, BLOCK_STRIDE
        )
        k = load_heads(layer + offsets, queries.dtype, HEAD_SIZE, DIMS)
        scores = tl.dot(queries, tl.trans(k), input_precision="ieee")
        value_scales = None
        if layer.dtype.element_ty.primitive_bitwidth == 8:
            scores *= (load_scales(layer, scale_offsets, keys) * scale)[None, :]
            value_scales = load_scales(layer + HALF_STRIDE, scale_offsets, keys)[None, :]
            if IS_MASKED:  # past the end, it may be the last key's unwritten neighbour
                value_scales = tl.where(keys[None, :] < end, value_scales, 0)
            if HAS_HOLE:
                is_stored = _is_outside(keys[None, :], NUM_SINKS, hole_end)
                value_scales = tl.where(is_stored, value_scales, 0)
        else:
            scores *= scale
        if cap is not None:
            scores = cap * tanh(scores)
        if IS_MASKED:
            scores = tl.where(keys[None, :] <= last_keys[:, None], scores, float("-inf"))
        if HAS_HOLE:
            ends = hidden_end(positions, WINDOW, NUM_SINKS, IS_CHUNKED)[:, None]
            scores = tl.where(_is_outside(keys[None, :], NUM_SINKS, ends), scores, float("-inf"))
        heights = scores
        if value_scales is not None and queries.dtype == tl.float16:
            # Any top gives the same softmax. This one brings the largest scaled weight to between
            # 1 and 2, where float16 would otherwise lose the weights of small values.
            heights += ((value_scales.to(tl.int32, bitcast=True) >> 23) - 127).to(tl.float32)
        new_top = tl.maximum(top, tl.max(heights, 1))
        if HAS_HOLE:  # a query may have seen nothing yet, and -inf less -inf is NaN
            new_top = tl.maximum(new_top, _LOWEST)
        weights = tl.exp2(scores - new_top[:, None])
        decay = tl.exp2(top - new_top)
        top = new_top
        total = tl.fma(total, decay, tl.sum(weights, 1))  # in every copy that is made of the loop
        if value_scales is not None:
            weights *= value_scales
        v = load_heads(layer + offsets + HALF_STRIDE, queries.dtype, HEAD_SIZE, DIMS)
        out = tl.dot(weights.to(v.dtype), v, out * decay[:, None], input_precision="ieee")
    return top, total, out


@jit
def sink_weight(sink_logits: Value, top: Value) -> Value:
    """What a sink adds to the total of weights that are 2^(score - top). It stays finite."""
    return tl.exp2(tl.minimum(tl.load(sink_logits) * _LOG2_E - top, 120))


@jit
def _is_outside(keys: Value, hole_start: tl.constexpr, hole_end: Value) -> Value:
    return (keys < hole_start) | (keys >= hole_end)


@jit
def load_heads(starts: Value, DTYPE: DType, HEAD_SIZE: tl.constexpr, DIMS: tl.constexpr) -> Value:
    dims = tl.arange(0, DIMS)[None, :]
    at = starts[:, None] + dims
    heads = tl.load(at) if HEAD_SIZE == DIMS else tl.load(at, dims < HEAD_SIZE, 0.0)
    return widen(heads, DTYPE) if heads.dtype.primitive_bitwidth == 8 else heads


@jit
def nothing_seen(ROWS: tl.constexpr, DIMS: tl.constexpr) -> Value:
    top = tl.full([ROWS], float("-inf"), tl.float32)
    return top, tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, DIMS], tl.float32)
