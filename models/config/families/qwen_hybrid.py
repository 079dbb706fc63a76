"""Qwen3-Next and Qwen3.5: Gated DeltaNet in most layers, and gated attention in the rest."""

from typing import Any

from ..decoder_config import DecoderConfig, Experts, MixtureNames, Names, Recurrent
from ..hf_config import (
    Family,
    HfConfig,
    like_llama,
    read_activation,
    read_biases,
    read_layers,
    read_rope,
    values_per_head,
)
from .qwen import sparse_layers

_NAMES = Names(
    prefixes=(("model.language_model.", "model."),),
    recurrent="linear_attn",
    mixture=MixtureNames(shared="{}.shared_expert"),
)


def _hybrid(hf: HfConfig, is_stored_by_head: bool = False, **differences: Any) -> DecoderConfig:
    recurrent = Recurrent(
        "gated_delta",
        layers=read_layers(hf, "linear_attention")["linear_attention"],
        num_heads=hf.linear_num_key_heads,
        key_size=hf.linear_key_head_dim,
        values_per_head=values_per_head(hf, "linear_num_value_heads", "linear_num_key_heads"),
        value_size=hf.linear_value_head_dim,
        conv_width=hf.linear_conv_kernel_dim,
        activation=read_activation(hf, "hidden_act"),
        is_stored_by_head=is_stored_by_head,
    )
    return like_llama(
        hf,
        **read_biases(hf),
        rope=read_rope(hf, hf.rope_parameters, may_be_partial=True),
        has_head_norm=True,
        norm_offset=1.0,
        has_output_gate=True,
        recurrent=recurrent if recurrent.layers else None,
        names=_NAMES,
        **differences,
    )


def _experts(hf: HfConfig, layers: tuple[int, ...], normalizes: bool) -> Experts:
    sizes = hf.num_experts, hf.moe_intermediate_size, hf.num_experts_per_tok
    shared_size = hf.shared_expert_intermediate_size
    return Experts(layers, *sizes, shared_size, normalizes=normalizes, has_shared_gate=True)


def _qwen3_next(hf: HfConfig) -> DecoderConfig:
    experts = _experts(hf, sparse_layers(hf), hf.norm_topk_prob)
    return _hybrid(hf, True, experts=experts if experts.layers else None)


def _qwen3_5_moe(hf: HfConfig) -> DecoderConfig:
    experts = _experts(hf, tuple(range(hf.num_hidden_layers)), normalizes=True)
    return _hybrid(hf, intermediate_size=0, experts=experts)


FAMILIES = {
    "qwen3_next": Family(_qwen3_next),
    "qwen3_5_text": Family(_hybrid),
    "qwen3_5_moe_text": Family(_qwen3_5_moe),
}
