"""The forms in which a GPU keeps matrices. Its kernels tell them apart by their dtypes.

    Kind          weight                        scales          zeros
    plain         the model's dtype [out, in]
    int8          int8 [out, in]                [out]
    FP8           e4m3 [out, in]                [group, out]
    FP8 as bytes  uint8 [out, in]               [group, out]
    four bits     uint8 [out, padded in / 2]    [group, out]    uint8 [group, padded out]

A chip that has no FP8 keeps it as bytes. Four-bit columns come in runs, each one step of a product.
A run's first half is in the low bits of its bytes and its second in the high ones, so that both
multiply neighbouring inputs.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ...interface import Linear, LinearStack, QuantizedLinear
from ...quantization import QuantizedMatrix, dequantize


def four_bit_run(in_features: int, group_size: int, dtype: torch.dtype) -> int:
    longest = 256 // dtype.itemsize
    return math.gcd(longest, group_size) if group_size < in_features else longest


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

    (out_features, in_features), zeros = matrix.values.shape, None
    if matrix.zeros is None:
        weight = own(matrix.values if has_fp8 else matrix.values.view(torch.uint8))
    else:
        run = four_bit_run(in_features, matrix.group_size, dtype)
        values = F.pad(matrix.values.to(device), (0, -in_features % run))
        low, high = values.unflatten(1, (-1, 2, run // 2)).unbind(2)
        weight = (low | high << 4).flatten(1).contiguous()
        zeros = own(F.pad(matrix.zeros.T, (0, -out_features % 4)))
    return QuantizedLinear(
        weight,
        None if bias is None else own(bias.float()),
        out_features,
        in_features,
        own(matrix.scales.T),
        dtype=dtype,
        group_size=matrix.group_size,
        zeros=zeros,
        input_order=None if matrix.input_order is None else own(matrix.input_order),
    )


def unpack_rows(layer: Linear, rows: slice) -> Tensor:
    """These rows of a matrix of any kind, in float32, with columns in the order of the inputs."""
    values, scales, zeros = layer.weight[rows], layer.scales, None
    if not isinstance(layer, QuantizedLinear):
        return dequantize(values, None if scales is None else scales[rows])
    assert scales is not None
    if layer.zeros is None:
        values = values.view(torch.float8_e4m3fn)
    else:
        run = four_bit_run(layer.in_features, layer.group_size, layer.dtype)
        runs = values.unflatten(1, (-1, run // 2))
        values = torch.cat([runs & 15, runs >> 4], dim=2).flatten(1)[:, : layer.in_features]
        zeros = layer.zeros.T[: layer.out_features][rows]
    matrix = QuantizedMatrix(values, scales.T[rows], layer.group_size, zeros, layer.input_order)
    return matrix.dequantize()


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
