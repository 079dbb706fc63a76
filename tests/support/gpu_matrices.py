"""Random matrices of every kind, for the Triton backend and for the reference."""

from dataclasses import replace

import torch
from coded import FORMS, random_codes
from gpu import DEVICE, HAS_FP8, REFERENCE, randn

from splitserve.kernels.cuda.backend import TritonKernels
from splitserve.kernels.cuda.common.chip import Chip
from splitserve.kernels.quantization import (
    KV_SCALE_DTYPE,
    QuantizedMatrix,
    dequantize,
    quantize,
    quantize_weight,
)

FP8 = torch.float8_e4m3fn
QUANTIZED = [*["fp8"] * HAS_FP8, "fp8 as bytes", "four bits", "four bits, reordered"]


def kernels_for(kind, is_deterministic=False):
    chip = Chip.of(device := torch.device(DEVICE))
    chip = replace(chip, capability=80) if kind == "fp8 as bytes" else chip
    return TritonKernels(device, is_deterministic, chip)


def random_matrix(kind, rows, columns, group_size):
    if kind in FORMS:
        return random_codes(kind, rows, columns)
    groups = (rows, -(-columns // group_size))
    scales = (0.2 + torch.rand(groups)) / columns**0.5
    if kind.startswith("fp8"):
        return QuantizedMatrix((50 * torch.randn(rows, columns)).to(FP8), scales / 50, group_size)
    values = torch.randint(16, (rows, columns), dtype=torch.uint8)
    zeros = torch.randint(17, groups, dtype=torch.uint8)
    order = torch.randperm(columns).int() if kind.endswith("reordered") else None
    return QuantizedMatrix(values, scales / 6, group_size, zeros, order)


def pack_both(kernels, kind, rows, columns, dtype, group_size=32, bias=None):
    """Ours and the reference's, which computes in float32."""
    if kind in (*QUANTIZED, *FORMS):
        matrix = random_matrix(kind, rows, columns, group_size)
        return tuple(each.pack_quantized(matrix, dtype, bias) for each in (kernels, REFERENCE))
    weight = randn(rows, columns, dtype=dtype) / columns**0.5
    if kind == "plain":
        return kernels.pack(weight, bias), REFERENCE.pack(weight.float(), bias)
    values, scales = quantize_weight(weight)
    return tuple(each.pack(values, bias, scales) for each in (kernels, REFERENCE))


def expected_product(kind, x, layer):
    """The reference's. A product in FP8 first rounds each token's part of each group to FP8."""
    if kind == "fp8":
        groups = x.split(layer.group_size, dim=1)
        x = torch.cat([dequantize(*quantize(each, FP8, KV_SCALE_DTYPE)) for each in groups], dim=1)
    return REFERENCE.linear(x, layer)
