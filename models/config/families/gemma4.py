"""Gemma 4. Its global layers have larger heads, and its last layers may borrow KV.

The small models have an embedding for each layer, and one model has experts beside its MLPs.
"""

from dataclasses import replace

from ..decoder_config import DecoderConfig, Experts, Heads, MixtureNames, Names
from ..hf_config import (
    Family,
    HfConfig,
    expect,
    like_llama,
    read_activation,
    read_biases,
    read_ropes,
    read_windows,
)

_GEMMA4 = Names(
    after_attention_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    after_mlp_norm="post_feedforward_layernorm",
    mixture=MixtureNames(experts="experts", router="router.proj"),
)


def _plain_gemma4(hf: HfConfig) -> DecoderConfig:
    expect(hf, "use_bidirectional_attention", "vision")  # which leaves text causal
    local, whole = (_heads(hf, kind) for kind in ("sliding_attention", "full_attention"))
    if hf.sliding_window < 1:
        raise ValueError(f"its sliding_window is {hf.sliding_window}.")
    return like_llama(
        hf,
        **read_biases(hf),
        **read_ropes(hf),
        num_kv_heads=local.num_kv_heads,
        head_size=local.size,
        global_heads=whole._replace(keys_are_values=hf.attention_k_eq_v),
        windows=read_windows(hf),
        activation=read_activation(hf, "hidden_activation"),
        has_head_norm=True,
        has_value_norm=True,
        embedding_scale=hf.hidden_size**0.5,
        attention_scale=1.0,
        logit_soft_cap=hf.final_logit_softcapping or 0.0,
        kv_lenders=_kv_lenders(hf),
        has_wide_borrowers=hf.use_double_wide_mlp,
        has_layer_scalar=True,
        names=_GEMMA4,
    )


def _gemma4(hf: HfConfig) -> DecoderConfig:
    config = replace(_plain_gemma4(hf), per_layer_size=hf.hidden_size_per_layer_input)
    if hf.vocab_size_per_layer_input != hf.vocab_size and config.per_layer_size:
        raise ValueError("its vocab_size_per_layer_input is not its vocab_size.")
    sizes = hf.num_experts, hf.moe_intermediate_size, hf.top_k_experts
    if not hf.enable_moe_block:
        return config
    if None in sizes:
        raise ValueError("it has enable_moe_block, but not the experts' sizes.")
    experts = Experts(tuple(range(hf.num_hidden_layers)), *sizes, are_beside_mlp=True)
    return replace(config, experts=experts)


def _heads(hf: HfConfig, kind: str) -> Heads:
    own = hf.per_layer_config[kind if kind in hf.layer_types else 0]
    return Heads(own.num_key_value_heads, own.head_dim)


def _kv_lenders(hf: HfConfig) -> tuple[int, ...]:
    """Each borrows from the last layer of its kind that has its own."""
    kinds, num_own = hf.layer_types, max(0, hf.num_hidden_layers - hf.num_kv_shared_layers)
    last = {kind: index for index, kind in enumerate(kinds[:num_own])}
    if lacking := set(kinds) - set(last):
        raise ValueError(f"its num_kv_shared_layers leaves no {min(lacking)} layer its own KV.")
    return tuple(last[kind] for kind in kinds[num_own:])


_FAMILY = Family(
    _gemma4, "Gemma", overflows_float16=True, per_layer_keys=("head_dim", "num_key_value_heads")
)
FAMILIES = {
    "gemma4_text": _FAMILY,
    "gemma4_unified_text": _FAMILY._replace(read_config=_plain_gemma4),
}
