"""Qwen2, and Qwen3 with and without experts."""

from dataclasses import replace

from ..decoder_config import DecoderConfig, Experts
from ..hf_config import (
    Family,
    HfConfig,
    like_llama,
    read_biases,
    read_windows,
)


def _qwen2(hf: HfConfig) -> DecoderConfig:
    return like_llama(hf, windows=read_windows(hf), has_qkv_bias=True)


def _qwen3(hf: HfConfig) -> DecoderConfig:
    windows = read_windows(hf, may_differ=hf.model_type == "qwen3")
    return like_llama(hf, **read_biases(hf), windows=windows, has_head_norm=True)


def sparse_layers(hf: HfConfig) -> tuple[int, ...]:
    every_few = range(hf.decoder_sparse_step - 1, hf.num_hidden_layers, hf.decoder_sparse_step)
    layers = tuple(index for index in every_few if index not in hf.mlp_only_layers)
    return layers if hf.num_experts else ()


def _qwen3_moe(hf: HfConfig) -> DecoderConfig:
    sizes = hf.num_experts, hf.moe_intermediate_size, hf.num_experts_per_tok
    experts = Experts(sparse_layers(hf), *sizes, normalizes=hf.norm_topk_prob)
    return replace(_qwen3(hf), experts=experts if experts.layers else None)


FAMILIES = {
    "qwen2": Family(_qwen2),
    "qwen3": Family(_qwen3),
    "qwen3_moe": Family(_qwen3_moe),
}
