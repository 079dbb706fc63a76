"""The supported families. Each maps its transformers config onto a `DecoderConfig`."""

from collections.abc import Callable
from typing import Any

from ..core.errors import SetupError
from .config import DecoderConfig, Llama3RopeScaling

HfConfig = Any  # transformers' config classes have no common set of typed fields


def _llama(hf: HfConfig) -> DecoderConfig:
    bias = hf.attention_bias
    return _decoder(hf, has_qkv_bias=bias, has_output_bias=bias, has_mlp_bias=hf.mlp_bias)


def _mistral(hf: HfConfig) -> DecoderConfig:
    return _decoder(hf)


def _qwen2(hf: HfConfig) -> DecoderConfig:
    return _decoder(hf, has_qkv_bias=True)


def _qwen3(hf: HfConfig) -> DecoderConfig:
    bias = hf.attention_bias
    return _decoder(hf, has_qkv_bias=bias, has_output_bias=bias, has_head_norm=True)


FAMILIES: dict[str, Callable[[HfConfig], DecoderConfig]] = {
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
}


def check_supported(model: str, config_json: dict[str, Any]) -> None:
    """Refuse what config.json alone rules out, before any weights are downloaded."""
    model_type = str(config_json.get("model_type"))
    architecture = str((config_json.get("architectures") or [""])[0])
    if model_type not in FAMILIES or (architecture and not architecture.endswith("ForCausalLM")):
        raise SetupError(
            f"{model} has an unsupported architecture, {architecture or model_type}. "
            f"Supported: causal language models whose model_type is one of {', '.join(FAMILIES)}."
        )
    if config_json.get("quantization_config"):
        raise SetupError(f"{model} is quantized (quantization_config), which is not supported yet.")


def _decoder(hf: HfConfig, **parts: bool) -> DecoderConfig:
    if hf.hidden_act != "silu":
        raise SetupError(f"The model's hidden_act is {hf.hidden_act}; only silu is supported.")
    window = getattr(hf, "sliding_window", None)
    layer_types = getattr(hf, "layer_types", None) or ["sliding_attention"]
    if window and window < hf.max_position_embeddings and "sliding_attention" in layer_types:
        raise SetupError(f"The model has a sliding_window of {window}, which is not supported yet.")
    return DecoderConfig(
        vocab_size=hf.vocab_size,
        hidden_size=hf.hidden_size,
        intermediate_size=hf.intermediate_size,
        num_layers=hf.num_hidden_layers,
        num_heads=hf.num_attention_heads,
        num_kv_heads=hf.num_key_value_heads,
        head_size=getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads,
        max_positions=hf.max_position_embeddings,
        norm_eps=hf.rms_norm_eps,
        rope_theta=float(hf.rope_parameters["rope_theta"]),
        rope_scaling=_rope_scaling(hf.rope_parameters),
        ties_embeddings=hf.tie_word_embeddings,
        **parts,
    )


def _rope_scaling(rope: dict[str, Any]) -> Llama3RopeScaling | None:
    kind = rope.get("rope_type", "default")
    if kind == "default":
        return None
    if kind != "llama3":
        raise SetupError(f"The model's rope scaling is {kind}; only llama3 is supported so far.")
    return Llama3RopeScaling(
        factor=rope["factor"],
        low_freq_factor=rope["low_freq_factor"],
        high_freq_factor=rope["high_freq_factor"],
        original_max_positions=rope["original_max_position_embeddings"],
    )
