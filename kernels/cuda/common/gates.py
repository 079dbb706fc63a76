"""Multiplying by the activation of a gate, with or without a norm. Inputs are read in place."""

import triton.language as tl
from torch import Tensor

from ...interface import Activation, GatedNorm
from .elementwise import activated, own_tile, tiles_of
from .launch import Value, jit, launch, padded


@jit
def _gate(
    x: Value,
    x_token_stride: Value,
    x_head_stride: Value,
    gates: Value,
    gate_token_stride: Value,
    gate_head_stride: Value,
    gate_stride: Value,
    out: Value,
    out_stride: Value,
    width: Value,
    size: Value,
    KIND: tl.constexpr,
) -> None:
    token, columns, inside = own_tile(width)
    head, within = columns // size, columns % size
    y = tl.load(x + token * x_token_stride + head * x_head_stride + within, inside)
    if gates is not None:
        at = gates + token * gate_token_stride + head * gate_head_stride + within * gate_stride
        y = y.to(tl.float32) * activated(tl.load(at, inside).to(tl.float32), KIND)
    tl.store(out + token * out_stride + columns, y, inside)


def gate(x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
    out = x.new_empty(len(x), x.shape[1] * x.shape[2])
    _gate_into(out, x, gates.expand_as(x), activation)
    return out


def concatenate(*parts: Tensor) -> Tensor:
    widths = [part.shape[1] * part.shape[2] for part in parts]
    out = parts[0].new_empty(len(parts[0]), sum(widths))
    for columns, part in zip(out.split(widths, dim=1), parts, strict=True):
        _gate_into(columns, part, None, "identity")
    return out


def _gate_into(out: Tensor, x: Tensor, gates: Tensor | None, activation: Activation) -> None:
    inputs = x, *x.stride()[:2], gates, *((0, 0, 0) if gates is None else gates.stride())
    launch(_gate, tiles_of(out), *inputs, out, out.stride(0), out.shape[1], x.shape[2], activation)


@jit
def _gated_norm(
    x: Value,
    gates: Value,
    token_stride: Value,
    head_stride: Value,
    head_size: Value,
    weight: Value,
    weight_size: Value,
    out: Value,
    eps: Value,
    size: Value,
    KIND: tl.constexpr,
    GATES_FIRST: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token, first, within = (
        tl.program_id(0).to(tl.int64),
        tl.program_id(1) * size,
        tl.arange(0, TILE),
    )
    inside, at = within < size, token * tl.num_programs(1) * size + first + within
    gates += token * token_stride + first // head_size * head_stride + first % head_size
    plain = tl.load(x + at, inside, 0).to(tl.float32)
    gated = plain * activated(tl.load(gates + within, inside, 0).to(tl.float32), KIND)
    measured = gated if GATES_FIRST else plain
    scale = tl.rsqrt(tl.sum(measured * measured) / size + eps)
    tl.store(
        out + at, gated * scale * tl.load(weight + first % weight_size + within, inside), inside
    )


def gated_norm(x: Tensor, gates: Tensor, norm: GatedNorm) -> Tensor:
    out, tile = x.new_empty(x.shape), padded(norm.group_size)
    launch(
        _gated_norm,
        (len(x), x.shape[1] // norm.group_size),
        *(x, gates, *gates.stride()[:2], gates.shape[2], norm.weight, len(norm.weight), out),
        *(norm.eps, norm.group_size, norm.activation, norm.gates_first, tile),
        num_warps=min(16, max(1, tile // 256)),
    )
    return out
