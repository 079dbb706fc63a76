"""The shapes of published models with recurrent layers, as keys of transformers' configs."""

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


def hf_config(name: str, **changes: Any) -> HfConfig:
    from transformers import AutoConfig  # it takes a second

    return AutoConfig.for_model(**HYBRIDS[name] | changes)


def decoder_config(hf: HfConfig) -> DecoderConfig:
    return FAMILIES[hf.model_type].read_config(hf)
