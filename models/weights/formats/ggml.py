"""The blocks of GGUF's quantized types.

Each decoder takes `[block, byte]`, and returns a matrix with a row for each block.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ....kernels.quantization import DOUBLED_E2M1, RUN, Coding, QuantizedMatrix
from ...config.packing import Packing
from ..reader import WeightSource
from ..slices import Slice, covering, scaled
from .columns import check_cuts, groups_of, halved_powers

_IQ4 = Coding(4, levels=(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))
_WORD_TYPES = {1: torch.uint8, 4: torch.int32}


def read_blocks(weights: WeightSource, packing: Packing, piece: Slice) -> QuantizedMatrix:
    name, (num_rows, num_columns) = f"{piece.module}.weight", piece.shape
    kind, runs = (stored := weights.describe(name)).blocks, stored.column_runs
    assert kind is not None
    run_size = num_columns // len(runs) if runs else 0
    check_cuts(piece, RUN, piece.columns.start, piece.columns.stop, run_size)
    own, size = (
        covering(range(num_columns) if runs else piece.columns, kind.block_size),
        kind.block_bytes,
    )
    shape = num_rows, -(-num_columns // kind.block_size) * size
    data = weights.read(
        name, *shape, rows=piece.rows, columns=scaled(own, size), dtypes=[torch.uint8]
    )
    whole = _DECODERS[kind.name](data.view(-1, size)).map_rows(lambda x: x.reshape(len(data), -1))
    if not runs and len(piece.columns) == whole.values.shape[1]:
        return whole
    columns = torch.arange(piece.columns.start, piece.columns.stop) - own.start * kind.block_size
    if runs:
        columns = torch.tensor(runs)[columns // run_size] * run_size + columns % run_size

    def cut(span: int, *names: str) -> tuple[int, dict[str, Tensor]]:
        """No part of a group or block that is kept has columns of two runs."""
        size = span and groups_of(piece, math.gcd(span, run_size))[0]
        present = whole.by_row().items()
        return size, {k: x[:, columns[::size] // span] for k, x in present if k in names}

    group_size, by_group = cut(whole.group_size, "scales", "mins")
    block_size, by_block = cut(whole.block_size, "factors", "min_factors")
    sizes = {"group_size": group_size, "block_size": block_size}
    values = whole.values.unflatten(1, (-1, RUN))[:, columns[::RUN] // RUN].flatten(1)
    return replace(whole, values=values, **sizes, **by_group, **by_block)


def _fields(data: Tensor, width: int, run: int) -> Tensor:
    """Each run of bytes gives the lowest `width` bits of each byte, then the next, and so on."""
    words = data.contiguous().view(-1, run).view(_WORD_TYPES.get(run, torch.int64))
    mask = int.from_bytes(bytes([(1 << width) - 1]) * words.itemsize)
    parts = [words >> shift & mask for shift in range(0, 8, width)]
    return torch.stack(parts, dim=1).view(torch.uint8).view(len(data), -1)


def _half(blocks: Tensor, start: int) -> Tensor:
    return blocks.view(torch.float16)[:, start // 2, None].contiguous()


def _four_bits(blocks: Tensor) -> Tensor:
    """The blocks of 32 end in these."""
    return _fields(blocks[:, -16:], 4, 16)


def _five_bits(blocks: Tensor) -> Tensor:
    spread = _fields(torch.arange(256, dtype=torch.uint8)[:, None], 1, 1).view(torch.int64) << 4
    high = spread.flatten().index_select(0, blocks[:, -20:-16].int().flatten())
    return _four_bits(blocks).bitwise_or_(high.view(torch.uint8).view(len(blocks), -1))


def _in_32s(
    codes: Tensor, blocks: Tensor, coding: Coding, has_min: bool = False
) -> QuantizedMatrix:
    mins = -_half(blocks, 2) if has_min else None
    return QuantizedMatrix(codes, _half(blocks, 0), 32, coding=coding, mins=mins)


def _mxfp4(blocks: Tensor) -> QuantizedMatrix:
    scales = halved_powers(blocks[:, :1])
    return QuantizedMatrix(_four_bits(blocks), scales, 32, coding=DOUBLED_E2M1)


def _in_256s(codes: Tensor, scales: Tensor, coding: Coding, **others: Tensor) -> QuantizedMatrix:
    group_size = 256 // scales.shape[1]
    return QuantizedMatrix(codes, scales, group_size, coding=coding, block_size=256, **others)


def _q2_k(blocks: Tensor) -> QuantizedMatrix:
    factors = {"factors": _half(blocks, 80), "min_factors": _half(blocks, 82)}
    return _in_256s(_fields(blocks[:, 16:80], 2, 32), blocks[:, :16], Coding(2), **factors)


def _q3_k(blocks: Tensor) -> QuantizedMatrix:
    codes = _fields(blocks[:, 32:96], 2, 32) | _fields(blocks[:, :32], 1, 32) << 2
    scales = _fields(blocks[:, 96:104], 4, 8) | _fields(blocks[:, 104:108], 2, 4) << 4
    return _in_256s(codes, scales.view(torch.int8) - 32, Coding(3, 4), factors=_half(blocks, 108))


def _with_mins(codes: Tensor, blocks: Tensor, bits: int) -> QuantizedMatrix:
    """Twelve bytes have eight scales and eight mins of six bits. The last four of each are cut."""
    first_scales, first_mins, last = blocks[:, 4:16].split(4, dim=1)
    scales = torch.cat([first_scales & 63, last & 15 | first_scales >> 6 << 4], dim=1)
    mins = torch.cat([first_mins & 63, last >> 4 | first_mins >> 6 << 4], dim=1).view(torch.int8)
    factors = {"factors": _half(blocks, 0), "min_factors": _half(blocks, 2)}
    return _in_256s(codes, scales.view(torch.int8), Coding(bits), mins=mins, **factors)


def _q5_k(blocks: Tensor) -> QuantizedMatrix:
    codes = _fields(blocks[:, 48:], 4, 32) | _fields(blocks[:, 16:48], 1, 32) << 4
    return _with_mins(codes, blocks, 5)


def _q6_k(blocks: Tensor) -> QuantizedMatrix:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    scales = blocks[:, 192:208].view(torch.int8)
    return _in_256s(codes, scales, Coding(6, 32), factors=_half(blocks, 208))


def _iq4_xs(blocks: Tensor) -> QuantizedMatrix:
    scales = _fields(blocks[:, 4:8], 4, 1) | _fields(blocks[:, 2:4], 2, 1) << 4
    codes = _fields(blocks[:, 8:], 4, 16)
    return _in_256s(codes, scales.view(torch.int8) - 32, _IQ4, factors=_half(blocks, 0))


_DECODERS: dict[str, Callable[[Tensor], QuantizedMatrix]] = {
    "Q4_0": lambda blocks: _in_32s(_four_bits(blocks), blocks, Coding(4, 8)),
    "Q4_1": lambda blocks: _in_32s(_four_bits(blocks), blocks, Coding(4), has_min=True),
    "Q5_0": lambda blocks: _in_32s(_five_bits(blocks), blocks, Coding(5, 16)),
    "Q5_1": lambda blocks: _in_32s(_five_bits(blocks), blocks, Coding(5), has_min=True),
    "Q8_0": lambda blocks: _in_32s(blocks[:, 2:] ^ 128, blocks, Coding(8, 128)),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": lambda blocks: _with_mins(_fields(blocks[:, 16:], 4, 32), blocks, 4),
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": lambda blocks: _in_32s(_four_bits(blocks), blocks, _IQ4),
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
}
