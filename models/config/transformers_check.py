"""What config.json alone says against running a model on transformers' code. Imports no torch."""

from typing import Any

from ...core.utils.errors import SetupError

_CAUSAL_ENDINGS = ("ForCausalLM", "LMHeadModel")
_LAYER_LISTS = ("layer_types", "layers_block_type", "block_types")
_STATEFUL_LAYERS = {
    *("conv", "hybrid", "hybrid_sliding", "linear_attention", "mamba", "recurrent"),
    # These keep an index or summaries, but may attend like any other in a trial as short as ours.
    *("indexed_attention", "compressed_sparse_attention", "heavily_compressed_attention"),
}


def does_not_fit(model: str, reason: str) -> SetupError:
    return SetupError(
        f"{model} has no native family, and cannot run through transformers: {reason}."
    )


def check_hostable(model: str, config_json: dict[str, Any]) -> None:
    """This only spares a download. What passes is still tried out when it is loaded."""
    model_type = str(config_json.get("model_type"))
    architecture = str((config_json.get("architectures") or [""])[0])
    if config_json.get("is_encoder_decoder"):
        raise does_not_fit(model, "it is an encoder-decoder, of which T5 and Whisper are served")
    if architecture and not architecture.endswith(_CAUSAL_ENDINGS):
        raise SetupError(
            f"{model} has an unsupported architecture, {architecture}. "
            "Only causal language models are served."
        )
    if config_json.get("quantization_config"):
        raise does_not_fit(model, "it is quantized (quantization_config)")
    check_layer_types(model, config_json)
    if not _is_known(model_type):
        reason = f"the installed transformers does not know its model_type, {model_type}"
        if config_json.get("auto_map"):
            reason += ", and a checkpoint's own code (auto_map) is never run"
        raise does_not_fit(model, reason)


def check_layer_types(model: str, config: dict[str, Any]) -> None:
    for key in _LAYER_LISTS:
        kinds = config.get(key)
        if isinstance(kinds, list) and (found := _STATEFUL_LAYERS.intersection(map(str, kinds))):
            raise does_not_fit(model, f"its {min(found)} layers keep state other than KV")


def _is_known(model_type: str) -> bool:
    from transformers.models.auto.auto_mappings import CONFIG_MAPPING_NAMES  # it takes a second

    return model_type in CONFIG_MAPPING_NAMES
