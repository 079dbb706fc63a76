"""Dequantizing a tile of codes in registers, for a product or an embedding.

packing.py describes how they lie, and `QuantizedMatrix` what they stand for.
"""

from dataclasses import dataclass

import torch
import triton.language as tl
from torch import Tensor

from ...interface import Linear, QuantizedLinear
from ...quantization import DOUBLED_E2M1, RUN
from ..common.eight_bits import widen_e4m3_bytes
from ..common.launch import Value, ceil_div, jit, launch
from .packing import CODES_STEP, has_codes

_STEP, _RUNS = tl.constexpr(CODES_STEP), tl.constexpr(CODES_STEP // RUN)
_BYTE = tl.constexpr(0xFF)
_TOKENS = 16
_BYTE_SCALES = {torch.float8_e4m3fn: "e4m3", torch.float8_e8m0fnu: "e8m0", torch.uint8: "nibbles"}


@dataclass(frozen=True)
class Form:
    """What a kernel is compiled for."""

    low_bits: int
    high_bits: int
    zero: int
    is_e2m1: bool
    low_levels: int  # a byte for each of the first eight codes, if they have levels
    high_levels: int
    byte_scales: str  # the type of scales that are passed as bytes
    group_size: int  # 0 is the whole row
    block_size: int
    num_parts: int  # of a step, each of which lies in one group


def form_of(layer: Linear) -> Form | None:
    if not has_codes(layer):
        return None
    assert isinstance(layer, QuantizedLinear) and layer.coding and layer.scales is not None
    coding, sizes = layer.coding, (layer.group_size, layer.block_size)
    levels = bytes(level % 256 for level in coding.levels or [0] * 16)
    low_levels, high_levels = memoryview(levels).cast("q")
    group_size, block_size = (size if size < layer.in_features else 0 for size in sizes)
    return Form(
        low_bits=coding.planes[0],
        high_bits=coding.bits - coding.planes[0],
        zero=coding.zero,
        is_e2m1=coding == DOUBLED_E2M1,
        low_levels=low_levels,
        high_levels=high_levels,
        byte_scales=_BYTE_SCALES.get(layer.scales.dtype, ""),
        group_size=group_size,
        block_size=block_size,
        num_parts=CODES_STEP // (RUN // 2 if group_size % RUN else RUN),
    )


def weights_of(layer: Linear) -> tuple[Tensor | None, ...]:
    """The tensors that `multiply` takes. For a stack, pass its first member."""
    scales = layer.scales
    if not isinstance(layer, QuantizedLinear):
        return layer.weight, scales, None, None, None, None
    if scales is not None and scales.dtype in _BYTE_SCALES:  # which not every chip has
        scales = scales.view(torch.uint8)
    return layer.weight, scales, layer.zeros, layer.mins, layer.factors, layer.min_factors


@jit
def dequantize_step(
    weight: Value,
    scales: Value,
    mins: Value,
    factors: Value,
    min_factors: Value,
    member: Value,
    outputs: Value,
    num_outputs: Value,
    depth: Value,
    step: Value,
    FORM: tl.constexpr,
) -> Value:
    """Float32 `[output, input]`. It is finite past the matrix's ends."""
    exists, num_runs = (outputs < num_outputs)[:, None], tl.cdiv(depth, _STEP) * _RUNS
    rows = member * num_outputs + outputs
    words = weight + (rows * (num_runs * (FORM.low_bits + FORM.high_bits)))[:, None]
    codes = _read_plane(words, exists, step, FORM.low_bits)
    if FORM.high_bits:
        words += num_runs * FORM.low_bits
        codes |= _read_plane(words, exists, step, FORM.high_bits) << FORM.low_bits
    if FORM.is_e2m1:  # moved into a float16, its bits are worth 2^14 times less
        bits = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.uint16)
        levels = bits.to(tl.float16, bitcast=True).to(tl.float32) * 32768.0
    elif FORM.low_levels:
        eight = tl.where(codes < 8, FORM.low_levels, FORM.high_levels)
        levels = (eight >> (codes & 7) * 8).to(tl.int8).to(tl.float32)
    else:  # as the last bits of 2^23, they need no slow conversion
        levels = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + FORM.zero)

    starts = (tl.arange(0, FORM.num_parts) * (_STEP // FORM.num_parts) + step * _STEP)[None, :]
    exists &= starts < depth
    by_group = _places(member, outputs, num_outputs, starts, depth, FORM.group_size)
    by_block = _places(member, outputs, num_outputs, starts, depth, FORM.block_size)
    scale, offset = tl.load(scales + by_group, exists, 0), None
    if mins is not None:
        offset = tl.load(mins + by_group, exists, 0).to(tl.float32)
    if FORM.byte_scales == "nibbles":
        scale, offset = scale & 15, (scale >> 4).to(tl.float32)
    elif FORM.byte_scales == "e4m3":
        scale = widen_e4m3_bytes(scale, tl.float32)
    elif FORM.byte_scales == "e8m0":
        scale = (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    scale = scale.to(tl.float32)
    if factors is not None:
        scale *= tl.load(factors + by_block, exists, 0).to(tl.float32)
    if min_factors is not None:
        offset *= tl.load(min_factors + by_block, exists, 0).to(tl.float32)
    parts = levels.reshape(outputs.shape[0], FORM.num_parts, _STEP // FORM.num_parts)
    parts *= scale[:, :, None]
    if offset is not None:
        parts -= offset[:, :, None]
    return parts.reshape(outputs.shape[0], _STEP)


@jit
def _read_plane(words: Value, exists: Value, step: Value, WIDTH: tl.constexpr) -> Value:
    own = tl.load(words + step * (_RUNS * WIDTH) + tl.arange(0, _RUNS * WIDTH)[None, :], exists, 0)
    places = tl.arange(0, 32 // WIDTH)
    shifts = places // 4 * WIDTH + places % 4 * 8
    codes = own[:, :, None] >> shifts[None, None, :] & _BYTE >> 8 - WIDTH
    return codes.reshape(words.shape[0], _STEP)


@jit
def _places(
    member: Value,
    outputs: Value,
    num_outputs: Value,
    starts: Value,
    depth: Value,
    SPAN: tl.constexpr,
) -> Value:
    """Where the scales are, if there is one for each `SPAN` inputs."""
    lines = member + 0 * starts
    if SPAN:
        lines = member * tl.cdiv(depth, SPAN) + starts // SPAN
    return lines * num_outputs + outputs[:, None]


@jit(do_not_specialize=["num_tokens"])
def _embed_codes(
    weight: Value,
    scales: Value,
    mins: Value,
    factors: Value,
    min_factors: Value,
    token_ids: Value,
    out: Value,
    num_tokens: Value,
    num_rows: Value,
    width: Value,
    FORM: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    tokens, step = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1)
    rows = tl.load(token_ids + tokens, tokens < num_tokens, 0).to(tl.int64)
    values = dequantize_step(
        weight, scales, mins, factors, min_factors, 0, rows, num_rows, width, step, FORM
    )
    columns = (step * _STEP + tl.arange(0, _STEP))[None, :]
    inside = (tokens < num_tokens)[:, None] & (columns < width)
    tl.store(out + tokens.to(tl.int64)[:, None] * width + columns, values, inside)


def embed_codes(token_ids: Tensor, table: Linear) -> Tensor:
    out = token_ids.new_empty(len(token_ids), table.in_features, dtype=torch.float32)
    weight, scales, _, *others = weights_of(table)
    grid = ceil_div(len(out), _TOKENS), ceil_div(table.in_features, CODES_STEP)
    sizes = len(out), table.out_features, table.in_features
    arguments = weight, scales, *others, token_ids, out, *sizes
    launch(_embed_codes, grid, *arguments, form_of(table), _TOKENS)
    return out
