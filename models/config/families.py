"""The supported families. Each maps its transformers config onto a `DecoderConfig`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ...core.utils.errors import SetupError
from . import encoder_families
from .decoder_config import DecoderConfig, Experts, Latent, Names
from .hf_config import (
    HfConfig,
    expect,
    like_llama,
    read_activation,
    read_rope,
    read_windows,
    yarn_magnitude,
)
from .packing import read_packing
from .transformers_check import check_hostable

_PHI3 = Names(qkv=("self_attn.qkv_proj",), gate_up=("gate_up_proj",))
_MIXTRAL = Names(mlp="block_sparse_moe", gate_up=("w1", "w3"), down="w2")
_GEMMA = Names(
    after_attention_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    after_mlp_norm="post_feedforward_layernorm",
    prefixes=(("language_model.", ""), ("model.language_model.", "model.")),
)
_GPT2 = Names(
    embedding="wte",
    positions="wpe",
    final_norm="ln_f",
    layers="h",
    attention_norm="ln_1",
    qkv=("attn.c_attn",),
    output="attn.c_proj",
    mlp_norm="ln_2",
    gate_up=("c_fc",),
    down="c_proj",
    are_transposed=True,
    prefixes=(("transformer.", ""),),
)


def _biases(hf: HfConfig) -> dict[str, Any]:
    return {"has_qkv_bias": hf.attention_bias, "has_output_bias": hf.attention_bias}


def _llama(hf: HfConfig) -> DecoderConfig:
    return like_llama(hf, **_biases(hf), has_mlp_bias=hf.mlp_bias)


def _mistral(hf: HfConfig) -> DecoderConfig:
    return like_llama(hf, windows=read_windows(hf, may_differ=False))


def _mixtral(hf: HfConfig) -> DecoderConfig:
    layers = tuple(range(hf.num_hidden_layers))
    experts = Experts(layers, hf.num_local_experts, hf.intermediate_size, hf.num_experts_per_tok)
    return replace(_mistral(hf), experts=experts, names=_MIXTRAL)


def _qwen2(hf: HfConfig) -> DecoderConfig:
    return like_llama(hf, windows=read_windows(hf), has_qkv_bias=True)


def _qwen3(hf: HfConfig) -> DecoderConfig:
    windows = read_windows(hf, may_differ=hf.model_type == "qwen3")
    return like_llama(hf, **_biases(hf), windows=windows, has_head_norm=True)


def _qwen3_moe(hf: HfConfig) -> DecoderConfig:
    every_few = range(hf.decoder_sparse_step - 1, hf.num_hidden_layers, hf.decoder_sparse_step)
    layers = tuple(index for index in every_few if index not in hf.mlp_only_layers)
    sizes = hf.num_experts, hf.moe_intermediate_size, hf.num_experts_per_tok
    experts = Experts(layers, *sizes, normalizes=hf.norm_topk_prob)
    return replace(_qwen3(hf), experts=experts if layers and hf.num_experts else None)


def _phi3(hf: HfConfig) -> DecoderConfig:
    rope = read_rope(hf, hf.rope_parameters, may_be_partial=True)
    return like_llama(hf, rope=rope, windows=read_windows(hf, may_differ=False), names=_PHI3)


def _gemma(hf: HfConfig, **differences: Any) -> DecoderConfig:
    expect(hf, "use_bidirectional_attention", False)
    return like_llama(
        hf,
        **_biases(hf),
        windows=read_windows(hf),
        activation=read_activation(hf, "hidden_activation"),
        norm_offset=1.0,
        embedding_scale=hf.hidden_size**0.5,
        attention_scale=hf.query_pre_attn_scalar**-0.5,
        logit_soft_cap=hf.final_logit_softcapping or 0.0,
        names=_GEMMA,
        **differences,
    )


def _gemma2(hf: HfConfig) -> DecoderConfig:
    return _gemma(hf, attention_soft_cap=hf.attn_logit_softcapping or 0.0)


def _gemma3_text(hf: HfConfig) -> DecoderConfig:
    kinds = ("full_attention", "sliding_attention")
    rope, local_rope = (read_rope(hf, hf.rope_parameters[kind]) for kind in kinds)
    return _gemma(hf, rope=rope, local_rope=local_rope, has_head_norm=True)


def _gemma3(hf: HfConfig) -> DecoderConfig:
    """The language model of one that also sees images."""
    text = _gemma3_text(hf.text_config)
    return replace(text, ties_embeddings=hf.tie_word_embeddings, logit_soft_cap=0.0)


def _gpt2(hf: HfConfig) -> DecoderConfig:
    return DecoderConfig(
        vocab_size=hf.vocab_size,
        hidden_size=hf.n_embd,
        intermediate_size=hf.n_inner or 4 * hf.n_embd,
        num_layers=hf.n_layer,
        num_heads=hf.n_head,
        num_kv_heads=hf.n_head,
        head_size=hf.n_embd // hf.n_head,
        max_positions=hf.n_positions,
        norm_eps=hf.layer_norm_epsilon,
        ties_embeddings=hf.tie_word_embeddings,
        rope=None,
        has_qkv_bias=True,
        has_output_bias=True,
        has_mlp_bias=True,
        has_layer_norm=True,
        activation=read_activation(hf, "activation_function"),
        is_gated=False,
        attention_scale=None if hf.scale_attn_weights else 1.0,
        divides_scale_by_depth=hf.scale_attn_by_inverse_layer_idx,
        names=_GPT2,
    )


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
        **_biases(hf),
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


FAMILIES: dict[str, Callable[[HfConfig], DecoderConfig]] = {
    "deepseek_v2": _deepseek_v2,
    "deepseek_v3": _deepseek_v3,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma3_text": _gemma3_text,
    "gpt2": _gpt2,
    "idefics3": encoder_families.idefics3,
    "llama": _llama,
    "mistral": _mistral,
    "mixtral": _mixtral,
    "phi3": _phi3,
    "qwen2": _qwen2,
    "qwen2_vl": encoder_families.qwen2_vl,
    "qwen3": _qwen3,
    "qwen3_moe": _qwen3_moe,
    "t5": encoder_families.t5,
    "whisper": encoder_families.whisper,
}
_GENERATORS = ("ForCausalLM", "GPT2LMHeadModel", "ForConditionalGeneration", "T5WithLMHeadModel")
_NEVER_QUANTIZED = {"gpt2": "GPT-2", "t5": "T5", "whisper": "Whisper"}


def check_supported(model: str, config_json: dict[str, Any]) -> None:
    """Refuse what config.json alone rules out, before any weights are downloaded."""
    model_type = str(config_json.get("model_type"))
    architecture = str((config_json.get("architectures") or [""])[0])
    if model_type not in FAMILIES:
        check_hostable(model, config_json)
    elif architecture and not architecture.endswith(_GENERATORS):
        raise SetupError(
            f"{model} has an unsupported architecture, {architecture}. "
            "Only causal language models are served."
        )
    elif read_packing(model, config_json) and (family := _NEVER_QUANTIZED.get(model_type)):
        raise SetupError(f"{model} is quantized (quantization_config), which {family} cannot be.")
