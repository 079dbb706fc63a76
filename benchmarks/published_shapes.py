"""The shapes of published models, as keys of transformers' configs."""

from typing import Any

from splitserve.models.config.decoder_config import DecoderConfig
from splitserve.models.config.families import FAMILIES
from splitserve.models.config.hf_config import HfConfig


def _layers(count: int, attending: set[int], other: str = "linear_attention") -> dict[str, Any]:
    kinds = ["full_attention" if index in attending else other for index in range(count)]
    return {"num_hidden_layers": count, "layer_types": kinds}


def _sizes(hidden_size: int, num_heads: int, num_kv_heads: int) -> dict[str, int]:
    heads = {"num_attention_heads": num_heads, "num_key_value_heads": num_kv_heads}
    return {"hidden_size": hidden_size, **heads}


_GRANITE = _layers(40, {5, 15, 25, 35}) | {
    "model_type": "granitemoehybrid",
    "vocab_size": 100352,
    "tie_word_embeddings": True,
    "mamba_d_state": 128,
}
HYBRIDS: dict[str, dict[str, Any]] = {  # a key that is left out has its default
    "LFM2-1.2B": {"model_type": "lfm2", **_sizes(2048, 32, 8)}
    | _layers(16, {2, 5, 8, 10, 12, 14}, "conv"),
    "LFM2-8B-A1B": {"model_type": "lfm2_moe"} | _layers(24, {2, 6, 10, 14, 18, 21}, "conv"),
    "Qwen3-Next-80B-A3B": {"model_type": "qwen3_next"},
    "Qwen3.5-0.8B": {"model_type": "qwen3_5_text", **_sizes(1024, 8, 2)}
    | {"num_hidden_layers": 24, "intermediate_size": 3584, "linear_num_value_heads": 16}
    | {"tie_word_embeddings": True},
    "Qwen3.5-35B-A3B": {"model_type": "qwen3_5_moe_text"},
    "Granite-4.0-H-Micro": _GRANITE
    | _sizes(2048, 32, 8)
    | {"mamba_n_heads": 64, "num_local_experts": 0, "shared_intermediate_size": 8192},
    "Granite-4.0-H-Tiny": _GRANITE
    | _sizes(1536, 12, 4)
    | {"mamba_n_heads": 48, "num_local_experts": 64, "num_experts_per_tok": 6}
    | {"intermediate_size": 512},
    "Nemotron-3-Nano-30B-A3B": {"model_type": "nemotron_h", **_sizes(2688, 32, 2)}
    | {"hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"}
    | {"mamba_num_heads": 64, "n_routed_experts": 128, "num_experts_per_tok": 6}
    | {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712},
    "Kimi-Linear-48B-A3B": {"model_type": "kimi_linear"} | _layers(27, {3, 7, 11, 15, 19, 23, 26}),
}


def _gemma4(count: int, period: int, intermediate_size: int) -> dict[str, Any]:
    layers = _layers(count, {*range(period - 1, count, period)}, "sliding_attention")
    own = {"intermediate_size": intermediate_size, "final_logit_softcapping": 30.0}
    return {"model_type": "gemma4_text", **layers, **own}


_LARGE_GEMMA4 = {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "sliding_window": 1024}
_TIED = {"tie_word_embeddings": True}
PUBLISHED = HYBRIDS | {
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
    "Gemma-4-E2B": _gemma4(35, 5, 6144)
    | _sizes(1536, 8, 1)
    | {"num_kv_shared_layers": 20, "use_double_wide_mlp": True},
    "Gemma-4-26B-A4B": _gemma4(30, 6, 2112)
    | _sizes(2816, 16, 8)
    | _LARGE_GEMMA4
    | {"num_global_key_value_heads": 2, "enable_moe_block": True, "num_experts": 128}
    | {"top_k_experts": 8, "moe_intermediate_size": 704},
    "Gemma-4-31B": _gemma4(60, 6, 21504)
    | _sizes(5376, 32, 16)
    | _LARGE_GEMMA4
    | {"num_global_key_value_heads": 4},
    "Llama-4-Scout": {"model_type": "llama4_text"},
    "GLM-4.5-Air": {"model_type": "glm4_moe", "head_dim": 128, "attention_bias": True},
    "GLM-4.7-Flash": {"model_type": "glm4_moe_lite"},
    "MiniMax-M2": {"model_type": "minimax_m2", "rotary_dim": 64},
    "Kimi-K2": {"model_type": "deepseek_v3", **_sizes(7168, 64, 64), "vocab_size": 163840}
    | {"n_routed_experts": 384, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
    "SmolLM3-3B": {"model_type": "smollm3"},
    "OLMo-2-7B": {"model_type": "olmo2", "vocab_size": 100352},
    "OLMo-3-7B": {"model_type": "olmo3", "vocab_size": 100278},
    "Granite-3.3-8B": {"model_type": "granite", **_sizes(4096, 32, 8), **_TIED}
    | {"vocab_size": 49159, "num_hidden_layers": 40, "intermediate_size": 12800},
    "Granite-3.1-3B-A800M": {"model_type": "granitemoe", **_sizes(1536, 24, 8), **_TIED}
    | {"vocab_size": 49155, "intermediate_size": 512}
    | {"num_local_experts": 40, "num_experts_per_tok": 8},
    "Ministral-3-8B": {"model_type": "ministral3"},
    "Qwen3-Embedding-0.6B": {"model_type": "qwen3", **_sizes(1024, 16, 8), **_TIED}
    | {"vocab_size": 151669, "num_hidden_layers": 28, "intermediate_size": 3072},
}


def hf_config(name: str, **changes: Any) -> HfConfig:
    from transformers import AutoConfig  # it takes a second

    return AutoConfig.for_model(**PUBLISHED[name] | changes)


def decoder_config(hf: HfConfig) -> DecoderConfig:
    return FAMILIES[hf.model_type].read_config(hf)
