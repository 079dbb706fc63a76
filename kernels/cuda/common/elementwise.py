"""The ops that treat each token alone: lookups, residual + norm, scaling, activation.

Widths are not constants, so that one compiled kernel serves all of a model's.
"""

import math

import torch
import triton.language as tl
from torch import Tensor

from ...interface import Activation, ClampedSwiglu
from .launch import Value, ceil_div, jit, launch, padded

_TILE = tl.constexpr(1024)
_GELU_SLOPE = tl.constexpr(math.sqrt(8 / math.pi))


def tiles_of(x: Tensor) -> tuple[int, int]:
    """The grid of a kernel that finds its part of `x` with `own_tile`."""
    return len(x), ceil_div(x.shape[1], _TILE.value)


@jit
def own_tile(width: Value) -> Value:
    """This program's row, its columns, and which of those exist."""
    columns = tl.program_id(1) * _TILE + tl.arange(0, _TILE)
    return tl.program_id(0).to(tl.int64), columns, columns < width


@jit
def sigmoid(x: Value) -> Value:
    return 1 / (1 + tl.exp(tl.minimum(-x, 80)))


@jit
def tanh(x: Value) -> Value:
    """Triton has one only in a library that its interpreter lacks."""
    return 2 * sigmoid(2 * x) - 1


@jit
def activated(x: Value, KIND: tl.constexpr) -> Value:
    if KIND == "silu":
        x *= sigmoid(x)
    elif KIND == "gelu_tanh":  # its (1 + tanh(y)) / 2 is the sigmoid of 2y
        x *= sigmoid(x * _GELU_SLOPE * (1 + 0.044715 * x * x))
    elif KIND == "gelu":
        x = x * 0.5 * (1 + tl.erf(x * 0.7071067811865476))
    elif KIND == "relu":
        x = tl.maximum(x, 0)
    elif KIND == "relu2":
        x *= tl.maximum(x, 0)
    elif KIND == "sigmoid":
        x = sigmoid(x)
    return x


@jit
def _take_rows(x: Value, scales: Value, rows: Value, out: Value, width: Value) -> None:
    index, columns, inside = own_tile(width)
    row = tl.load(rows + index).to(tl.int64)
    values = tl.load(x + row * width + columns, inside)
    if scales is not None:
        values = values.to(tl.float32) * tl.load(scales + row)
    tl.store(out + index * width + columns, values, inside)


def take_rows(x: Tensor, rows: Tensor, dtype: torch.dtype, scales: Tensor | None = None) -> Tensor:
    out = x.new_empty(len(rows), x.shape[1], dtype=dtype)
    launch(_take_rows, tiles_of(out), x, scales, rows, out, x.shape[1])
    return out


@jit
def _add_norm(
    x: Value,
    residual: Value,
    weight: Value,
    bias: Value,
    out: Value,
    eps: Value,
    offset: Value,
    width: Value,
    TILE: tl.constexpr,
) -> None:
    columns = tl.arange(0, TILE)
    inside = columns < width
    at = tl.program_id(0).to(tl.int64) * width + columns
    total = tl.load(residual + at, inside, 0).to(tl.float32)
    if x is not None:
        total += tl.load(x + at, inside, 0).to(tl.float32)
        tl.store(residual + at, total, inside)
    if bias is not None:
        total = tl.where(inside, total - tl.sum(total) / width, 0)
    scale = tl.rsqrt(tl.sum(total * total) / width + eps)
    normed = total * scale * (tl.load(weight + columns, inside).to(tl.float32) + offset)
    if bias is not None:
        normed += tl.load(bias + columns, inside).to(tl.float32)
    tl.store(out + at, normed, inside)


def add_norm(
    x: Tensor | None,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    offset: float = 0.0,
    bias: Tensor | None = None,
) -> Tensor:
    """The result has the weight's dtype."""
    num_rows, width = residual.shape
    out, tile = weight.new_empty(num_rows, width), padded(width)
    arguments = (x, residual, weight, bias, out, eps, float(offset), width, tile)
    launch(_add_norm, (num_rows,), *arguments, num_warps=min(16, max(1, tile // 256)))
    return out


@jit
def _add(total: Value, x: Value, width: Value) -> None:
    row, columns, inside = own_tile(width)
    at = row * width + columns
    sums = tl.load(total + at, inside).to(tl.float32) + tl.load(x + at, inside).to(tl.float32)
    tl.store(total + at, sums, inside)


def add(total: Tensor, x: Tensor) -> None:
    launch(_add, tiles_of(x), total, x, x.shape[1])


@jit
def _rescale(x: Value, factor: Value, soft_cap: Value, width: Value) -> None:
    row, columns, inside = own_tile(width)
    at = x + row * width + columns
    scaled = tl.load(at, inside).to(tl.float32) * factor
    if soft_cap > 0:
        scaled = soft_cap * tanh(scaled / soft_cap)
    tl.store(at, scaled, inside)


def rescale(x: Tensor, factor: float = 1.0, soft_cap: float = 0.0) -> None:
    launch(_rescale, tiles_of(x), x, float(factor), float(soft_cap), x.shape[1])


@jit
def _activate(
    x: Value,
    factors: Value,
    out: Value,
    width: Value,
    alpha: Value,
    limit: Value,
    KIND: tl.constexpr,
    IS_GATED: tl.constexpr,
) -> None:
    row, columns, inside = own_tile(width)
    gates = x + row * (2 if IS_GATED else 1) * width + columns
    y, up = tl.load(gates, inside).to(tl.float32), 1.0
    if IS_GATED:
        up = tl.load(gates + width, inside).to(tl.float32)
    if factors is not None:
        y *= tl.load(factors + row)
        if IS_GATED:
            up *= tl.load(factors + row)
    if limit is not None:
        y = tl.minimum(y, limit)
        y, up = y * sigmoid(alpha * y), tl.minimum(tl.maximum(up, -limit), limit) + 1
    tl.store(out + row * width + columns, activated(y, KIND) * up, inside)


def activate(
    x: Tensor, activation: Activation | ClampedSwiglu, is_gated: bool, factors: Tensor | None = None
) -> Tensor:
    """`factors` has one for each row, which multiplies it first."""
    kind = (None, None, activation) if isinstance(activation, str) else (*activation, "identity")
    out = x.new_empty(len(x), x.shape[1] // 2 if is_gated else x.shape[1])
    launch(_activate, tiles_of(out), x, factors, out, out.shape[1], *kind, is_gated)
    return out
