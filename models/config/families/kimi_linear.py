"""Kimi Linear: Kimi delta attention (KDA) in most layers, and MLA with no RoPE in the rest."""

from ..decoder_config import DecoderConfig, Experts, Latent, MixtureNames, Names, Recurrent
from ..hf_config import Family, HfConfig, like_llama, read_activation, read_biases, read_layers

_KIMI_LINEAR = Names(
    recurrent="self_attn",
    mixture=MixtureNames(matrices=("w1", "w3", "w2")),
    renames=((".block_sparse_moe.", ".mlp."), (".forget_gate.", ".")),
)


def _kimi_linear(hf: HfConfig) -> DecoderConfig:
    layers = read_layers(hf, "linear_attention")["linear_attention"]
    sizes = hf.linear_num_heads, hf.linear_head_dim, 1, hf.linear_head_dim
    activation = read_activation(hf, "hidden_act")
    recurrent = Recurrent("kda", layers, *sizes, hf.linear_conv_kernel_dim, activation)
    sparse = tuple(index for index, kind in enumerate(hf.mlp_layer_types) if kind == "sparse")
    experts = Experts(
        *(sparse, hf.num_local_experts, hf.moe_intermediate_size, hf.num_experts_per_tok),
        shared_size=hf.n_shared_experts * hf.moe_intermediate_size,
        has_bias=True,
        scoring="sigmoid",
        num_groups=hf.n_group,
        top_groups=hf.topk_group,
        experts_per_group_score=2,
        normalizes=hf.norm_topk_prob,
        scale=hf.routed_scaling_factor,
    )
    return like_llama(
        hf,
        **read_biases(hf),
        rope=None,
        num_kv_heads=1,
        head_size=hf.qk_nope_head_dim + hf.qk_rope_head_dim,
        latent=Latent(hf.kv_lora_rank, hf.q_lora_rank, hf.qk_rope_head_dim, hf.v_head_dim, False),
        experts=experts if sparse else None,
        recurrent=recurrent if layers else None,
        names=_KIMI_LINEAR,
    )


FAMILIES = {"kimi_linear": Family(_kimi_linear, unused_keys=("head_dim", "num_key_value_heads"))}
