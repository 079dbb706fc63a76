"""Reading slices of matrices that were published quantized, into one plain form."""

from collections.abc import Sequence

import torch

from ...core.utils.errors import SetupError
from ...kernels.quantization import QuantizedMatrix, join_rows
from ..config.packing import Method, Packing
from .formats.ggml import read_blocks
from .formats.gptq import read_gptq
from .formats.scaled import FP8, read_fp4, read_fp8, read_integers
from .reader import WeightSource
from .slices import Slice

_READERS = {
    "fp8": read_fp8,
    "gguf": read_blocks,
    **dict.fromkeys(("awq", "gptq", "gptq_v2"), read_gptq),
    **dict.fromkeys(("int4", "int8"), read_integers),
    **dict.fromkeys(("mxfp4", "nvfp4"), read_fp4),
}
_IN_PLACE: dict[Method, torch.dtype] = {
    "fp8": FP8,
    "int8": torch.int8,
    "nvfp4": torch.uint8,
    "gguf": torch.uint8,
}
"""The type of `weight` in the formats that may keep that name for it."""


def is_quantized(weights: WeightSource, packing: Packing | None, module: str) -> bool:
    """The files say which modules were left alone, so the config's patterns need no reading."""
    if packing is None:
        return False
    if _READERS[packing.method] is read_gptq:
        return f"{module}.qweight" in weights
    if packing.method != "fp8" and f"{module}.weight_packed" in weights:
        return True
    return weights.describe(f"{module}.weight").dtype == _IN_PLACE.get(packing.method)


def kind_of(weights: WeightSource, packing: Packing | None, module: str) -> str:
    """Modules of one kind can make one matrix. A GGUF file chooses a type for each."""
    if packing is None or not is_quantized(weights, packing, module):
        return "plain"
    blocks = weights.describe(f"{module}.weight").blocks if packing.method == "gguf" else None
    return blocks.name if blocks else packing.method


def read_quantized(
    weights: WeightSource, packing: Packing, slices: Sequence[Slice]
) -> QuantizedMatrix:
    """One matrix, with the rows of each slice in turn."""
    parts = [_READERS[packing.method](weights, packing, piece) for piece in slices]
    names = " and ".join(piece.module for piece in slices)
    if any(_order(part) != _order(parts[0]) for part in parts[1:]):
        raise SetupError(f"{names} have the same input, but different orders (g_idx) for it.")
    if len({part.form for part in parts}) > 1:
        raise SetupError(f"{names} are multiplied as one, but are quantized in different ways.")
    return join_rows(parts)


def _order(matrix: QuantizedMatrix) -> list[int] | None:
    return None if matrix.input_order is None else matrix.input_order.tolist()
