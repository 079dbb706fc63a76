"""GLM-4.5, which has DeepSeek-V3's experts, and its lite form, which has its attention too."""

from ...decoder_config import DecoderConfig
from ...hf_config import Family, HfConfig, like_llama, read_rope
from .deepseek import UNUSED_BY_LATENTS, after_dense_layers, like_deepseek, read_v3_experts


def _glm4_moe(hf: HfConfig) -> DecoderConfig:
    return like_llama(
        hf,
        rope=read_rope(hf, hf.rope_parameters, may_be_partial=True),
        has_qkv_bias=hf.attention_bias,
        has_head_norm=hf.use_qk_norm,
        experts=read_v3_experts(hf, after_dense_layers(hf)),
    )


def _glm4_moe_lite(hf: HfConfig) -> DecoderConfig:
    if (fraction := hf.rope_parameters.get("partial_rotary_factor")) not in (None, 1):
        raise ValueError(f"its partial_rotary_factor is {fraction}, and not 1.")
    layers = (index for index, kind in enumerate(hf.mlp_layer_types) if kind == "sparse")
    return like_deepseek(hf, bool(hf.rope_interleave), read_v3_experts(hf, layers))


FAMILIES = {
    "glm4_moe": Family(_glm4_moe),
    "glm4_moe_lite": Family(_glm4_moe_lite, unused_keys=UNUSED_BY_LATENTS),
}
