"""Weight matrices in the layouts that the CPU's products read.

A matrix is cut into panels of as many outputs as a tile computes, and a panel is stored in the
order of the summed axis:

    weights           [panel][in / pack][output][pack]
    codes             [panel][run][word][output]        with the words of `pack_codes`
    scales and so on  [panel][group or block][output]   for FP8 and codes

FP8 has a `pack` of 2, and float32 scales.

Weights that are quantized to int4 as they load are a plain matrix of 32-bit words, five for each
group of 32. Each of the first four has eight weights: four in its bytes' low nibbles, and then four
in the high ones. The fifth has the group's scale and its zero point, as bfloat16.
"""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.utils.errors import SetupError
from ..interface import Linear, LinearStack, QuantizedLinear
from ..memory import Arena
from ..paged_kv import pack_factor
from ..quantization import INT4_GROUP, RUN, QuantizedMatrix, pack_codes, quantize_int4
from .native import DTYPE_CODES, INT4_WORDS, address

_SCALE_TYPES = (  # `ScaleType` in csrc/codes.h
    *(torch.float32, torch.bfloat16, torch.float16, torch.int8),
    *(torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.uint8, "high four bits"),
)


class PanelPacker:
    def __init__(self, library: ctypes.CDLL) -> None:
        self.arena = Arena()
        self._panel_columns: int = library.panel_columns()
        self._int8_pack: int = library.int8_pack()
        self.layout = self._panel_columns, self._int8_pack

    def pack(
        self, weight: Tensor, bias: Tensor | None = None, scales: Tensor | None = None
    ) -> Linear:
        pack = self._int8_pack if weight.dtype == torch.int8 else pack_factor(weight.dtype)
        panels = self._panels(weight, pack)
        out_features, in_features = weight.shape
        return Linear(panels, self._vector(bias), out_features, in_features, self._vector(scales))

    def blank_int4(self, out_features: int, in_features: int, bias: Tensor | None) -> Linear:
        """A matrix to be filled with `int4_words`."""
        num_words = 5 * -(-in_features // INT4_GROUP)
        zeros = torch.zeros((), dtype=INT4_WORDS).expand(out_features, num_words)
        return replace(self.pack(zeros, bias), in_features=in_features)

    def pack_quantized(
        self, matrix: QuantizedMatrix, dtype: torch.dtype, bias: Tensor | None = None
    ) -> QuantizedLinear:
        _check_groups(matrix)
        if matrix.is_fp8:
            matrix = replace(matrix, scales=matrix.scales.float())
            weight = self._panels(matrix.values, 2)
        else:
            weight = self._panels(matrix.values, 1, lambda x: pack_codes(x, matrix.coding))
        order = None if matrix.input_order is None else self.arena.copy(matrix.input_order.int())
        layer = QuantizedLinear.of(matrix, dtype, weight, self._vector(bias), order, self._panels)
        return layer if matrix.is_fp8 else replace(layer, description=_describe_coding(layer))

    def _panels(
        self, matrix: Tensor, pack: int = 1, prepare: Callable[[Tensor], Tensor] = lambda x: x
    ) -> Tensor:
        """A matrix that is one row repeated, as a blank one is, costs no more than one panel."""
        columns, num_panels = self._panel_columns, -(-len(matrix) // self._panel_columns)
        matrix = prepare(matrix[:columns] if matrix.stride(0) == 0 else matrix).flatten(1)
        if any(padding := (0, -matrix.shape[1] % pack, 0, -len(matrix) % columns)):
            padded = matrix.view(torch.uint8) if matrix.itemsize == 1 else matrix  # not as FP8
            matrix = F.pad(padded, padding).view(matrix.dtype)
        panels = matrix.unflatten(1, (-1, pack)).unflatten(0, (-1, columns)).transpose(1, 2)
        return self.arena.copy(panels.expand(num_panels, -1, -1, -1))

    def _vector(self, x: Tensor | None) -> Tensor | None:
        if x is None:
            return None
        return self.arena.copy(F.pad(x.float(), (0, -len(x) % self._panel_columns)))


def int4_words(weight: Tensor) -> Tensor:
    matrix = quantize_int4(weight)
    assert matrix.zeros is not None
    values = F.pad(matrix.values, (0, -weight.shape[1] % INT4_GROUP))
    halves = values.view(torch.int32).unflatten(1, (-1, 4, 2))
    last = torch.stack([matrix.scales, matrix.zeros], dim=2).bfloat16().view(torch.int32)
    return torch.cat([halves[..., 0] | halves[..., 1] << 4, last], dim=2).flatten(1)


def _check_groups(matrix: QuantizedMatrix) -> None:
    """As `has_half_runs` in csrc/codes.h, and the readers that there are for those."""
    levels = matrix.coding.levels
    may_halve = matrix.coding.bits in (2, 3, 6) or (levels and max(levels) - min(levels) < 128)
    unit = RUN // 2 if may_halve else RUN
    if matrix.group_size < matrix.values.shape[1] and matrix.group_size % unit:
        raise SetupError(
            f"Quantized weights need groups of a multiple of {unit}, not of {matrix.group_size}."
        )


def _describe_coding(layer: QuantizedLinear) -> ctypes.Array[ctypes.c_int64]:
    """The words of `Coding` in csrc/codes.h."""

    def describe(x: Tensor | None, span: int, kind: object = None) -> tuple[int, int, int]:
        return address(x), 0 if x is None else _SCALE_TYPES.index(kind or x.dtype), span

    coding, group, block = layer.coding, layer.group_size, layer.block_size
    assert coding is not None and layer.scales is not None
    zero = -min(coding.levels, default=-coding.zero)
    levels = bytes(level + zero for level in coding.levels).ljust(16, b"\0")
    mins = describe(layer.mins, group)
    if layer.scales.dtype == torch.uint8:
        mins = describe(layer.scales, group, "high four bits")
    words = [coding.bits, zero, max(levels), *memoryview(levels).cast("q")]
    words += [*describe(layer.scales, group), *describe(layer.factors, block)]
    words += [*mins, *describe(layer.min_factors, block), *describe(layer.zeros, group, torch.int8)]
    return (ctypes.c_int64 * len(words))(*words)


def describe_matrix(layer: Linear) -> tuple[int, ...]:
    """The words of `Matrix` in csrc/linear.h."""
    coding, order, group_size, dtype = 0, None, 0, layer.weight.dtype
    if isinstance(layer, QuantizedLinear):
        coding = 0 if layer.coding is None else ctypes.addressof(layer.description)
        order, group_size, dtype = layer.input_order, layer.group_size, layer.dtype
    pointers = *map(address, (layer.weight, layer.scales, layer.bias)), coding, address(order)
    return *pointers, layer.out_features, layer.in_features, group_size, DTYPE_CODES[dtype]


def stack_matrices(layers: Sequence[Linear]) -> LinearStack:
    """Nothing is copied. The table stays good since an arena never moves, even when released."""
    return LinearStack(tuple(layers), torch.tensor([describe_matrix(each) for each in layers]))
