"""From a GGUF file's metadata to the config.json of a native family.

Where the file leaves something out, this takes what llama.cpp does. A key of the architecture that
nothing here reads is refused, as one in config.json is.
"""

import math
from collections.abc import Callable
from typing import Any

from ....core.utils.errors import SetupError
from .header import Gguf

Config = dict[str, Any]

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
"""These go into the config."""

ROTATES_NEIGHBOURS = ("granite", "llama", "smollm3")
"""In these, a query or key head has the rows of its two halves alternating."""

_REQUIRED: Any = object()
_NO_EFFECT = {"vocab_size", "rope.scaling.finetuned", "rope.scaling.original_context_length"}
_SIZES = (
    *("embedding_length", "feed_forward_length", "expert_count"),
    *("expert_feed_forward_length", "expert_shared_feed_forward_length"),
    *("ssm.group_count", "ssm.inner_size", "ssm.state_size", "ssm.time_step_rank"),
)
_DTYPES = {"F32": "float32", "F16": "float16"}


class _Keys:
    """The keys under the architecture's name. It notes which are read."""

    def __init__(self, gguf: Gguf) -> None:
        self.gguf, prefix = gguf, f"{gguf.architecture}."
        own = (key for key in gguf.metadata if key.startswith(prefix))
        self._values = {key.removeprefix(prefix): gguf.metadata[key] for key in own}
        self.unread = self._values.keys() - _NO_EFFECT

    def __call__(self, key: str, default: Any = _REQUIRED) -> Any:
        self.unread.discard(key)
        if (value := self._values.get(key, default)) is _REQUIRED:
            raise ValueError(f"it lacks {self.gguf.architecture}.{key}")
        if isinstance(value, list):
            raise ValueError(f"its {self.gguf.architecture}.{key} differs between layers")
        return shortest(value)

    def each(self, key: str, count: int, default: Any = _REQUIRED) -> list[Any]:
        """For each of so many layers."""
        if isinstance(values := self._values.get(key), list):
            self.unread.discard(key)
            return values[:count]
        return [self(key, default)] * count

    def expect(self, key: str, value: Any) -> None:
        if self(key, value) != value:
            raise ValueError(f"its {self.gguf.architecture}.{key} is {self(key)}, and not {value}")

    def has(self, tensor: str) -> bool:
        return f"blk.0.{tensor}" in self.gguf.tensors


def shortest(value: Any) -> Any:
    """A float32 as the decimal that it was made from."""
    return float(f"{value:.7g}") if isinstance(value, float) else value


def read_config(model: str, gguf: Gguf) -> Config:
    if (kind := gguf.metadata.get("general.type", "model")) != "model":
        raise SetupError(f"{model} is a GGUF file of type {kind}, and not a model.")
    if gguf.architecture not in _ARCHITECTURES:
        raise SetupError(
            f"{model} has the GGUF architecture {gguf.architecture}. Supported: "
            f"{', '.join(sorted(_ARCHITECTURES))}. For others, use a safetensors checkpoint."
        )
    keys = _Keys(gguf)
    try:
        config = _ARCHITECTURES[gguf.architecture](keys) | _describe_types(gguf)
    except (ArithmeticError, TypeError, ValueError) as error:
        raise SetupError(f"{model} cannot be served: {error}.") from None
    if keys.unread:
        key = f"{gguf.architecture}.{min(keys.unread)}"
        raise SetupError(f"{model} has {key}: {gguf.metadata[key]!r:.80}, which is not supported.")
    return config


def _describe_types(gguf: Gguf) -> Config:
    matrices = [tensor for tensor in gguf.tensors.values() if len(tensor.shape) > 1]
    if all(tensor.type.block_size == 1 for tensor in matrices):
        largest = max(matrices, key=lambda tensor: len(tensor.span))
        return {"dtype": _DTYPES.get(largest.type.name, "bfloat16")}
    bits = 8 * sum(len(t.span) for t in matrices) / sum(math.prod(t.shape) for t in matrices)
    packing = {"quant_method": "gguf", "bits_per_weight": round(bits, 2)}
    return {"dtype": "bfloat16", "quantization_config": packing}


def _check_sizes(gguf: Gguf) -> None:
    """Memory is set aside by these before any tensor's shape is compared with them."""
    longest_axis = max(max(tensor.shape) for tensor in gguf.tensors.values())
    limits = dict.fromkeys(_SIZES, longest_axis) | {"block_count": len(gguf.tensors)}
    for key, limit in limits.items():
        size = gguf.metadata.get(name := f"{gguf.architecture}.{key}")
        if isinstance(size, int) and not 0 <= size <= limit:
            raise ValueError(f"it is damaged, since {name} is {size}, which fits no tensors in it")


