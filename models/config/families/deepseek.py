"""DeepSeek-V2 and V3: latent attention (MLA) and experts."""

from dataclasses import replace
from typing import Any

from ..decoder_config import DecoderConfig, Experts, Latent
from ..hf_config import (
    Family,
    HfConfig,
    expect,
    like_llama,
    read_biases,
    read_rope,
    yarn_magnitude,
)

_UNUSED_KEYS = ("head_dim", "num_key_value_heads")


def _deepseek(hf: HfConfig, is_interleaved: bool, **routing: Any) -> DecoderConfig:
    expect(hf, "moe_layer_freq", 1)
    layers = tuple(range(hf.first_k_dense_replace, hf.num_hidden_layers))
    sizes = hf.n_routed_experts, hf.moe_intermediate_size, hf.num_experts_per_tok
    shared_size = hf.n_shared_experts * hf.moe_intermediate_size
    experts = Experts(layers, *sizes, shared_size, scale=hf.routed_scaling_factor, **routing)
    ranks, rope = (hf.kv_lora_rank, hf.q_lora_rank), read_rope(hf, hf.rope_parameters)
    head_size = hf.qk_nope_head_dim + hf.qk_rope_head_dim
    sharpening = yarn_magnitude(rope.factor, hf.rope_parameters.get("mscale_all_dim") or 0)
    return like_llama(
        hf,
        **read_biases(hf),
        rope=rope,
        num_kv_heads=1,
        head_size=head_size,
        attention_scale=head_size**-0.5 * sharpening**2,
        latent=Latent(*ranks, hf.qk_rope_head_dim, hf.v_head_dim, is_interleaved),
        experts=experts if layers else None,
    )


def _deepseek_v2(hf: HfConfig) -> DecoderConfig:
    expect(hf, "scoring_func", "softmax")
    expect(hf, "norm_topk_prob", False)  # transformers ignores it, and DeepSeek's code does not
    groups = {"num_groups": hf.n_group, "top_groups": hf.topk_group}
    if expect(hf, "topk_method", "greedy", "group_limited_greedy") == "greedy":
        groups = {}
    return replace(_deepseek(hf, True, normalizes=False, **groups), has_mlp_bias=hf.mlp_bias)


def _deepseek_v3(hf: HfConfig) -> DecoderConfig:
    expect(hf, "topk_method", "noaux_tc")
    return _deepseek(
        hf,
        bool(hf.rope_interleave),
        has_bias=True,
        scoring=expect(hf, "scoring_func", "sigmoid"),
        num_groups=hf.n_group,
        top_groups=hf.topk_group,
        experts_per_group_score=2,
        normalizes=bool(hf.norm_topk_prob),
    )


FAMILIES = {
    "deepseek_v2": Family(_deepseek_v2, unused_keys=_UNUSED_KEYS),
    "deepseek_v3": Family(_deepseek_v3, unused_keys=_UNUSED_KEYS),
}
