"""Nemotron-H: each layer is only one of Mamba-2, attention, an MLP and experts."""

from ..decoder_config import DecoderConfig, Experts, Names, Recurrent
from ..hf_config import (
    Family,
    HfConfig,
    check_step_limit,
    like_llama,
    read_activation,
    read_layers,
    values_per_head,
)

_NEMOTRON_H = Names(
    embedding="backbone.embeddings",
    final_norm="backbone.norm_f",
    layers="backbone.layers",
    attention_norm="norm",
    qkv=("mixer.q_proj", "mixer.k_proj", "mixer.v_proj"),
    output="mixer.o_proj",
    mlp_norm="norm",
    mlp="mixer",
    gate_up=("up_proj",),
    prefixes=(("model.", "backbone."),),
    recurrent="mixer",
)
_UNUSED_KEYS = (
    *("attention_bias", "mamba_proj_bias", "expand", "n_shared_experts"),  # no module reads these
    *("time_step_min", "time_step_max", "time_step_floor", "rescale_prenorm_residual"),
    *("chunk_size", "use_mamba_kernels", "mamba_ssm_cache_dtype", "residual_in_fp32"),
    *("moe_shared_expert_overlap", "num_logits_to_keep", "mtp_layers_block_type"),
)


def _nemotron_h(hf: HfConfig) -> DecoderConfig:
    check_step_limit(hf)
    layers = read_layers(hf, "linear_attention", "mlp", "moe")
    recurrent = Recurrent(
        "mamba2",
        layers=layers["linear_attention"],
        num_heads=hf.n_groups,
        key_size=hf.ssm_state_size,
        values_per_head=values_per_head(hf, "mamba_num_heads", "n_groups"),
        value_size=hf.mamba_head_dim,
        conv_width=hf.conv_kernel,
        activation=read_activation(hf, "mamba_hidden_act"),
        has_conv_bias=hf.use_conv_bias,
        has_bias=hf.use_bias,
    )
    experts = Experts(
        *(layers["moe"], hf.n_routed_experts, hf.moe_intermediate_size, hf.num_experts_per_tok),
        shared_size=hf.moe_shared_expert_intermediate_size,
        has_bias=True,
        scoring="sigmoid",
        num_groups=hf.n_group,
        top_groups=hf.topk_group,
        experts_per_group_score=2,
        normalizes=hf.norm_topk_prob,
        scale=float(hf.routed_scaling_factor),
        latent_size=hf.moe_latent_size or 0,
    )
    return like_llama(
        hf,
        norm_eps=hf.layer_norm_epsilon,
        rope=None,
        has_mlp_bias=hf.mlp_bias,
        activation=read_activation(hf, "mlp_hidden_act"),
        is_gated=False,
        experts=experts if experts.layers else None,
        recurrent=recurrent if recurrent.layers else None,
        layers_without_attention=tuple(sorted(layers["mlp"] + layers["moe"])),
        layers_without_mlp=tuple(sorted(layers["full_attention"] + recurrent.layers)),
        names=_NEMOTRON_H,
    )


FAMILIES = {"nemotron_h": Family(_nemotron_h, unused_keys=_UNUSED_KEYS)}
