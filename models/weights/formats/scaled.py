"""The formats that store a matrix as `[out, in]`, with its scales in `weight_scale`.

They are FP8, compressed-tensors' integers, MXFP4 and NVFP4.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ....kernels.quantization import DOUBLED_E2M1, FOUR_BITS, Coding, QuantizedMatrix
from ...config.packing import Packing
from ..reader import STORED_DTYPES, WeightSource
from ..slices import Slice, covering
from .columns import count_groups, groups_of, halved_powers, read_order, split_nibbles

FP8, _E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu


def read_fp8(weights: WeightSource, packing: Packing, piece: Slice) -> QuantizedMatrix:
    values = _read_values(weights, piece, "weight", FP8, 1)
    # Both multiply: "inv" is for the inverse of what the weights were multiplied by.
    name = "weight_scale_inv" if f"{piece.module}.weight_scale_inv" in weights else "weight_scale"
    scales, size = _read_scales(weights, packing, piece, [*STORED_DTYPES, _E8M0], name)
    return QuantizedMatrix(values, scales.float(), size)


def read_integers(weights: WeightSource, packing: Packing, piece: Slice) -> QuantizedMatrix:
    """Packed ones count up from the most negative."""
    module, bits = piece.module, 4 if packing.method == "int4" else 8
    if f"{module}.weight_packed" in weights:
        values = _read_values(weights, piece, "weight_packed", torch.int32, 32 // bits)
    else:
        values = _read_values(weights, piece, "weight", torch.int8, 1).view(torch.uint8) ^ 128
    order = read_order(weights, packing, f"{module}.weight_g_idx", piece.shape[1])
    values = values if order is None else values[:, order]
    scales, size = _read_scales(weights, packing, piece, STORED_DTYPES)
    matrix = QuantizedMatrix(values, scales, size, None, order, Coding(bits, 1 << bits - 1))
    # A symmetric one may have a tensor of zeros there, which is not packed.
    name = f"{module}.weight_zero_point"
    if bits == 8 or name not in weights or weights.describe(name).dtype != torch.int32:
        return matrix
    shape = -(-piece.shape[0] // 8), count_groups(piece, packing.group_size)
    words = weights.read(name, *shape, rows=covering(piece.rows, 8), dtypes=[torch.int32])
    zeros = split_nibbles(words.T.contiguous(), piece.rows).T
    return replace(
        matrix, coding=FOUR_BITS, zeros=zeros[:, groups_of(piece, packing.group_size)[1]]
    )


def read_fp4(weights: WeightSource, packing: Packing, piece: Slice) -> QuantizedMatrix:
    is_modelopt = f"{piece.module}.weight_packed" not in weights
    name = "weight" if is_modelopt else "weight_packed"
    values = _read_values(weights, piece, name, torch.uint8, 2)
    if packing.method == "mxfp4":
        scales, size = _read_scales(weights, packing, piece, [torch.uint8, _E8M0])
        return QuantizedMatrix(values, halved_powers(scales), size, coding=DOUBLED_E2M1)
    scales, size = _read_scales(weights, packing, piece, [FP8])
    name = f"{piece.module}.weight_{'scale_2' if is_modelopt else 'global_scale'}"
    stored = weights.read(name, *[1] * len(weights.describe(name).shape)).float()
    factors = (stored / 2 if is_modelopt else 0.5 / stored).view(1, 1).repeat(len(values), 1)
    block_size = len(piece.columns)
    return QuantizedMatrix(
        values, scales, size, coding=DOUBLED_E2M1, factors=factors, block_size=block_size
    )


def _read_values(
    weights: WeightSource, piece: Slice, name: str, dtype: torch.dtype, per_element: int
) -> Tensor:
    """With a byte for each weight."""
    shape = piece.shape[0], -(-piece.shape[1] // per_element)
    own = {"rows": piece.rows, "columns": covering(piece.columns, per_element)}
    stored = weights.read(f"{piece.module}.{name}", *shape, **own, dtypes=[dtype])
    if per_element == 1:
        return stored
    if per_element > dtype.itemsize:
        return split_nibbles(stored, piece.columns)
    return stored.view(torch.uint8)[:, piece.columns.start % per_element :][:, : len(piece.columns)]


def _read_scales(
    weights: WeightSource,
    packing: Packing,
    piece: Slice,
    dtypes: Sequence[torch.dtype],
    name: str = "weight_scale",
) -> tuple[Tensor, int]:
    """A scale for each of the slice's rows and groups, and the size of those groups."""
    name, num_rows, block_rows = f"{piece.module}.{name}", piece.shape[0], packing.block_rows
    shape = weights.describe(name).shape
    if packing.group_size:
        shape = (-(-num_rows // block_rows), count_groups(piece, packing.group_size))
    elif math.prod(shape) == 1:
        block_rows = num_rows
    elif shape != (num_rows,):
        shape = (num_rows, 1)
    blocks = covering(piece.rows, block_rows)
    scales = weights.read(name, *shape, rows=blocks if shape else None, dtypes=dtypes)
    rows = torch.arange(piece.rows.start, piece.rows.stop) // block_rows - blocks.start
    size, groups = groups_of(piece, packing.group_size)
    return scales.view(len(blocks), -1)[:, groups][rows], size
