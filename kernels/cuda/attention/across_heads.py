"""RMS norms over all of a token's queries, and over all of its keys.

They take two kernels, since ranks that share out the heads add up their squares in between.
"""

import torch
import triton.language as tl
from torch import Tensor

from ...interface import HeadNorm
from ..common.elementwise import own_tile, tiles_of
from ..common.launch import Value, jit, launch, padded


@jit(do_not_specialize=["num_parts"])
def _mean_squares(
    qkv: Value,
    out: Value,
    stride: Value,
    num_queries: Value,
    num_keys: Value,
    num_parts: Value,
    TILE: tl.constexpr,
) -> None:
    token, is_keys = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns, size = tl.arange(0, TILE), tl.where(is_keys == 1, num_keys, num_queries)
    x = tl.load(qkv + token * stride + is_keys * num_queries + columns, columns < size, 0)
    x = x.to(tl.float32)
    tl.store(out + 2 * token + is_keys, tl.sum(x * x) / (size * num_parts))


def mean_squares(qkv: Tensor, norm: HeadNorm, num_parts: int) -> Tensor:
    out, tile = qkv.new_empty(len(qkv), 2, dtype=torch.float32), padded(max(norm.sizes))
    arguments = qkv, out, qkv.shape[1], *norm.sizes, num_parts, tile
    launch(_mean_squares, (len(qkv), 2), *arguments, num_warps=min(16, max(1, tile // 256)))
    return out


@jit
def _norm_across_heads(
    qkv: Value,
    means: Value,
    query_norm: Value,
    key_norm: Value,
    eps: Value,
    offset: Value,
    stride: Value,
    num_queries: Value,
    num_keys: Value,
) -> None:
    token, columns, inside = own_tile(num_queries + num_keys)
    is_key = columns >= num_queries
    weights = tl.load(query_norm + columns, ~is_key, 0)
    weights += tl.load(key_norm + columns - num_queries, inside & is_key, 0)
    mean = tl.where(is_key, tl.load(means + 2 * token + 1), tl.load(means + 2 * token))
    at = qkv + token * stride + columns
    x = tl.load(at, inside).to(tl.float32)
    tl.store(at, x * tl.rsqrt(mean + eps) * (weights + offset), inside)


def norm_across_heads(qkv: Tensor, means: Tensor, norm: HeadNorm) -> None:
    weights = norm.query_weight, norm.key_weight, norm.eps, float(norm.offset)
    grid = tiles_of(qkv[:, : sum(norm.sizes)])
    launch(_norm_across_heads, grid, qkv, means, *weights, qkv.shape[1], *norm.sizes)
