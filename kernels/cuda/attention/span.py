"""Attention over a span of keys for each token. A program takes one head of one token.

An encoder-decoder's prompts are short, so nearly all queries decode, and memory limits those.
"""

import triton.language as tl
from torch import Tensor

from ...interface import KeySpans, PagedBatch
from ..common.launch import Value, jit, launch, padded
from ..common.pool import key_offsets, load_scales, shape_of
from .softmax_tiles import load_heads


@jit
def _span_attention(
    queries: Value,
    out: Value,
    layer: Value,
    block_tables: Value,
    token_rows: Value,
    firsts: Value,
    lasts: Value,
    bias: Value,
    bias_starts: Value,
    bias_stride: Value,
    query_stride: Value,
    scale: Value,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    HALF_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    DIMS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    token, head, dims = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, DIMS)
    query = tl.load(queries + token * query_stride + head * HEAD_SIZE + dims, dims < HEAD_SIZE, 0)
    query = query.to(tl.float32)[None, :] * scale
    table = block_tables + tl.load(token_rows + token).to(tl.int64) * TABLE_STRIDE
    last = tl.load(lasts + token)
    top, total = tl.full([], float("-inf"), tl.float32), tl.zeros([], tl.float32)
    mixed = tl.zeros([DIMS], tl.float32)
    for first in range(tl.load(firsts + token), last + 1, KEYS):
        keys = first + tl.arange(0, KEYS)
        stored = tl.minimum(keys, last)  # what lies beyond could be NaN, or no block at all
        blocks = tl.load(table + stored // TOKENS_PER_BLOCK)
        offsets, scale_offsets = key_offsets(
            blocks, head, stored, HEAD_SIZE, TOKENS_PER_BLOCK, HEAD_STRIDE, BLOCK_STRIDE
        )
        k = load_heads(layer + offsets, queries.dtype.element_ty, HEAD_SIZE, DIMS)
        scores = tl.sum(k.to(tl.float32) * query, 1)
        if layer.dtype.element_ty.primitive_bitwidth == 8:
            scores *= load_scales(layer, scale_offsets, stored)
        if bias is not None:
            scores += tl.load(bias + head * bias_stride + tl.load(bias_starts + token) + stored)
        scores = tl.where(keys <= last, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 0))
        weights, decay = tl.exp(scores - new_top), tl.exp(top - new_top)
        top, total = new_top, total * decay + tl.sum(weights, 0)
        if layer.dtype.element_ty.primitive_bitwidth == 8:
            weights *= load_scales(layer + HALF_STRIDE, scale_offsets, stored)
        v = load_heads(layer + offsets + HALF_STRIDE, queries.dtype.element_ty, HEAD_SIZE, DIMS)
        mixed = mixed * decay + tl.sum(v.to(tl.float32) * weights[:, None], 0)
    at = out + (token * NUM_KV_HEADS + head) * HEAD_SIZE + dims
    tl.store(at, mixed / tl.where(total > 0, total, 1), dims < HEAD_SIZE)


def span_attention(
    queries: Tensor, spans: KeySpans, batch: PagedBatch, layer: int, scale: float
) -> Tensor:
    spec, shape = batch.kv.spec, shape_of(queries, batch)
    del shape["NUM_HEADS"]
    out = queries.new_empty(len(queries), spec.num_kv_heads * spec.head_size)
    dims = padded(spec.head_size, 16)
    launch(
        _span_attention,
        (len(queries), spec.num_kv_heads),
        queries,
        out,
        batch.kv.layers[layer],
        batch.block_tables,
        batch.token_rows,
        spans.firsts,
        spans.lasts,
        spans.bias,
        spans.bias_starts,
        spans.bias_stride,
        queries.shape[1],
        float(scale),
        DIMS=dims,
        KEYS=min(64, 4096 // dims),
        **shape,
    )
    return out
