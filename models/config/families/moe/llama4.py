"""Llama 4. Most layers attend within chunks. The rest have no RoPE, and scale their queries."""

from ...decoder_config import DecoderConfig, Experts, MixtureNames, Names, QueryScaling
from ...hf_config import (
    Family,
    HfConfig,
    like_llama,
    read_biases,
    read_layers,
    read_layers_without_rope,
    read_rope,
)

_LLAMA4 = Names(
    mlp="feed_forward",
    head_norms=(),
    mixture=MixtureNames(router="{}.router", shared="{}.shared_expert"),
)


def _llama4(hf: HfConfig) -> DecoderConfig:
    layers, rope = range(hf.num_hidden_layers), read_rope(hf, hf.rope_parameters)
    if hf.use_qk_norm and rope.magnitude != 1:  # its norms follow RoPE, and ours come first
        raise ValueError(f"it has use_qk_norm, and its rope_type, {rope.kind}, scales heads.")
    chunked, size = (
        read_layers(hf, "chunked_attention")["chunked_attention"],
        hf.attention_chunk_size,
    )
    if chunked and (size or 0) < 1:
        raise ValueError(f"it has chunked_attention, and its attention_chunk_size is {size}.")
    without_rope = read_layers_without_rope(hf)
    scaling = QueryScaling(without_rope, hf.attn_scale, hf.floor_scale, offset=1)
    experts = Experts(
        tuple(index for index in layers if index in hf.moe_layers),
        *(hf.num_local_experts, hf.intermediate_size, hf.num_experts_per_tok),
        shared_size=hf.intermediate_size,
        scoring="sigmoid",
        normalizes=False,
        weighs_inputs=True,
        are_transposed=True,
    )
    return like_llama(
        hf,
        **read_biases(hf),
        intermediate_size=hf.intermediate_size_mlp,
        rope=rope,
        layers_without_rope=without_rope,
        has_interleaved_rope=True,
        windows=tuple(size if index in chunked else 0 for index in layers),
        has_chunked_windows=True,
        has_head_norm=hf.use_qk_norm,
        query_scaling=scaling if hf.attn_temperature_tuning else None,
        experts=experts if experts.layers else None,
        names=_LLAMA4,
    )


_UNUSED_KEYS = ("interleave_moe_layer_step", "no_rope_layer_interval")  # they make other keys
FAMILIES = {"llama4_text": Family(_llama4, unused_keys=_UNUSED_KEYS)}
