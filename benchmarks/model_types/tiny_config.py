"""A small config of any model type, made from its default one by the names of its keys."""

import copy
import re
from typing import Any

import transformers

VOCAB_SIZE = 512
_NUM_LAYERS = 4
_SIZES: dict[str, int] = {  # the first pattern that matches all of a key gives its value
    r".*vocab_size.*": VOCAB_SIZE,
    r"(n|num)_(hidden_|decoder_)?layers?|decoder_layers": _NUM_LAYERS,
    r"encoder_layers|depth": 1,
    r"hidden_size|d_model|n_embd|emb(ed|edding)?_(dim|size)|word_embed_proj_dim|dim": 64,
    r".*(intermediate|ffn|ffn_hidden|expert)_(size|dim).*|n_inner|d_ff|dff|d_inner": 96,
    r"(n|num)_(attention_)?heads?|(en|de)coder_attention_heads": 4,
    r"(n|num)_(local_|routed_)?experts|moe_num_experts": 8,
    r"num_experts_per_tok(en)?|moe_(top)?k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"(kv|q)_lora_rank|hidden_size_per_layer_input": 32,
    r"(qk_rope_|qk_nope_|v_)?head_dim|kv_channels|mamba_(d_head|head_dim)": 16,
    r"mamba_(n|num)_heads": 8,
    r"linear_num_(key_|value_)?heads": 4,
    r"(mamba_)?chunk_size": 16,
    r"rotary_dim": 8,
    r"sliding_window(_size)?|attention_chunk_size": 24,
    r"num_kv_shared_layers": 0,
    r"embed_dim|out_hidden_size|projection_dim": 64,
}
_TWO_KINDS = ["full_attention", "sliding_attention"]
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_OWN_KEYS: dict[str, dict[str, Any]] = {  # where a default is missing, or sizes depend on others
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 96},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 24},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hunyuan_v1_dense": {"head_dim": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "ministral": {"head_dim": 16, "layer_types": _TWO_KINDS * 2},
    "nemotron": {"num_key_value_heads": 2},
    "qwen2_vl_text": {"rope_parameters": _MROPE},
    "qwen2_5_vl_text": {"rope_parameters": _MROPE},
}


def tiny_config(model_type: str) -> transformers.PreTrainedConfig:
    values = _shrink(transformers.AutoConfig.for_model(model_type).to_dict())
    return transformers.AutoConfig.for_model(**values | {"model_type": model_type})


def _shrink(config: dict[str, Any]) -> dict[str, Any]:
    small, num_layers = copy.deepcopy(config), config.get("num_hidden_layers")
    for key, value in config.items():
        size = next((size for name, size in _SIZES.items() if re.fullmatch(name, key)), None)
        if key == "per_layer_config":  # its class derives that from the layers' kinds
            del small[key]
        elif isinstance(value, dict) and key.endswith("config"):
            small[key] = _shrink(value)
        elif type(value) is int and re.search(r"token_(id|index)$", key):
            small[key] = value if value < 8 else VOCAB_SIZE - 1 - value % 64
        elif type(value) is int and size is not None and value > 0:
            small[key] = size
        elif isinstance(value, list) and len(value) == num_layers:
            small[key] = _one_of_each(value)
    if (kv_heads := config.get("num_key_value_heads")) and "num_attention_heads" in config:
        small["num_key_value_heads"] = 4 if kv_heads == config["num_attention_heads"] else 2
    if "qk_head_dim" in config:
        small["qk_head_dim"] = 32
    if "is_decoder" in config:
        small["is_decoder"] = True
    return small | copy.deepcopy(_OWN_KEYS.get(config.get("model_type", ""), {}))


def _one_of_each(by_layer: list[Any]) -> list[Any]:
    """Each kind of layer that there is, and the same last one."""
    kinds = [kind for index, kind in enumerate(by_layer) if kind not in by_layer[:index]]
    return (kinds * _NUM_LAYERS)[: _NUM_LAYERS - 1] + by_layer[-1:]