def _like_llama(keys: _Keys, model_type: str, may_be_partial: bool = False) -> Config:
    if (embedding := keys.gguf.tensors.get("token_embd.weight")) is None:
        raise ValueError("it has no weights (token_embd.weight)")
    _check_sizes(keys.gguf)
    hidden_size, num_heads = keys("embedding_length"), keys("attention.head_count")
    head_size = keys("attention.key_length", hidden_size // num_heads)
    keys.expect("attention.value_length", head_size)
    keys.expect("attention.causal", True)
    rope, num_layers = _read_rope(keys), keys("block_count") - keys("nextn_predict_layers", 0)
    # A layer that has no attention has no KV heads.
    if len(kv_heads := set(keys.each("attention.head_count_kv", num_layers, num_heads)) - {0}) != 1:
        raise ValueError(f"its layers have {len(kv_heads)} different numbers of KV heads")
    if may_be_partial:
        rope["partial_rotary_factor"] = keys("rope.dimension_count", head_size) / head_size
    else:
        keys.expect("rope.dimension_count", head_size)
    return {
        "model_type": model_type,
        "vocab_size": embedding.shape[0],
        "hidden_size": hidden_size,
        "intermediate_size": keys(
            "feed_forward_length", 0 if keys.has("ffn_up_exps.weight") else _REQUIRED
        ),
        "num_hidden_layers": num_layers,
        "num_attention_heads": num_heads,
        "num_key_value_heads": kv_heads.pop(),
        "head_dim": head_size,
        "max_position_embeddings": keys("context_length"),
        "rms_norm_eps": keys("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in keys.gguf.tensors,
        "rope_parameters": rope,
        "bos_token_id": None,
        "pad_token_id": None,
    }


def _read_rope(keys: _Keys) -> Config:
    rope = {"rope_type": "default", "rope_theta": keys("rope.freq_base", 10000.0)}
    gguf, length = keys.gguf, keys("context_length")
    original = keys("rope.scaling.original_context_length", length)
    factor = keys("rope.scaling.factor", keys("rope.scale_linear", 0)) or 1
    kind = keys("rope.scaling.type", "linear")
    if names := [name for name in ROPE_TENSORS if name in gguf.tensors]:
        # Llama 3's scaling is stored as a divisor for each frequency, as LongRoPE's is.
        if factor != 1:
            raise ValueError(f"it has both {names[0]} and a RoPE scaling factor")
        return rope | {
            "rope_type": "longrope",
            "short_factor": gguf.read_floats(names[0]),
            "long_factor": gguf.read_floats(names[-1]),
            "original_max_position_embeddings": original if len(names) > 1 else length,
            "attention_factor": keys("rope.scaling.attn_factor", 1.0),
            "factor": length / original if len(names) > 1 else 1.0,
        }
    keys.expect("rope.scaling.attn_factor", 1)
    if kind == "none" or factor == 1:
        return rope
    if kind not in ("linear", "yarn"):
        raise ValueError(f"its RoPE scaling is {kind}")
    rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        rope["original_max_position_embeddings"] = original
        rope["attention_factor"] = keys("rope.scaling.yarn_attn_factor", None)
        rope |= {key: keys(f"rope.scaling.yarn_{key}", None) for key in ("beta_fast", "beta_slow")}
    return {key: value for key, value in rope.items() if value is not None}


def _llama(keys: _Keys) -> Config:
    """Mistral and Mixtral are stored as Llama, with no window."""
    num_experts, top_k = keys("expert_count", 0), keys("expert_used_count", 0)
    if num_experts:
        experts = {"num_local_experts": num_experts, "num_experts_per_tok": top_k}
        return _like_llama(keys, "mixtral") | experts
    return _with_biases(keys, "llama")


def _with_biases(keys: _Keys, model_type: str) -> Config:
    biases = {"attention_bias": keys.has("attn_q.bias"), "mlp_bias": keys.has("ffn_up.bias")}
    return _like_llama(keys, model_type) | biases


def _granite(keys: _Keys) -> Config:
    keys.expect("expert_count", 0)
    keys.expect("expert_used_count", 0)
    keys.expect("rope.scaling.finetuned", True)  # or it has no RoPE
    config = _with_biases(keys, "granite")
    return config | {
        "attention_multiplier": keys("attention.scale", config["head_dim"] ** -0.5),
        "embedding_multiplier": keys("embedding_scale", 1.0),
        "residual_multiplier": keys("residual_scale", 1.0),
        "logits_scaling": keys("logit_scale"),
    }


def _lfm2(keys: _Keys) -> Config:
    config = _like_llama(keys, "lfm2")
    kv_heads = keys.each("attention.head_count_kv", config["num_hidden_layers"])
    return config | {
        "layer_types": ["full_attention" if count else "conv" for count in kv_heads],
        "conv_L_cache": keys("shortconv.l_cache"),
        "norm_eps": config["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
    }


def _qwen3(keys: _Keys, model_type: str = "qwen3") -> Config:
    return _like_llama(keys, model_type) | {"attention_bias": keys.has("attn_q.bias")}


def _qwen3_moe(keys: _Keys) -> Config:
    keys.expect("expert_shared_feed_forward_length", 0)
    return _qwen3(keys, "qwen3_moe") | _qwens_experts(keys) | {"norm_topk_prob": True}


def _qwens_experts(keys: _Keys) -> Config:
    return {
        "num_experts": keys("expert_count"),
        "num_experts_per_tok": keys("expert_used_count"),
        "moe_intermediate_size": keys("expert_feed_forward_length"),
    }


def _qwen35(keys: _Keys, model_type: str = "qwen3_5_text") -> Config:
    config = _like_llama(keys, model_type, may_be_partial=True)
    keys.unread.discard("rope.dimension_sections")  # for text, their positions are equal
    period = keys("full_attention_interval", 4)
    stated = keys.each("attention.recurrent_layers", config["num_hidden_layers"], None)
    are_recurrent = [(i + 1) % period if x is None else x for i, x in enumerate(stated)]
    return config | {
        "layer_types": ["linear_attention" if x else "full_attention" for x in are_recurrent],
        "linear_conv_kernel_dim": keys("ssm.conv_kernel"),
        "linear_key_head_dim": keys("ssm.state_size"),
        "linear_num_key_heads": keys("ssm.group_count"),
        "linear_num_value_heads": keys("ssm.time_step_rank"),
        "linear_value_head_dim": keys("ssm.inner_size") // keys("ssm.time_step_rank"),
    }


def _qwen35_moe(keys: _Keys) -> Config:
    shared = {"shared_expert_intermediate_size": keys("expert_shared_feed_forward_length")}
    return _qwen35(keys, "qwen3_5_moe_text") | _qwens_experts(keys) | shared


def _gemma(keys: _Keys, model_type: str, layers_of_27b: int) -> Config:
    """The scale of the queries is not stored, and only the largest model's is not the usual one."""
    config = _like_llama(keys, model_type)
    scalar = config["head_dim"]
    if config["num_hidden_layers"] == layers_of_27b:
        scalar = config["hidden_size"] // config["num_attention_heads"]
    return config | {"query_pre_attn_scalar": scalar}


def _gemma2(keys: _Keys) -> Config:
    return _gemma(keys, "gemma2", 46) | {
        "sliding_window": keys("attention.sliding_window", 4096),
        "attn_logit_softcapping": keys("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": keys("final_logit_softcapping", 30.0),
    }


def _gemma3(keys: _Keys) -> Config:
    config, window = _gemma(keys, "gemma3_text", 62), keys("attention.sliding_window", 0)
    local = {"rope_type": "default", "rope_theta": keys("rope.freq_base_swa", 10000.0)}
    period = keys("attention.sliding_window_pattern", 6) if window else 1
    layers = range(1, config["num_hidden_layers"] + 1)
    return config | {
        "sliding_window": window or None,
        "layer_types": ["sliding_attention" if n % period else "full_attention" for n in layers],
        "rope_parameters": {
            "full_attention": config["rope_parameters"],
            "sliding_attention": local,
        },
        "final_logit_softcapping": keys("final_logit_softcapping", 0) or None,
    }


def _gpt_oss(keys: _Keys) -> Config:
    """Its clamped SwiGLU and its alternating windows are not stored, and are the defaults."""
    config = _like_llama(keys, "gpt_oss")
    if config["rope_parameters"]["rope_type"] == "yarn":
        config["rope_parameters"]["truncate"] = False  # as in the original
    return config | {
        "sliding_window": keys("attention.sliding_window"),
        "num_local_experts": keys("expert_count"),
        "num_experts_per_tok": keys("expert_used_count"),
        "intermediate_size": keys("expert_feed_forward_length"),
    }


def _phi3(keys: _Keys) -> Config:
    config = _like_llama(keys, "phi3", may_be_partial=True)
    original = keys("rope.scaling.original_context_length", config["max_position_embeddings"])
    window = keys("attention.sliding_window", 0) or None
    return config | {"original_max_position_embeddings": original, "sliding_window": window}


_ARCHITECTURES: dict[str, Callable[[_Keys], Config]] = {
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gpt-oss": _gpt_oss,
    "granite": _granite,
    "lfm2": _lfm2,
    "llama": _llama,
    "phi3": _phi3,
    "qwen2": lambda keys: _like_llama(keys, "qwen2"),
    "qwen3": _qwen3,
    "qwen3moe": _qwen3_moe,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35_moe,
    "smollm3": lambda keys: _with_biases(keys, "smollm3") | {"no_rope_layer_interval": 4},
}
