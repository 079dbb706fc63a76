"""The inner loop of every matrix product: a tile of activations times weights of any kind.

Small weights are widened in registers, exactly, and it is the float32 sums that are scaled: once
at the end, or after each step if the scales are for groups. Only codes are scaled first. See
packing.py for the kinds.
"""

import triton.language as tl

from ..common.eight_bits import widen, widen_e4m3_bytes
from ..common.launch import DType, Value, jit
from .codes import dequantize_step

# Tiles of rows that run together, so that a tile of weights is read from the L2 cache.
_BAND = tl.constexpr(16)


@jit
def tile_of_program(num_row_tiles: Value, num_columns: Value, COLUMNS: tl.constexpr) -> Value:
    """Which tile of rows this program computes, and which columns."""
    band_size = _BAND * tl.cdiv(num_columns, COLUMNS)
    first_tile, index = tl.program_id(0) // band_size * _BAND, tl.program_id(0) % band_size
    height = tl.minimum(_BAND, num_row_tiles - first_tile)
    return first_tile + index % height, index // height * COLUMNS + tl.arange(0, COLUMNS)


@jit
def multiply(
    x: Value,
    x_scales: Value,
    x_width: Value,
    rows: Value,
    has_row: Value,
    weight: Value,
    scales: Value,
    zeros: Value,
    mins: Value,
    factors: Value,
    min_factors: Value,
    member: Value,
    columns: Value,
    num_columns: Value,
    depth: Value,
    first_step: Value,
    last_step: Value,
    steps_per_group: Value,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    FORM: tl.constexpr,
) -> Value:
    """Float32 `[column, row]`, since tensor cores take only their left operand from registers.

    Each element's sum runs front to back, whatever else is in the tile. `member` is the matrix's
    place in its stack. Only FP8 activations have scales.
    """
    member, rows = member.to(tl.int64), rows.to(tl.int64)
    if FORM is None:
        sums = _multiply_unscaled(
            x, x_scales, x_width, rows, has_row, weight, scales, zeros, member, columns,
            num_columns, depth, first_step, last_step, steps_per_group, DEPTH, STAGES,
        )  # fmt: skip
    else:
        dims = tl.arange(0, DEPTH)[:, None]
        right = x + rows[None, :] * x_width + dims
        sums = tl.zeros([columns.shape[0], rows.shape[0]], tl.float32)
        for step in tl.range(first_step, last_step, num_stages=STAGES):
            a = dequantize_step(
                weight, scales, mins, factors, min_factors, member, columns, num_columns, depth,
                step, FORM,
            )  # fmt: skip
            b = tl.load(right + step * DEPTH, has_row[None, :] & (dims < depth - step * DEPTH), 0.0)
            sums = tl.dot(a.to(b.dtype), b, sums, input_precision="ieee")
    return sums


@jit
def _multiply_unscaled(
    x: Value,
    x_scales: Value,
    x_width: Value,
    rows: Value,
    has_row: Value,
    weight: Value,
    scales: Value,
    zeros: Value,
    member: Value,
    columns: Value,
    num_columns: Value,
    depth: Value,
    first_step: Value,
    last_step: Value,
    steps_per_group: Value,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> Value:
    WIDTH: tl.constexpr = DEPTH if zeros is None else DEPTH // 2  # of a step's stored weights
    dtype = x.dtype.element_ty
    has_column = columns < num_columns
    weight_width = depth if zeros is None else tl.cdiv(depth, DEPTH) * WIDTH
    num_groups = 1 if steps_per_group is None else tl.cdiv(depth, steps_per_group * DEPTH)
    dims = tl.arange(0, WIDTH)
    left = weight + (member * num_columns + columns)[:, None] * weight_width + dims[None, :]
    right = x + rows[None, :] * x_width + dims[:, None]
    if scales is not None:
        scales += member * num_groups * num_columns + columns
    if x_scales is not None:
        x_scales += rows * num_groups
    if zeros is not None:  # as whole words, since only those can be loaded ahead
        num_words = tl.cdiv(num_columns, 4)
        zeros = zeros.to(tl.pointer_type(tl.int32)) + member * num_groups * num_words + columns // 4

    sums = tl.zeros([columns.shape[0], rows.shape[0]], tl.float32)
    for step in tl.range(first_step, last_step, num_stages=STAGES):
        first, inside = step * DEPTH, dims < depth - step * DEPTH
        a = tl.load(left + step * WIDTH, has_column[:, None] & inside[None, :], 0.0)
        b = tl.load(right + first, has_row[None, :] & inside[:, None], 0.0)
        if steps_per_group is None:
            sums = _dot(a, b, sums)
        else:
            group = step // steps_per_group
            if zeros is None:
                part = _dot(a, b, None)
            else:
                words = tl.load(zeros + group * num_words, has_column, 0)
                zero = (words >> columns % 4 * 8 & 0xFF)[:, None]
                part = _dot(_widen_four_bits(a & 15, zero, dtype), b, None)
                inside = WIDTH + dims < depth - first
                b = tl.load(right + first + WIDTH, has_row[None, :] & inside[:, None], 0.0)
                part = _dot(_widen_four_bits(a >> 4, zero, dtype), b, part)
            if x_scales is not None:
                part *= tl.load(x_scales + group, has_row, 0)[None, :]
            scale = tl.load(scales + group * num_columns, has_column, 0)[:, None]
            sums = tl.fma(part, scale, sums)  # in every copy that is made of the loop
    if steps_per_group is None and x_scales is not None:
        sums *= tl.load(x_scales, has_row, 0)[None, :]
    if steps_per_group is None and scales is not None:
        sums *= tl.load(scales, has_column, 0)[:, None]
    return sums


@jit
def _dot(a: Value, b: Value, sums: Value) -> Value:
    if b.dtype.is_fp8():  # Hopper's own sums of FP8 have few bits, so they last for one step
        sums = tl.dot(a, b, sums, max_num_imprecise_acc=a.shape[1])
    else:
        wide = widen_e4m3_bytes(a, b.dtype) if a.dtype.is_uint8() else widen(a, b.dtype)
        sums = tl.dot(wide, b, sums, input_precision="ieee")
    return sums


@jit
def _widen_four_bits(values: Value, zero: Value, DTYPE: DType) -> Value:
    """Widen and subtract the zero. Placed in a float's last bits, they need no slow conversion."""
    if DTYPE.is_fp32():
        wide = values.to(DTYPE) - zero.to(DTYPE)
    else:
        wide = _in_last_bits(values, DTYPE) - _in_last_bits(zero, DTYPE)
    return wide


@jit
def _in_last_bits(x: Value, DTYPE: DType) -> Value:
    """1024 + x or 128 + x, from where the type counts in ones."""
    return (x.to(tl.uint16) | (0x6400 if DTYPE.is_fp16() else 0x4300)).to(DTYPE, bitcast=True)
