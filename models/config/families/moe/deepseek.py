"""DeepSeek-V2 and V3: latent attention (MLA) and experts. Kimi K2 is a V3 by another name."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ...decoder_config import DecoderConfig, Experts, Latent
from ...hf_config import (
    Family,
    HfConfig,
    expect,
    like_llama,
    read_biases,
    read_rope,
    yarn_magnitude,
)

UNUSED_BY_LATENTS = ("head_dim", "num_key_value_heads")


def like_deepseek(hf: HfConfig, is_interleaved: bool, experts: Experts | None) -> DecoderConfig:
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
        experts=experts,
    )


def read_v3_experts(hf: HfConfig, layers: Iterable[int]) -> Experts | None:
    expect(hf, "topk_method", "noaux_tc")
    return _read_experts(
        hf,
        layers,
        has_bias=True,
        scoring=expect(hf, "scoring_func", "sigmoid"),
        num_groups=hf.n_group,
        top_groups=hf.topk_group,
        experts_per_group_score=2,
        normalizes=bool(hf.norm_topk_prob),
    )


def after_dense_layers(hf: HfConfig) -> range:
    expect(hf, "moe_layer_freq", 1)
    return range(hf.first_k_dense_replace, hf.num_hidden_layers)


def _read_experts(hf: HfConfig, layers: Iterable[int], **routing: Any) -> Experts | None:
    sizes = hf.n_routed_experts, hf.moe_intermediate_size, hf.num_experts_per_tok
    shared_size = hf.n_shared_experts * hf.moe_intermediate_size
    experts = Experts(tuple(layers), *sizes, shared_size, scale=hf.routed_scaling_factor, **routing)
    return experts if experts.layers else None


def _deepseek_v2(hf: HfConfig) -> DecoderConfig:
    expect(hf, "scoring_func", "softmax")
    expect(hf, "norm_topk_prob", False)  # transformers ignores it, and DeepSeek's code does not
    groups = {"num_groups": hf.n_group, "top_groups": hf.topk_group}
    if expect(hf, "topk_method", "greedy", "group_limited_greedy") == "greedy":
        groups = {}
    experts = _read_experts(hf, after_dense_layers(hf), normalizes=False, **groups)
    return replace(like_deepseek(hf, True, experts), has_mlp_bias=hf.mlp_bias)


def _deepseek_v3(hf: HfConfig) -> DecoderConfig:
    return like_deepseek(hf, bool(hf.rope_interleave), read_v3_experts(hf, after_dense_layers(hf)))


FAMILIES = {
    "deepseek_v2": Family(_deepseek_v2, unused_keys=UNUSED_BY_LATENTS),
    "deepseek_v3": Family(_deepseek_v3, unused_keys=UNUSED_BY_LATENTS),
    "kimi_k2": Family(_deepseek_v3, known_as="deepseek_v3"),
}
