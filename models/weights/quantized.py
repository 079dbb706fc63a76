"""Reading slices of FP8, AWQ and GPTQ matrices into one plain form."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ...core.utils.errors import SetupError
from ...kernels.quantization import QuantizedMatrix
from ..config.packing import Packing
from .reader import STORED_DTYPES, WeightSource
from .slices import Slice, covering

_FP8 = torch.float8_e4m3fn
_WORDS = (torch.int32,)
_PER_WORD = 8
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # which of a word's holds each of its eight outputs
_ONE_IN_EACH_NIBBLE = 0x11111111


def is_quantized(weights: WeightSource, packing: Packing | None, module: str) -> bool:
    """The files say which modules were left alone, so the config's patterns need no reading."""
    if packing is None:
        return False
    if packing.method == "fp8":
        return weights.describe(f"{module}.weight").dtype == _FP8
    return f"{module}.qweight" in weights


def read_quantized(
    weights: WeightSource, packing: Packing, slices: Sequence[Slice]
) -> QuantizedMatrix:
    """One matrix, with the rows of each slice in turn."""
    read = _read_fp8 if packing.method == "fp8" else _read_four_bits
    first, *others = parts = [read(weights, packing, piece) for piece in slices]
    if not others:
        return first
    if any(_order(part) != _order(first) for part in others):
        names = " and ".join(piece.module for piece in slices)
        raise SetupError(f"{names} have the same input, but different orders (g_idx) for it.")
    values, scales = torch.cat([p.values for p in parts]), torch.cat([p.scales for p in parts])
    zeros = [part.zeros for part in parts if part.zeros is not None]
    return QuantizedMatrix(
        values, scales, first.group_size, torch.cat(zeros) if zeros else None, first.input_order
    )


def _read_fp8(weights: WeightSource, packing: Packing, piece: Slice) -> QuantizedMatrix:
    name, (num_rows, num_columns) = f"{piece.module}.weight", piece.shape
    values = weights.read(name, *piece.shape, rows=piece.rows, columns=piece.columns, dtypes=[_FP8])
    # Both multiply: "inv" is for the inverse of what the weights were multiplied by.
    name += "_scale_inv" if f"{name}_scale_inv" in weights else "_scale"
    shape, block_rows = weights.describe(name).shape, packing.block_rows
    if packing.group_size:
        shape = (-(-num_rows // block_rows), -(-num_columns // packing.group_size))
    elif math.prod(shape) == 1:
        block_rows = num_rows
    elif shape != (num_rows,):
        shape = (num_rows, 1)
    scales = weights.read(name, *shape, dtypes=[*STORED_DTYPES, torch.float8_e8m0fnu]).float()
    blocks = torch.arange(piece.rows.start, piece.rows.stop) // block_rows
    group_size, groups = _groups(packing, piece)
    scales = scales.view(-(-num_rows // block_rows), -1)[:, groups][blocks]
    return QuantizedMatrix(values, scales, group_size)


def _read_four_bits(weights: WeightSource, packing: Packing, piece: Slice) -> QuantizedMatrix:
    """Both formats store a matrix as `[in, out]`, and the zeros of eight outputs in a word."""
    module, (num_rows, num_columns), is_awq = piece.module, piece.shape, packing.method == "awq"
    num_groups = -(-num_columns // (packing.group_size or num_columns))
    group_size, groups = _groups(packing, piece)
    scales = weights.read(f"{module}.scales", num_groups, num_rows, columns=piece.rows)

    def read_by_output(name: str, length: int, lines: range | None, offset: int = 0) -> Tensor:
        shape, words = (length, -(-num_rows // _PER_WORD)), covering(piece.rows, _PER_WORD)
        packed = weights.read(name, *shape, rows=lines, columns=words, dtypes=_WORDS)
        return _unpack(packed + offset, piece.rows, is_awq).T

    # GPTQ's first format takes 1 off each zero, a word at a time: a 0 borrows from its neighbour.
    offset = _ONE_IN_EACH_NIBBLE if packing.method == "gptq" else 0
    zeros, order = read_by_output(f"{module}.qzeros", num_groups, None, offset), None
    name = f"{module}.qweight"
    if is_awq:
        values = read_by_output(name, num_columns, piece.columns)
    else:  # a word has eight inputs
        shape, words = (-(-num_columns // _PER_WORD), num_rows), covering(piece.columns, _PER_WORD)
        packed = weights.read(name, *shape, rows=words, columns=piece.rows, dtypes=_WORDS)
        values = _unpack(packed.T, piece.columns)
        if (order := _read_order(weights, packing, piece)) is not None:
            values = values[:, order]
    scales, zeros = scales.T[:, groups].float().contiguous(), zeros[:, groups].contiguous()
    return QuantizedMatrix(values.contiguous(), scales, group_size, zeros, order)


def _read_order(weights: WeightSource, packing: Packing, piece: Slice) -> Tensor | None:
    """The column order that makes each group contiguous, or None if it is already."""
    name, num_columns = f"{piece.module}.g_idx", piece.shape[1]
    if name not in weights and not packing.is_reordered:
        return None
    groups = weights.read(name, num_columns, dtypes=[torch.int32, torch.int64]).long()
    in_order = torch.arange(num_columns) // (packing.group_size or num_columns)
    if torch.equal(groups, in_order):
        return None
    groups, order = groups.sort(stable=True)
    if not packing.is_reordered or not torch.equal(groups, in_order):
        raise SetupError(f"{name} does not fit the group_size and desc_act in config.json.")
    return order.int()


def _unpack(words: Tensor, wanted: range, is_awq: bool = False) -> Tensor:
    """Each line of `words` has those that cover the wanted nibbles."""
    pairs = words.flatten().view(torch.uint8)  # the lowest comes first
    nibbles = torch.stack([pairs & 15, pairs >> 4], dim=1).view(len(words), -1, _PER_WORD)
    start = wanted.start % _PER_WORD
    nibbles = nibbles[..., _AWQ_NIBBLES] if is_awq else nibbles
    return nibbles.flatten(1)[:, start : start + len(wanted)]


def _groups(packing: Packing, piece: Slice) -> tuple[int, Tensor]:
    """The size of the slice's groups, and the stored group that each lies in.

    They are smaller than the stored ones if the slice starts inside one.
    """
    size, columns = packing.group_size or piece.shape[1], piece.columns
    is_within_one = len(covering(columns, size)) == 1
    own_size = len(columns) if is_within_one else math.gcd(size, columns.start)
    return own_size, torch.arange(columns.start, columns.stop, own_size) // size


def _order(matrix: QuantizedMatrix) -> list[int] | None:
    return None if matrix.input_order is None else matrix.input_order.tolist()
