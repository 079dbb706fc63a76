"""Refusing a model by its config.json alone, before any weights are downloaded."""

from typing import Any

from ...core.utils.errors import SetupError
from .families import FAMILIES
from .packing import read_packing
from .wrappers.rule import check_wrapper, is_native

_CAUSAL_ENDINGS = ("ForCausalLM", "LMHeadModel")
_NATIVE_ENDINGS = (
    "ForCausalLM",
    "GPT2LMHeadModel",
    "ForConditionalGeneration",
    "T5WithLMHeadModel",
    "NemotronH_Omni_Reasoning_V3",
    "Qwen3Model",  # as sentence-transformers saves Qwen3-Embedding
)
_LAYER_LISTS = ("layer_types", "layers_block_type", "block_types")
_STATEFUL_LAYERS = {
    *("conv", "hybrid", "hybrid_sliding", "linear_attention", "mamba", "recurrent"),
    # These keep an index or summaries, but may attend like any other in a trial as short as ours.
    *("indexed_attention", "compressed_sparse_attention", "heavily_compressed_attention"),
}


def cannot_run(model: str, reason: str) -> SetupError:
    return SetupError(
        f"{model} has no native family, and cannot run through transformers: {reason}."
    )


def check_supported(model: str, config_json: dict[str, Any]) -> None:
    """A model of no native family that passes is still tried out when it is loaded."""
    model_type = str(config_json.get("model_type"))
    architecture = str((config_json.get("architectures") or [""])[0])
    check_wrapper(model, config_json)
    family, is_ours = FAMILIES.get(model_type), is_native(model_type)
    if not is_ours and config_json.get("is_encoder_decoder"):
        raise cannot_run(model, "it is an encoder-decoder, of which T5 and Whisper are served")
    if architecture and not architecture.endswith(_NATIVE_ENDINGS if is_ours else _CAUSAL_ENDINGS):
        if not is_ours and isinstance(text := config_json.get("text_config"), dict):
            inner = text.get("model_type")
            raise cannot_run(
                model, f"its text model is inside a wrapper, and is not native ({inner})"
            )
        raise SetupError(
            f"{model} has an unsupported architecture, {architecture}. "
            "Only causal language models are served."
        )
    if not is_ours:
        _check_transformers_backend(model, model_type, config_json)
    elif read_packing(model, config_json) and family and not family.can_be_quantized:
        raise SetupError(
            f"{model} is quantized (quantization_config), which {family.name} cannot be."
        )


def _check_transformers_backend(model: str, model_type: str, config_json: dict[str, Any]) -> None:
    from transformers.models.auto.auto_mappings import CONFIG_MAPPING_NAMES  # it takes a second

    if config_json.get("quantization_config"):
        raise cannot_run(model, "it is quantized (quantization_config)")
    check_layer_types(model, config_json)
    if model_type not in CONFIG_MAPPING_NAMES:
        reason = f"the installed transformers does not know its model_type, {model_type}"
        if config_json.get("auto_map"):
            reason += ", and a checkpoint's own code (auto_map) is never run"
        raise cannot_run(model, reason)


def check_layer_types(model: str, config: dict[str, Any]) -> None:
    for key in _LAYER_LISTS:
        kinds = config.get(key)
        if isinstance(kinds, list) and (found := _STATEFUL_LAYERS.intersection(map(str, kinds))):
            raise cannot_run(model, f"its {min(found)} layers keep state other than KV")
