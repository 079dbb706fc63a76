"""LFM2, with and without experts: most of its layers have a short convolution for attention."""

from ..decoder_config import DecoderConfig, Experts, MixtureNames, Names, Recurrent
from ..hf_config import Family, HfConfig, like_llama, read_layers

_LFM2 = Names(
    final_norm="model.embedding_norm",
    attention_norm="operator_norm",
    output="self_attn.out_proj",
    mlp_norm="ffn_norm",
    mlp="feed_forward",
    gate_up=("w1", "w3"),
    down="w2",
    head_norms=("self_attn.q_layernorm", "self_attn.k_layernorm"),
    recurrent="conv",
    mixture=MixtureNames(router_bias="{}.expert_bias"),
)


def _lfm2(hf: HfConfig, intermediate_size: int, experts: Experts | None = None) -> DecoderConfig:
    layers, num_heads = read_layers(hf, "conv")["conv"], hf.num_attention_heads
    if hf.hidden_size % num_heads:
        raise ValueError(f"its hidden_size does not make {num_heads} heads.")
    sizes = num_heads, 0, 1, hf.hidden_size // num_heads, hf.conv_L_cache
    recurrent = Recurrent("conv", layers, *sizes, None, hf.conv_bias, hf.conv_bias)
    return like_llama(
        hf,
        intermediate_size=intermediate_size,
        norm_eps=hf.norm_eps,
        activation="silu",
        has_head_norm=True,
        experts=experts,
        recurrent=recurrent if layers else None,
        names=_LFM2,
    )


def _lfm2_dense(hf: HfConfig) -> DecoderConfig:
    size, factor, unit = hf.intermediate_size, hf.block_ffn_dim_multiplier, hf.block_multiple_of
    if hf.block_auto_adjust_ff_dim:
        size = int(2 * size / 3)
        size = size if factor is None else -(-int(factor * size) // unit) * unit
    return _lfm2(hf, size)


def _lfm2_moe(hf: HfConfig) -> DecoderConfig:
    layers = tuple(range(hf.num_dense_layers, hf.num_hidden_layers))
    experts = Experts(
        *(layers, hf.num_experts, hf.moe_intermediate_size, hf.num_experts_per_tok),
        has_bias=hf.use_expert_bias,
        scoring="sigmoid",
        normalizes=hf.norm_topk_prob,
        scale=hf.routed_scaling_factor,
    )
    return _lfm2(hf, hf.intermediate_size, experts if layers else None)


FAMILIES = {
    "lfm2": Family(_lfm2_dense, unused_keys=("full_attn_idxs",)),
    "lfm2_moe": Family(_lfm2_moe),
}
