"""Activations as a quantized matrix wants them: in its columns' order, and in FP8 if it is."""

import torch
import triton.language as tl
from torch import Tensor

from ...interface import Linear, QuantizedLinear
from ..common.eight_bits import narrow, scale_for
from ..common.elementwise import own_tile, tiles_of
from ..common.launch import Value, ceil_div, jit, launch, padded
from .packing import input_order_of

_TILE = 2048


@jit(do_not_specialize=["copies", "first_member", "num_members"])
def _reorder(
    x: Value,
    orders: Value,
    members: Value,
    out: Value,
    width: Value,
    copies: Value,
    first_member: Value,
    num_members: Value,
) -> None:
    row, columns, inside = own_tile(width)
    if members is not None:
        member = tl.load(members + row) - first_member
        orders += tl.minimum(tl.maximum(member, 0), num_members - 1) * width
    inputs = tl.load(orders + columns, inside, 0)
    tl.store(out + row * width + columns, tl.load(x + row // copies * width + inputs), inside)


def in_column_order(
    x: Tensor,
    layer: Linear,
    members: Tensor | None = None,
    first_member: int = 0,
    num_members: int = 1,
) -> Tensor:
    """If `layer` leads a stack, `members` has the ids of those that the rows will meet.

    Each member has its own order, so a row that meets several is copied for each.
    """
    if (order := input_order_of(layer)) is None or not len(x):
        return x
    out = x.new_empty(len(x) if members is None else members.numel(), x.shape[1])
    sizes = (x.shape[1], len(out) // len(x), first_member, num_members)
    launch(_reorder, tiles_of(out), x, order, members, out, *sizes)
    return out


@jit(do_not_specialize=["num_groups"])
def _narrow_to_fp8(
    x: Value,
    out: Value,
    scales: Value,
    width: Value,
    group_size: Value,
    num_groups: Value,
    GROUPS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, groups = tl.program_id(0).to(tl.int64), tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    dims, starts = tl.arange(0, TILE)[None, :], groups[:, None] * group_size
    lengths, at = tl.minimum(group_size, width - starts), row * width + starts + dims
    largest = tl.zeros([GROUPS, TILE], tl.float32)
    for first in range(0, group_size, TILE):
        values = tl.load(x + at + first, first + dims < lengths, 0).to(tl.float32)
        largest = tl.maximum(largest, tl.abs(values))
    scale = scale_for(tl.max(largest, 1), out.dtype.element_ty)
    tl.store(scales + row * num_groups + groups, scale, groups < num_groups)
    for first in range(0, group_size, TILE):
        values = tl.load(x + at + first, first + dims < lengths, 0).to(tl.float32)
        narrowed = narrow(values, scale[:, None], out.dtype.element_ty)
        tl.store(out + at + first, narrowed, first + dims < lengths)


def as_operand(x: Tensor, layer: Linear) -> tuple[Tensor, Tensor | None]:
    """For FP8 weights, `x` in FP8, with a scale for each token and each of the weights' groups."""
    if not isinstance(layer, QuantizedLinear) or layer.weight.dtype != torch.float8_e4m3fn:
        return x, None
    width = x.shape[1]
    group_size = min(layer.group_size, width)
    num_groups, tile = ceil_div(width, group_size), min(padded(group_size), _TILE)
    out = x.new_empty(x.shape, dtype=layer.weight.dtype)
    scales = x.new_empty(len(x), num_groups, dtype=torch.float32)
    grid = (len(x), ceil_div(num_groups, _TILE // tile))
    sizes = (width, group_size, num_groups, _TILE // tile, tile)
    launch(_narrow_to_fp8, grid, x, out, scales, *sizes)
    return out, scales
