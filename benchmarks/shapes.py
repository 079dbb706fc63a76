"""Real models' shapes with random weights, for measuring and compiling with no download."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from splitserve.core.config.settings import Quantization
from splitserve.kernels.interface import Kernels
from splitserve.models.config.decoder_config import DecoderConfig, Rope
from splitserve.models.layers.decoder import Decoder
from splitserve.models.loader.load import build_decoder
from splitserve.models.weights.reader import STORED_DTYPES, Stored

_LLAMA = DecoderConfig(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_layers=32,
    num_heads=32,
    num_kv_heads=8,
    head_size=128,
    max_positions=8192,
    norm_eps=1e-5,
    rope=Rope(500_000),
    ties_embeddings=False,
)
SHAPES = {
    "Llama-3-8B": _LLAMA,
    "Qwen3-32B": replace(
        _LLAMA,
        vocab_size=151936,
        hidden_size=5120,
        intermediate_size=25600,
        num_layers=64,
        num_heads=64,
        max_positions=40960,
        has_head_norm=True,
    ),
    "SmolLM2-135M": replace(
        _LLAMA,
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_layers=30,
        num_heads=9,
        num_kv_heads=3,
        head_size=64,
        ties_embeddings=True,
    ),
}


def slice_shape(shape: Sequence[int], *runs: range | None) -> list[int]:
    sizes = (len(run or range(size)) for run, size in zip(runs, shape, strict=False))
    return [*sizes, *shape[len(runs) :]]


class RandomWeights:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device = device
        self._dtype = dtype

    def __contains__(self, name: str) -> bool:
        return not name.startswith("lm_head")  # asked only to see whether it is tied

    def describe(self, name: str) -> Stored:
        raise NotImplementedError("asked only of a quantized checkpoint")

    def read(
        self,
        name: str,
        *shape: int,
        rows: range | None = None,
        columns: range | None = None,
        dtypes: Sequence[torch.dtype] = STORED_DTYPES,
    ) -> Tensor:
        tensor = torch.empty(
            slice_shape(shape, rows, columns), device=self._device, dtype=self._dtype
        )
        return tensor.fill_(1) if len(shape) == 1 else tensor.normal_(std=shape[-1] ** -0.5)

    def digest(self, name: str) -> bytes:
        return b"random"


def random_model(
    config: DecoderConfig,
    kernels: Kernels,
    dtype: torch.dtype,
    quantization: Quantization | None = None,
) -> Decoder:
    weights = RandomWeights(kernels.device, dtype)
    return build_decoder(
        config, weights, kernels, dtype, config.max_positions, quantization=quantization
    )
