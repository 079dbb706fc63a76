"""The inner loop of attention: a tile of queries over a run of one sequence's keys."""

import triton.language as tl

from .launch import Value, jit
from .pool import key_offsets


@jit
def attend(
    queries: Value,
    positions: Value,
    top: Value,
    total: Value,
    out: Value,
    layer: Value,
    table: Value,
    kv_head: Value,
    start: Value,
    end: Value,
    scale: Value,
    HEAD_SIZE: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    DIMS: tl.constexpr,
    KEYS: tl.constexpr,
    IS_MASKED: tl.constexpr,
) -> Value:
    """Folds the keys from `start` to `end` into each query's running (top, total, out).

    Weights are 2^(score - top), and add up to `total`. Unless IS_MASKED, the run is whole tiles
    that every query sees. A tile that a query sees none of leaves its bits as they are.
    """
    dims = tl.arange(0, DIMS)[None, :]
    for first in range(start, end, KEYS):
        keys = first + tl.arange(0, KEYS)
        # Past the end, read the last key again: what lies there could be NaN, or no block at all.
        stored = tl.minimum(keys, end - 1) if IS_MASKED else keys
        blocks = tl.load(table + stored // TOKENS_PER_BLOCK)
        offsets = key_offsets(blocks, kv_head, stored, HEAD_SIZE, TOKENS_PER_BLOCK, BLOCK_STRIDE)
        at = layer + offsets[:, None] + dims
        k = _load_heads(at, dims, HEAD_SIZE, DIMS)
        scores = tl.dot(queries, tl.trans(k), input_precision="ieee") * scale
        if IS_MASKED:
            scores = tl.where(keys[None, :] <= positions[:, None], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp2(scores - new_top[:, None])
        decay = tl.exp2(top - new_top)
        top = new_top
        total = tl.fma(total, decay, tl.sum(weights, 1))  # in every copy that is made of the loop
        v = _load_heads(at + TOKENS_PER_BLOCK * HEAD_SIZE, dims, HEAD_SIZE, DIMS)
        out = tl.dot(weights.to(v.dtype), v, out * decay[:, None], input_precision="ieee")
    return top, total, out


@jit
def _load_heads(at: Value, dims: Value, HEAD_SIZE: tl.constexpr, DIMS: tl.constexpr) -> Value:
    return tl.load(at) if HEAD_SIZE == DIMS else tl.load(at, dims < HEAD_SIZE, 0)


@jit
def nothing_seen(ROWS: tl.constexpr, DIMS: tl.constexpr) -> Value:
    top = tl.full([ROWS], float("-inf"), tl.float32)
    return top, tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, DIMS], tl.float32)
