"""The one rule that maps any wrapper onto the family of its text model."""

from dataclasses import replace
from typing import Any

from ....core.utils.errors import SetupError
from ..decoder_config import DecoderConfig
from ..families import FAMILIES
from ..hf_config import HfConfig
from .table import WHY_REFUSED, WRAPPERS, Prefixes

_PLAIN_HEAD = {"logit_scale": 1.0, "logit_soft_cap": 0.0}
# Text models that only wrappers have: the family of each, and the keys that its code has fixed.
_ALIASES: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen2_vl_text": ("qwen2", {}),
    "qwen2_5_vl_text": ("qwen2", {}),
    "qwen3_vl_text": ("qwen3", {"sliding_window": None, "layer_types": None}),
    "qwen3_vl_moe_text": ("qwen3_moe", {"norm_topk_prob": True, "layer_types": None}),
}


def is_native(model_type: object) -> bool:
    """A wrapper counts, since it is refused if its text model has no family."""
    return model_type in FAMILIES or model_type in WRAPPERS


def check_wrapper(model: str, config_json: dict[str, Any]) -> None:
    """Refuse a wrapper unless both it and its text model are served, or neither is."""
    own, text = str(config_json.get("model_type")), config_json.get("text_config")
    if not isinstance(text, dict) or (inner := str(text.get("model_type", own))) == own:
        return
    if own in WRAPPERS:
        _family_for(own, inner)
    elif own not in FAMILIES and (inner in FAMILIES or inner in _ALIASES):
        cause = WHY_REFUSED.get(own, "it is not known to leave that model's arithmetic unchanged")
        raise SetupError(f"{model} wraps a {inner} in {own}, which is not supported: {cause}.")


def family_of(hf: HfConfig) -> str:
    """The key of `FAMILIES` for a native config, or for the text model that it wraps."""
    if hf.model_type not in WRAPPERS:
        return hf.model_type
    return _family_for(hf.model_type, hf.text_config.model_type)


def read_native(hf: HfConfig) -> DecoderConfig:
    """A wrapper's config has what its images need, until `without_images`."""
    family = FAMILIES[family_of(hf)]
    if (wrapper := WRAPPERS.get(hf.model_type)) is None:
        return family.read_config(hf)
    _, fixed = _ALIASES.get(hf.text_config.model_type, ("", {}))
    text = family.read_config(_WithKeys(hf.text_config, fixed))
    if text.cross is not None:
        raise SetupError(f"The model's text_config is an encoder-decoder, {family_of(hf)}.")
    is_tied = getattr(hf, "tie_word_embeddings", False)
    if wrapper.has_own_head:
        plain = {key: x for key, x in _PLAIN_HEAD.items() if key not in wrapper.head_fields}
        text = replace(text, ties_embeddings=is_tied, **plain)
    blanked = (getattr(hf, key) for key in wrapper.blanked_keys)
    text = replace(
        text,
        names=replace(text.names, prefixes=_compose(wrapper.prefixes, text.names.prefixes)),
        encoder_weights=wrapper.tower,
        blanked_ids=tuple(each for each in blanked if each is not None),
    )
    return wrapper.read_images(hf, text)


def _family_for(wrapper: str, text_type: str) -> str:
    if (name := _ALIASES.get(text_type, (text_type,))[0]) not in FAMILIES:
        raise SetupError(f"The text_config of this {wrapper} is a {name}, of no native family.")
    return name


class _WithKeys:
    def __init__(self, hf: HfConfig, fixed: dict[str, Any]) -> None:
        self._hf, self._fixed = hf, fixed

    def __getattr__(self, key: str) -> Any:
        return self._fixed[key] if key in self._fixed else getattr(self._hf, key)


def _compose(outer: Prefixes, inner: Prefixes) -> Prefixes:
    """Prefixes that have the effect of the wrapper's, and then of the family's."""
    inner = tuple(pair for pair in inner if pair not in outer)
    both = [
        (stored + theirs.removeprefix(unwrapped), ours)
        for stored, unwrapped in outer
        for theirs, ours in inner
        if theirs.startswith(unwrapped)
    ]
    return (*both, *outer, *inner)
