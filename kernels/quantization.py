"""Quantizing weights to eight or four bits, and KV to eight.

An eight-bit vector has one scale, which stretches its largest element to the type's limit. That is
a row of a weight matrix, or the KV of one token and head. Nothing is calibrated, so no value
depends on other requests, or on sample data. A checkpoint may also bring matrices that were
quantized before it was published.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

KV_DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
LARGEST = {torch.int8: 127, torch.float8_e4m3fn: 448}
SMALLEST_SCALE = 2.0**-100  # for a vector of zeros. As in csrc/dtypes.h.
KV_SCALE_DTYPE = torch.bfloat16
INT4_GROUP = 32

_SMALLEST_SPAN = 2.0**-60
_ROWS_AT_ONCE = 4096  # a vocabulary in float32 could take gigabytes


@dataclass(frozen=True)
class QuantizedMatrix:
    """An `[out, in]` matrix in FP8 or four bits, in one plain form whatever its file's.

    Each row's columns fall into groups, of which the last may be short. Their size is a multiple
    of 32, unless there is only one. An element is `(value - zero) * scale`.
    """

    values: Tensor  # float8_e4m3fn, or uint8 from 0 to 15
    scales: Tensor  # float32 [out, group]
    group_size: int
    zeros: Tensor | None = None  # uint8 [out, group], from 0 to 15, for four bits only
    input_order: Tensor | None = None  # int32 [in]: the input that each column multiplies

    def dequantize(self) -> Tensor:
        """In float32, with its columns in the order of the inputs."""
        groups = torch.arange(self.values.shape[1], device=self.values.device) // self.group_size
        zeros = 0 if self.zeros is None else self.zeros[:, groups]
        matrix = (self.values.float() - zeros) * self.scales[:, groups]
        return matrix if self.input_order is None else matrix[:, self.input_order.argsort()]


def quantize(x: Tensor, dtype: torch.dtype, scale_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Values, and a scale for each vector along the last axis, whose product is close to `x`."""
    x, limit = x.float(), LARGEST[dtype]
    scales = (x.abs().amax(dim=-1) / limit).clamp_(min=SMALLEST_SCALE).to(scale_dtype)
    values = (x / scales[..., None].float()).clamp_(-limit, limit)
    return (values if dtype.is_floating_point else values.round_()).to(dtype), scales


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """An `[out, in]` matrix as int8, and a float32 scale for each output."""
    parts = [quantize(rows, torch.int8, torch.float32) for rows in weight.split(_ROWS_AT_ONCE)]
    return torch.cat([values for values, _ in parts]), torch.cat([scales for _, scales in parts])


def quantize_int4(weight: Tensor) -> QuantizedMatrix:
    """An `[out, in]` matrix in four bits. Its scales are exact in bfloat16.

    Zero and each group's largest element are kept exactly, since a model depends on its few large
    weights far more than their share of the error suggests. A group tries the two numbers of
    steps between them that best fit its range, and keeps the one with less error.
    """
    num_rows, width = weight.shape
    groups = F.pad(weight, (0, -width % INT4_GROUP)).reshape(-1, INT4_GROUP)
    x = torch.empty(groups.shape[::-1], device=weight.device).copy_(groups.T)  # sums are faster
    below, above = x.amin(0).clamp_(max=0).neg_(), x.amax(0).clamp_(min=0)
    largest = torch.maximum(below, above).clamp_(min=_SMALLEST_SPAN)
    fewest = (15 * largest / (largest + torch.minimum(below, above))).floor_()

    def levels(scales: Tensor, zeros: Tensor) -> Tensor:
        return (x / scales).round_().clamp_(-zeros, 15 - zeros)

    def attempt(num_steps: Tensor) -> Tensor:
        scales = (largest / num_steps).bfloat16().float()
        zeros = torch.where(below > above, num_steps, 15 - num_steps)
        error = levels(scales, zeros).mul_(scales).sub_(x).square_().sum(0)
        return torch.stack([error, scales, zeros])

    coarse, fine = attempt(fewest), attempt((fewest + 1).clamp_(max=15))
    _, scales, zeros = torch.where(fine[0] < coarse[0], fine, coarse)
    values = levels(scales, zeros).add_(zeros).to(torch.uint8).T.reshape(num_rows, -1)
    scales, zeros = scales.view(num_rows, -1), zeros.to(torch.uint8).view(num_rows, -1)
    return QuantizedMatrix(values[:, :width].contiguous(), scales, INT4_GROUP, zeros)


def dequantize(values: Tensor, scales: Tensor | None) -> Tensor:
    return values.float() if scales is None else values.float() * scales[..., None].float()
