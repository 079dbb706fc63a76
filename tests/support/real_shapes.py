"""The shapes of published models, as models with two layers and no data."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import torch
from published_shapes import PUBLISHED, decoder_config, hf_config
from shapes import SHAPES, RandomWeights, slice_shape

from splitserve.kernels.interface import LinearStack
from splitserve.models.config.decoder_config import CrossConfig, Experts, Latent, Names, Rope
from splitserve.models.config.gguf.header import TENSOR_TYPES
from splitserve.models.config.packing import Packing
from splitserve.models.loader.load import build_decoder
from splitserve.models.weights.packer import WeightPacker
from splitserve.models.weights.reader import STORED_DTYPES

_LONGEST = 16384  # RoPE's table is computed on the host


def like_llama(vocab_size, hidden_size, intermediate_size, heads, **others):
    sizes = dict(zip(("num_heads", "num_kv_heads", "head_size"), heads, strict=True))
    sizes |= {"hidden_size": hidden_size, "intermediate_size": intermediate_size}
    return replace(SHAPES["Llama-3-8B"], vocab_size=vocab_size, **sizes, **others)


_V3_ROUTING = {"scoring": "sigmoid", "num_groups": 8, "top_groups": 4, "experts_per_group_score": 2}
MODELS = SHAPES | {
    "heads of 256": replace(SHAPES["SmolLM2-135M"], head_size=256),
    "Gemma-2-9B": like_llama(
        *(256000, 3584, 14336, (16, 8, 256)),
        windows=(4096, 0),
        attention_soft_cap=50.0,
        has_head_norm=True,  # as Gemma 3 has
        logit_soft_cap=30.0,
        norm_offset=1.0,
        activation="gelu_tanh",
        embedding_scale=60.0,
        names=Names(after_attention_norm="after_attention", after_mlp_norm="after_mlp"),
    ),
    "Phi-3.5-mini AWQ": like_llama(32064, 3072, 8192, (32, 32, 96), packing=Packing("awq", 128)),
    "Phi-4-mini FP8": like_llama(
        200064, 3072, 8192, (24, 8, 128), rope=Rope(1e4, 0.75), packing=Packing("fp8", 0)
    ),
    "Llama-3-8B Q5_K": replace(SHAPES["Llama-3-8B"], packing=Packing("gguf", 256)),
    "Qwen3-30B-A3B MXFP4": like_llama(
        *(151936, 2048, 6144, (32, 4, 128)),
        experts=Experts((0, 1), 128, 768, 8),
        packing=Packing("mxfp4", 32),
    ),
    "GPT-2": like_llama(
        *(50257, 768, 3072, (12, 12, 64)),
        rope=None,
        names=Names(positions="wpe", gate_up=("c_fc",)),
        activation="gelu_tanh",
        is_gated=False,
        **dict.fromkeys(("has_layer_norm", "has_qkv_bias", "has_output_bias"), True),
    ),
    "T5": like_llama(
        *(32128, 512, 1024, (6, 6, 64)),
        rope=None,
        activation="relu",
        cross=CrossConfig("cross_norm", tuple("qkvo"), 0, "bias", num_buckets=32, max_distance=128),
    ),
    "Whisper": like_llama(
        *(51865, 384, 1536, (6, 6, 64)),
        rope=None,
        names=Names(positions="positions", gate_up=("fc1",)),
        activation="gelu",
        is_gated=False,
        cross=CrossConfig("cross_norm", tuple("qkvo"), fixed_length=1500),
    ),
    "Mixtral-8x7B": like_llama(
        32000, 4096, 14336, (32, 8, 128), experts=Experts((0, 1), 8, 14336, 2)
    ),
    "Qwen3-30B-A3B GPTQ": like_llama(
        *(151936, 2048, 6144, (32, 4, 128)),
        has_head_norm=True,
        logit_soft_cap=30.0,  # it has neither, but that way its chips compile every kernel
        has_norm_across_heads=True,
        experts=Experts((0, 1), 128, 768, 8),
        packing=Packing("gptq", 128, is_reordered=True),
    ),
    "DeepSeek-V2-Lite": like_llama(
        *(102400, 2048, 10944, (16, 1, 192)),
        experts=Experts((1,), 64, 1408, 6, 2816, normalizes=False),
        latent=Latent(512, None, 64, 128, is_interleaved=True),
    ),
    "DeepSeek-V3 FP8": like_llama(
        *(129280, 7168, 18432, (128, 1, 192)),
        experts=Experts((1,), 256, 2048, 8, 2048, has_bias=True, **_V3_ROUTING),
        latent=Latent(512, 1536, 64, 128, is_interleaved=True),
        packing=Packing("fp8", 128, block_rows=128),
    ),
}


class _Weights(RandomWeights):
    """If the config has a packing, the layers' matrices are quantized, but for the routers'."""

    def __init__(self, device, dtype, packing):
        super().__init__(device, dtype)
        self._packing = packing

    def __contains__(self, name):
        if name.endswith(".g_idx"):
            return self._packing.is_reordered
        is_packed = name.endswith((".qweight", ".weight_packed"))
        if is_packed and self._packing and self._packing.method == "gguf":
            return False
        return "proj" in name if is_packed else super().__contains__(name)

    def describe(self, name):
        if self._packing.method == "gguf":  # two planes, with mins and factors
            return SimpleNamespace(dtype=torch.uint8, blocks=TENSOR_TYPES[13], column_runs=())
        dtype = torch.float8_e4m3fn if "proj" in name else self._dtype
        return SimpleNamespace(dtype=dtype, shape=())

    def read(self, name, *shape, rows=None, columns=None, dtypes=STORED_DTYPES):
        if name.endswith(".g_idx"):  # the loader looks into it
            return torch.arange(shape[0]).flip(0) // self._packing.group_size
        dtype = self._dtype if self._dtype in dtypes else dtypes[0]
        return torch.empty(slice_shape(shape, rows, columns), device=self._device, dtype=dtype)


def model_without_data(name, kernels, dtype, quantization=None, num_layers=2, **rank):
    """The first layer and the last differ. Nothing is written, and one expert stands for all."""
    config = MODELS.get(name) or decoder_config(hf_config(name))
    config, stack = replace(config, num_layers=num_layers or config.num_layers), WeightPacker.stack
    if name == "Gemma-4-26B-A4B":  # as its wrapper has it, for images
        windowed = (layer for layer in range(config.num_layers) if config.window_of(layer).size)
        config = replace(config, bidirectional_layers=tuple(windowed))
    length = _LONGEST if name in PUBLISHED else config.max_positions

    def stack_copies(packer, members, **biases):
        return LinearStack(stack(packer, members[:1], **biases).members * len(members))

    weights = _Weights(kernels.device, dtype, config.packing)
    with (
        mock.patch.object(WeightPacker, "stack", stack_copies),
        mock.patch.object(WeightPacker, "_write", lambda *_: None),
    ):
        return build_decoder(
            config, weights, kernels, dtype, length, quantization=quantization, **rank
        )
