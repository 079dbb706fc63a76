"""The forms in which a GPU keeps matrices. Its kernels tell them apart by their dtypes.

    Kind          weight                        scales          zeros
    plain         the model's dtype [out, in]
    int8          int8 [out, in]                [out]
    FP8           e4m3 [out, in]                [group, out]
    FP8 as bytes  uint8 [out, in]               [group, out]
    four bits     uint8 [out, padded in / 2]    [group, out]    uint8 [group, padded out]
    codes         int32 [out, words]            [group, out]

A chip that has no FP8 keeps it as bytes. Four-bit columns come in runs, each one step of a product.
A run's first half is in the low bits of its bytes and its second in the high ones, so that both
multiply neighbouring inputs.

Codes are for every other `QuantizedMatrix`. A row has the words of `pack_codes`, padded to whole
steps, with one plane after the other. Mins and factors lie as the scales do, in their own types.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ...interface import Linear, LinearStack, QuantizedLinear
from ...quantization import (
    FOUR_BITS,
    RUN,
    Coding,
    QuantizedMatrix,
    dequantize,
    pack_codes,
    unpack_codes,
)

CODES_STEP = 2 * RUN


def four_bit_run(in_features: int, group_size: int, dtype: torch.dtype) -> int:
    longest = 256 // dtype.itemsize
    return math.gcd(longest, group_size) if group_size < in_features else longest


def has_codes(layer: Linear) -> bool:
    return layer.weight.dtype == torch.int32


def is_widened(layer: Linear) -> bool:
    """Whether its weights pass through registers on their way to the tensor cores."""
    return not layer.weight.is_floating_point()


def pack_quantized(
    matrix: QuantizedMatrix,
    dtype: torch.dtype,
    bias: Tensor | None,
    device: torch.device,
    has_fp8: bool,
) -> QuantizedLinear:
    def own(tensor: Tensor) -> Tensor:
        return tensor.new_empty(tensor.shape, device=device).copy_(tensor)

    matrix, (out_features, in_features) = _with_zeros(matrix), matrix.values.shape
    if matrix.is_fp8:
        weight = own(matrix.values if has_fp8 else matrix.values.view(torch.uint8))
    elif matrix.zeros is not None:
        run = four_bit_run(in_features, matrix.group_size, dtype)
        values = F.pad(matrix.values.to(device), (0, -in_features % run))
        low, high = values.unflatten(1, (-1, 2, run // 2)).unbind(2)
        weight = (low | high << 4).flatten(1).contiguous()
        zeros = F.pad(matrix.zeros, (0, 0, 0, -out_features % 4))
        matrix = replace(matrix, scales=matrix.scales.float(), zeros=zeros)
    else:
        values = F.pad(matrix.values.to(device), (0, -in_features % CODES_STEP))
        planes = pack_codes(values, matrix.coding).split(list(matrix.coding.planes), dim=2)
        weight = torch.cat([plane.flatten(1) for plane in planes], dim=1)
    bias = None if bias is None else own(bias.float())
    order = None if matrix.input_order is None else own(matrix.input_order)
    return QuantizedLinear.of(matrix, dtype, weight, bias, order, lambda x: own(x.T))


def _with_zeros(matrix: QuantizedMatrix) -> QuantizedMatrix:
    """Four bits have the faster product. Its wider scales cost little if the groups are long."""
    if matrix.coding != Coding(4, zero=8) or matrix.group_size <= RUN or len(matrix.by_row()) > 2:
        return matrix
    zeros = torch.full_like(matrix.scales, 8, dtype=torch.uint8)
    return replace(matrix, coding=FOUR_BITS, zeros=zeros)


def unpack_rows(layer: Linear, rows: slice | Tensor) -> Tensor:
    """These rows of a matrix of any kind, in float32, with columns in the order of the inputs."""
    values = layer.weight[rows]
    if not isinstance(layer, QuantizedLinear):
        return dequantize(values, None if layer.scales is None else layer.scales[rows])
    if layer.coding is None:
        values = values.view(torch.float8_e4m3fn)
    elif has_codes(layer):
        num_runs = values.shape[1] // layer.coding.bits
        planes = values.split([num_runs * width for width in layer.coding.planes], dim=1)
        words = torch.cat([plane.unflatten(1, (num_runs, -1)) for plane in planes], dim=2)
        values = unpack_codes(words, layer.coding, layer.in_features)
    else:
        run = four_bit_run(layer.in_features, layer.group_size, layer.dtype)
        runs = values.unflatten(1, (-1, run // 2))
        values = torch.cat([runs & 15, runs >> 4], dim=2).flatten(1)[:, : layer.in_features]
    return layer.matrix(values, lambda x: x.T[: layer.out_features][rows]).dequantize()


def stack(layers: Sequence[Linear]) -> LinearStack:
    """Each of the members' tensors follows the last one's, so kernels need no table of them."""
    if any(input_order_of(layer) is not None for layer in layers):
        layers = [_with_input_order(layer) for layer in layers]
    names = [name for name, value in vars(layers[0]).items() if isinstance(value, Tensor)]
    wholes = {name: torch.stack([vars(layer)[name] for layer in layers]) for name in names}
    members = [replace(x, **{k: wholes[k][i] for k in names}) for i, x in enumerate(layers)]
    return LinearStack(members)


def input_order_of(layer: Linear) -> Tensor | None:
    return layer.input_order if isinstance(layer, QuantizedLinear) else None


def _with_input_order(layer: Linear) -> Linear:
    if input_order_of(layer) is not None:
        return layer
    order = torch.arange(layer.in_features, dtype=torch.int32, device=layer.weight.device)
    return replace(layer, input_order=order)
