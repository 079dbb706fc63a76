"""Weight matrices in the layouts that the CPU's products read.

A matrix is cut into panels of as many outputs as a tile computes, and a panel is stored in the
order of the summed axis:

    weights        [panel][in / pack][output][pack]
    scales, zeros  [panel][group][output]            for FP8 and four-bit weights

FP8 has a `pack` of 2. Four-bit weights are nibbles, the low one first, in an order that lets a
tile part them by masks alone. The outputs of a panel are a few vectors of lanes:

    four bits      [panel][in / 2][lane][2][vector]

Weights that are quantized to int4 as they load are a plain matrix of 32-bit words, five for each
group of 32. Each of the first four has eight weights: four in its bytes' low nibbles, and then four
in the high ones. The fifth has the group's scale and its zero point, as bfloat16.
"""

import ctypes
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.utils.errors import SetupError
from ..interface import Linear, LinearStack, QuantizedLinear
from ..memory import Arena
from ..paged_kv import pack_factor
from ..quantization import INT4_GROUP, QuantizedMatrix, quantize_int4
from .native import DTYPE_CODES, INT4_WORDS, address


class PanelPacker:
    def __init__(self, library: ctypes.CDLL) -> None:
        self.arena = Arena()
        self._panel_columns: int = library.panel_columns()
        self._num_lanes: int = library.vector_lanes()
        self._int8_pack: int = library.int8_pack()
        self.layout = self._panel_columns, self._num_lanes, self._int8_pack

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
        out_features, in_features = matrix.values.shape
        if matrix.group_size < in_features and matrix.group_size % 32:
            raise SetupError(
                f"Quantized weights need groups of a multiple of 32, not of {matrix.group_size}."
            )
        if matrix.zeros is None:
            weight = self._panels(matrix.values.view(torch.uint8), 2).view(matrix.values.dtype)
        else:
            panels = self._cut(matrix.values, 2).unflatten(2, (-1, self._num_lanes))
            nibbles = panels.permute(0, 1, 3, 4, 2)
            weight = self.arena.copy(nibbles[..., ::2] | nibbles[..., 1::2] << 4)
        order = matrix.input_order
        return QuantizedLinear(
            weight,
            self._vector(bias),
            out_features,
            in_features,
            self._panels(matrix.scales.float()),
            dtype=dtype,
            group_size=matrix.group_size,
            zeros=None if matrix.zeros is None else self._panels(matrix.zeros),
            input_order=None if order is None else self.arena.copy(order.int()),
        )

    def _panels(self, matrix: Tensor, pack: int = 1) -> Tensor:
        return self.arena.copy(self._cut(matrix, pack))

    def _cut(self, matrix: Tensor, pack: int) -> Tensor:
        columns = self._panel_columns
        padding = (0, -matrix.shape[1] % pack, 0, -len(matrix) % columns)
        padded = F.pad(matrix, padding) if any(padding) else matrix
        return padded.unflatten(1, (-1, pack)).unflatten(0, (-1, columns)).transpose(1, 2)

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


def describe_matrix(layer: Linear) -> tuple[int, ...]:
    """The words of `Matrix` in csrc/linear.h."""
    zeros, order, group_size, dtype = None, None, 0, layer.weight.dtype
    if isinstance(layer, QuantizedLinear):
        zeros, order = layer.zeros, layer.input_order
        group_size, dtype = layer.group_size, layer.dtype
    pointers = map(address, (layer.weight, layer.scales, layer.bias, zeros, order))
    return *pointers, layer.out_features, layer.in_features, group_size, DTYPE_CODES[dtype]


def stack_matrices(layers: Sequence[Linear]) -> LinearStack:
    """Nothing is copied. The table stays good since an arena never moves, even when released."""
    return LinearStack(tuple(layers), torch.tensor([describe_matrix(each) for each in layers]))
