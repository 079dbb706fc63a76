"""A tiny checkpoint of each family, with the options that take different paths."""

import atexit
import copy
import functools
import shutil
import tempfile
from pathlib import Path

import tiny
import torch
import transformers
from transformers import AutoModelForCausalLM

WINDOW = 40


def rope(kind, **parameters):
    return {"rope_type": kind, "rope_theta": 500.0, **parameters}


STRETCHED = {"factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3_ROPE = rope("llama3", **STRETCHED, low_freq_factor=1.0, high_freq_factor=4.0)
LONGROPE = rope(
    "longrope",
    partial_rotary_factor=0.75,
    short_factor=[1 + i / 10 for i in range(6)],
    long_factor=[1.0 + i for i in range(6)],
)
WINDOWED = {"sliding_window": WINDOW, "use_sliding_window": True}
_GEMMA = {"sliding_window": WINDOW, "head_dim": 32, "query_pre_attn_scalar": 24}
_DEEPSEEK = {
    "num_hidden_layers": 3,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "n_routed_experts": 16,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
    "max_position_embeddings": 512,
}
_GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.3,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.5,
}
_GLM = {key: _DEEPSEEK[key] for key in _DEEPSEEK if not key.endswith(("_dim", "_rank", "_heads"))}
_LOCAL, _LINEAR, _FULL = "sliding_attention", "linear_attention", "full_attention"
_GEMMA4 = {
    "sliding_window": WINDOW,
    "head_dim": 8,
    "global_head_dim": 16,
    "final_logit_softcapping": 3.0,
}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": WINDOW, "head_dim": 32},
    "qwen2": WINDOWED | {"max_window_layers": 1},
    "qwen3": WINDOWED | {"max_window_layers": 1, "head_dim": 48, "tie_word_embeddings": True},
    "gemma2": _GEMMA
    | {"num_hidden_layers": 3, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA
    | {
        "num_hidden_layers": 4,
        "sliding_window_pattern": 3,
        "rope_parameters": {
            "full_attention": rope("linear", factor=8.0),
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        },
    },
    "phi3": {
        "sliding_window": WINDOW,
        "pad_token_id": None,
        "original_max_position_embeddings": 2048,
        "rope_parameters": LONGROPE,
    },
    "gpt2": {"n_inner": 100, "scale_attn_by_inverse_layer_idx": True},
    "mixtral": {"sliding_window": WINDOW, "num_local_experts": 4},
    "qwen3_moe": {
        "num_hidden_layers": 4,
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 24,
    },
    "deepseek_v2": _DEEPSEEK | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": _DEEPSEEK
    | {
        "q_lora_rank": 48,
        "attention_bias": True,
        "rope_parameters": rope("yarn", **STRETCHED, mscale=1.0, mscale_all_dim=0.7),
    },
    "smollm3": WINDOWED | {"no_rope_layer_interval": 2, "pad_token_id": None},
    "granite": _GRANITE | {"attention_bias": True, "mlp_bias": True},
    "granitemoe": _GRANITE | {"num_local_experts": 4, "intermediate_size": 24},
    "glm4_moe": _GLM | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    "glm4_moe_lite": _DEEPSEEK | {"q_lora_rank": 48, "n_group": 1, "topk_group": 1},
    "olmo2": {"attention_bias": True},
    "olmo3": {
        "sliding_window": WINDOW,
        "layer_types": [_LOCAL, _FULL],
        "rope_parameters": {_FULL: rope("yarn", **STRETCHED), _LOCAL: rope("default")},
    },
    "ministral3": {
        "head_dim": 32,
        "rope_parameters": rope("yarn", **STRETCHED, llama_4_scaling_beta=0.4),
    },
    "minimax_m2": {
        "head_dim": 32,
        "rotary_dim": 16,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 24,
    },
    "gpt_oss": {
        "head_dim": 16,
        "sliding_window": WINDOW,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 24,
        "swiglu_limit": 1.0,
        "rope_parameters": rope("yarn", **STRETCHED, truncate=False),
    },
    "llama4_text": {
        "num_hidden_layers": 3,
        "no_rope_layers": [1, 0, 1],
        "attention_chunk_size": WINDOW,
        "floor_scale": 16,
        "head_dim": 16,
        "moe_layers": [0, 2],
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 24,
        "intermediate_size_mlp": 100,
        "rope_parameters": LLAMA3_ROPE,
    },
    "gemma4_text": _GEMMA4  # with every part, which no published one has
    | {
        "num_hidden_layers": 5,
        "layer_types": [_LOCAL, _FULL, _LOCAL, _FULL, _FULL],
        "num_kv_shared_layers": 1,
        "use_double_wide_mlp": True,
        "vocab_size_per_layer_input": tiny.VOCAB_SIZE,
        "hidden_size_per_layer_input": 8,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 24,
    },
    "gemma4_unified_text": _GEMMA4,
}
RECOMBINED = {"smollm3", "granite", "granitemoe", "glm4_moe", "glm4_moe_lite", "olmo3"}
RECOMBINED |= {"ministral3", "minimax_m2", "gemma4_unified_text"}
DISTINCT = [family for family in FAMILIES if family not in RECOMBINED]
"""Between them and the hybrids they have every part, so a costly sweep needs no others."""
_LAYERS = {"num_hidden_layers": 4, "layer_types": [_LINEAR, _FULL, _LINEAR, _LINEAR]}
_LFM2 = _LAYERS | {"layer_types": ["conv", _FULL, "conv", "conv"]}
_QWEN3_5 = _LAYERS | {
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_QWEN3_5_MOE = _QWEN3_5 | _EXPERTS | {"shared_expert_intermediate_size": 40}
HYBRIDS = {
    "lfm2": _LFM2 | {"conv_bias": True, "block_multiple_of": 8},
    "lfm2_moe": _LFM2 | _EXPERTS | {"num_dense_layers": 2, "routed_scaling_factor": 1.5},
    "qwen3_5_text": _QWEN3_5 | {"attention_bias": True},
    "qwen3_5_moe_text": _QWEN3_5_MOE,
    "qwen3_next": _QWEN3_5_MOE | {"mlp_only_layers": [0, 3], "norm_topk_prob": False},
    "granitemoehybrid": _LAYERS
    | _GRANITE
    | {
        "mamba_n_heads": 8,
        "mamba_d_state": 16,
        "mamba_chunk_size": 16,
        "num_local_experts": 4,
        "intermediate_size": 24,
        "shared_intermediate_size": 40,
    },
    "nemotron_h": {
        "num_hidden_layers": 6,
        "layers_block_type": [_LINEAR, "mlp", _FULL, "moe", _LINEAR, "mlp"],
        "head_dim": 32,
        "mamba_num_heads": 6,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "ssm_state_size": 24,
        "chunk_size": 16,
        "use_bias": True,
        "n_routed_experts": 8,
        "n_group": 2,
        "moe_intermediate_size": 24,
        "moe_shared_expert_intermediate_size": 40,
        "routed_scaling_factor": 1.5,
    },
    "kimi_linear": _LAYERS
    | _EXPERTS
    | {key: _DEEPSEEK[key] for key in _DEEPSEEK if key.endswith(("_dim", "_rank", "_heads"))}
    | {"linear_num_heads": 4, "linear_head_dim": 16, "pad_token_id": None},
}
"""Those with recurrent layers."""


def write(folder, family, **changes):
    """Stored in bfloat16, so that every dtype holds the same weights."""
    own = (FAMILIES | HYBRIDS)[family]
    options = {"dtype": torch.bfloat16, "initializer_range": 0.1} | own | changes
    return tiny.write_model(folder, family, **copy.deepcopy(options))


def write_gemma3(folder):
    """The kind with a vision tower."""
    text = transformers.AutoConfig.from_pretrained(folder_of("gemma3_text"))
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    vision |= {"num_hidden_layers": 1, "image_size": 32}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    torch.manual_seed(0)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(folder)
    return folder


def write_qwen3_5(folder, text_family="qwen3_5_text"):
    """The kind with a vision tower. As published, it has each layer's experts in two tensors."""
    text = transformers.AutoConfig.from_pretrained(folder_of(text_family))
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "depth": 1}
    vision |= {"out_hidden_size": text.hidden_size, "num_position_embeddings": 4}
    config = transformers.AutoConfig.for_model(
        text_family.removesuffix("_text"), text_config=text, vision_config=vision
    )
    torch.manual_seed(0)
    model = tiny.vary(transformers.AutoModelForImageTextToText.from_config(config))
    model.save_pretrained(folder, save_original_format=False)
    return folder


@functools.cache
def folder_of(family):
    """Tests share it, so none may change it."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    return tiny.write_tokenizer(write(folder, family))


@functools.cache
@torch.inference_mode()
def their_logits(folder, token_ids, dtype=torch.float32):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    return model(torch.tensor([token_ids])).logits[0].float()
