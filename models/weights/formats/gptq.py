"""GPTQ and AWQ. Both store a matrix as `[in, out]`, and the zeros of eight outputs in a word."""

import torch
from torch import Tensor

from ....kernels.quantization import QuantizedMatrix
from ...config.packing import Packing
from ..reader import WeightSource
from ..slices import Slice, covering
from .columns import count_groups, groups_of, read_order, split_nibbles

_WORDS = (torch.int32,)
_PER_WORD = 8
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # which of a word's holds each of its eight outputs
_ONE_IN_EACH_NIBBLE = 0x11111111


def read_gptq(weights: WeightSource, packing: Packing, piece: Slice) -> QuantizedMatrix:
    module, (num_rows, num_columns), is_awq = piece.module, piece.shape, packing.method == "awq"
    num_groups = count_groups(piece, packing.group_size)
    group_size, groups = groups_of(piece, packing.group_size)
    scales = weights.read(f"{module}.scales", num_groups, num_rows, columns=piece.rows)

    def read_by_output(name: str, length: int, lines: range | None, offset: int = 0) -> Tensor:
        shape, words = (length, -(-num_rows // _PER_WORD)), covering(piece.rows, _PER_WORD)
        packed = weights.read(name, *shape, rows=lines, columns=words, dtypes=_WORDS)
        nibbles = split_nibbles(packed + offset, range(_PER_WORD * len(words)))
        if is_awq:
            nibbles = nibbles.unflatten(1, (-1, _PER_WORD))[..., _AWQ_NIBBLES].flatten(1)
        return nibbles.T[piece.rows.start % _PER_WORD :][: len(piece.rows)]

    # GPTQ's first format takes 1 off each zero, a word at a time: a 0 borrows from its neighbour.
    offset = _ONE_IN_EACH_NIBBLE if packing.method == "gptq" else 0
    zeros, order = read_by_output(f"{module}.qzeros", num_groups, None, offset), None
    name = f"{module}.qweight"
    if is_awq:
        values = read_by_output(name, num_columns, piece.columns)
    else:  # a word has eight inputs
        shape, words = (-(-num_columns // _PER_WORD), num_rows), covering(piece.columns, _PER_WORD)
        packed = weights.read(name, *shape, rows=words, columns=piece.rows, dtypes=_WORDS)
        values = split_nibbles(packed.T.contiguous(), piece.columns)
        if (order := read_order(weights, packing, f"{module}.g_idx", num_columns)) is not None:
            values = values[:, order]
    scales, zeros = scales.T[:, groups].contiguous(), zeros[:, groups].contiguous()
    return QuantizedMatrix(values.contiguous(), scales, group_size, zeros, order)
