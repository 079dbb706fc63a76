"""Granite: Llama with four multipliers, with or without experts.

Granite 4 H has Mamba-2 in most layers, and a shared MLP beside any experts.
"""

from typing import Any

from ..decoder_config import DecoderConfig, Experts, MixtureNames, Names, Recurrent
from ..hf_config import (
    Family,
    HfConfig,
    check_step_limit,
    like_llama,
    read_activation,
    read_biases,
    read_layers,
    read_rope,
    values_per_head,
)

_WITH_EXPERTS = Names(
    mlp="shared_mlp",
    gate_up=("input_linear",),
    down="output_linear",
    recurrent="mamba",
    mixture=MixtureNames(
        module="block_sparse_moe",
        router="{}.router",
        shared="shared_mlp",
        matrices=("w1", "w3", "w2"),
    ),
    renames=(
        ("_moe.router.layer.", "_moe.router."),
        ("_moe.input_linear.weight", "_moe.experts.gate_up_proj"),
        ("_moe.output_linear.weight", "_moe.experts.down_proj"),
    ),
)


def _like_granite(hf: HfConfig, **differences: Any) -> DecoderConfig:
    if not hf.attention_multiplier:
        raise ValueError(f"its attention_multiplier is {hf.attention_multiplier}.")
    return like_llama(
        hf,
        **read_biases(hf),
        embedding_scale=float(hf.embedding_multiplier),
        attention_scale=float(hf.attention_multiplier),
        residual_scale=float(hf.residual_multiplier),
        logit_scale=1 / hf.logits_scaling,
        **differences,
    )


def _experts(hf: HfConfig, shared_size: int = 0) -> Experts:
    sizes = hf.num_local_experts, hf.intermediate_size, hf.num_experts_per_tok
    return Experts(tuple(range(hf.num_hidden_layers)), *sizes, shared_size)


def _granite(hf: HfConfig) -> DecoderConfig:
    return _like_granite(hf, has_mlp_bias=hf.mlp_bias)


def _granite_moe(hf: HfConfig) -> DecoderConfig:
    return _like_granite(hf, experts=_experts(hf), names=_WITH_EXPERTS)


def _granite_hybrid(hf: HfConfig) -> DecoderConfig:
    check_step_limit(hf)
    recurrent = Recurrent(
        "mamba2",
        layers=read_layers(hf, "linear_attention")["linear_attention"],
        num_heads=hf.mamba_n_groups,
        key_size=hf.mamba_d_state,
        values_per_head=values_per_head(hf, "mamba_n_heads", "mamba_n_groups"),
        value_size=hf.mamba_d_head,
        conv_width=hf.mamba_d_conv,
        activation=read_activation(hf, "hidden_act"),
        has_conv_bias=bool(hf.mamba_conv_bias),
        has_bias=bool(hf.mamba_proj_bias),
    )
    experts = _experts(hf, hf.shared_intermediate_size)
    return _like_granite(
        hf,
        intermediate_size=hf.shared_intermediate_size,
        rope=read_rope(hf, hf.rope_parameters) if hf.position_embedding_type == "rope" else None,
        experts=experts if hf.num_local_experts else None,
        recurrent=recurrent if recurrent.layers else None,
        names=_WITH_EXPERTS,
    )


FAMILIES = {
    "granite": Family(_granite),
    "granitemoe": Family(_granite_moe),
    "granitemoehybrid": Family(
        _granite_hybrid, unused_keys=("mamba_chunk_size", "mamba_expand", "rope_parameters")
    ),
}
