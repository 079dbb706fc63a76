"""Every key of adapter_config.json is followed, known not to matter, or refused by name."""

import re
from typing import Any

Options = dict[str, Any]

_FOLLOWED = re.compile(
    r"""
      peft_type | base_model_name_or_path | r | lora_alpha | (rank|alpha)_pattern | use_rslora
    | (target|exclude)_modules | layers_(to_transform|pattern) | init_lora_weights
    # What these do shows in the tensors.
    | bias | modules_to_save | ensure_weight_tying | (target_)?modules_to_tie | num_virtual_tokens
    """,
    re.VERBOSE,
)
_NO_EFFECT_ON_LOGITS = re.compile(
    r"""
    # Where it came from, and how PEFT runs it
      _.* | auto_mapping | peft_version | revision | task_type | inference_mode | runtime_config
    | fan_in_fan_out | megatron_(config|core) | qalora_group_size | merge_weights | unsloth_.*
    # How it was started and trained
    | lora_(dropout|dtype) | lorap_.* | (astra|corda|eva|loftq|lora_ga|velora)_config
    | prompt_tuning_init(_text)? | tokenizer_(name_or_path|kwargs) | encoder_.*
    # The base model's sizes
    | token_dim | num_(attention_heads|layers|transformer_submodules)
    """,
    re.VERBOSE,
)
# The values of init_lora_weights that leave the base model unchanged
_PLAIN_INITS = ("true", "false", "none", "eva", "gaussian", "mica", "nora", "orthogonal")


def check_options(options: Options) -> None:
    """Raises a `ValueError`. Each release of PEFT adds variants, so an unknown key counts too."""
    for key, value in options.items():
        is_set = bool(value) or (value == {} and key.endswith("_config"))
        if is_set and not (_FOLLOWED.fullmatch(key) or _NO_EFFECT_ON_LOGITS.fullmatch(key)):
            raise ValueError(f"it has {key:.200}, which is not supported")
    if (start := str(options.get("init_lora_weights")).lower()) not in _PLAIN_INITS:
        hint = "Save it with path_initial_model_for_weight_conversion"
        raise ValueError(f"its init_lora_weights, {start:.40}, changes the base model too. {hint}")


def option_for(module: str, options: Options, name: str, by_pattern: str) -> Any:
    """The value of the first pattern that matches the end of the module's name, if one does."""
    exceptions = dict(options.get(by_pattern) or {}).items()
    matches = (value for key, value in exceptions if re.fullmatch(rf"(.*\.)?({key})", module))
    value = next(matches, options.get(name, 8))  # which is PEFT's default for both
    if not isinstance(value, int | float) or not abs(value) < 1e30:
        raise ValueError(f"its {name} is {value!r:.40}, and must be a number")
    return value


def key_that_leaves_out(module: str, layer: int | None, options: Options) -> str | None:
    """PEFT drops the stored matrices of a module that the config does not choose."""
    if _names(options.get("exclude_modules") or [], module):
        return "exclude_modules"
    saved_whole = options.get("modules_to_save") or ()
    if any(re.search(rf"(^|\.){each}($|\.)", module) for each in saved_whole):
        return "modules_to_save"
    if (targets := options.get("target_modules")) in (None, "all-linear"):
        return None
    if not _names(targets, module):
        return "target_modules"
    layers = options.get("layers_to_transform")
    if layers in (None, []) or isinstance(targets, str) or module in targets:
        return None
    if layer not in ([layers] if isinstance(layers, int) else layers):
        return "layers_to_transform"
    lists = options.get("layers_pattern") or r"\w+"
    pattern = lists if isinstance(lists, str) else "|".join(lists)
    return None if re.search(rf"(^|\.)({pattern})\.\d+\.", module) else "layers_pattern"


def _names(choice: Any, module: str) -> bool:
    """A choice is a pattern, or a list of the ways that a name may end."""
    if isinstance(choice, str):
        return bool(re.fullmatch(choice, module))
    return any(f".{module}".endswith(f".{ending}") for ending in choice)
