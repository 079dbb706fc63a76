"""Llama and its relatives: Mistral, Ministral 3, Mixtral, Phi-3, SmolLM3 and Idefics3."""

from dataclasses import replace

from ..decoder_config import DecoderConfig, Experts, Names, QueryScaling
from ..hf_config import (
    Family,
    HfConfig,
    like_llama,
    read_biases,
    read_layers_without_rope,
    read_rope,
    read_windows,
)

_PHI3 = Names(qkv=("self_attn.qkv_proj",), gate_up=("gate_up_proj",))
_MIXTRAL = Names(mlp="block_sparse_moe", gate_up=("w1", "w3"), down="w2")


def _llama(hf: HfConfig) -> DecoderConfig:
    return like_llama(hf, **read_biases(hf), has_mlp_bias=hf.mlp_bias)


def _mistral(hf: HfConfig) -> DecoderConfig:
    return like_llama(hf, windows=read_windows(hf, may_differ=False))


def _ministral3(hf: HfConfig) -> DecoderConfig:
    given, layers = hf.rope_parameters, tuple(range(hf.num_hidden_layers))
    if not (strength := given.get("llama_4_scaling_beta")):
        return _mistral(hf)
    scaling = QueryScaling(layers, strength, given["original_max_position_embeddings"])
    return replace(_mistral(hf), query_scaling=scaling)


def _mixtral(hf: HfConfig) -> DecoderConfig:
    layers = tuple(range(hf.num_hidden_layers))
    experts = Experts(layers, hf.num_local_experts, hf.intermediate_size, hf.num_experts_per_tok)
    return replace(_mistral(hf), experts=experts, names=_MIXTRAL)


def _phi3(hf: HfConfig) -> DecoderConfig:
    rope = read_rope(hf, hf.rope_parameters, may_be_partial=True)
    return like_llama(hf, rope=rope, windows=read_windows(hf, may_differ=False), names=_PHI3)


def _smollm3(hf: HfConfig) -> DecoderConfig:
    if (windows := read_windows(hf)) and not hf.use_sliding_window:
        raise ValueError("its layer_types has sliding_attention, but use_sliding_window is false.")
    return replace(_llama(hf), windows=windows, layers_without_rope=read_layers_without_rope(hf))


FAMILIES = {
    "llama": Family(_llama),
    "mistral": Family(_mistral),
    "ministral3": Family(_ministral3),
    "mixtral": Family(_mixtral),
    "phi3": Family(_phi3),
    "smollm3": Family(_smollm3, unused_keys=("no_rope_layer_interval",)),
}
