"""Every key of a native family's config is followed, known not to matter, or refused by name.

A key is followed if the family's mapping reads it. One that transformers never looks for cannot
change its answer, and published configs have many of those.
"""

import dataclasses
import functools
import importlib.resources
import re
from typing import Any

from ...core.utils.errors import SetupError
from .families import FAMILIES
from .hf_config import HfConfig
from .wrappers.table import WRAPPERS

_NO_EFFECT_ON_LOGITS = re.compile(
    r"""
    # How a model is started and trained
      .*drop(out)?(_rate)? | init_std | initializer_(range|factor) | pretraining_tp
    | gradient_checkpointing | router_(aux_loss_coef|jitter_noise) | apply_spec_augment | mask_.*
    # Other heads and tasks
    | id2label | label2id | problem_type | summary_.* | classifier_.* | use_weighted_layer_sum
    | median_filter_width | num_(mtp|nextn_predict)_layers
    # How transformers runs it, and what else it returns
    | _.* | transformers_version | use_cache | return_dict | output_.* | chunk_size_feed_forward
    | reorder_and_upcast_attn | (compile|distributed)_config | (pad|bos|sep)_token_id
    """,
    re.VERBOSE,
)
_FOLLOWED_ELSEWHERE = re.compile(
    r"""
    # By the loader, the sampler or an encoder
      architectures | dtype | quantization_config | (eos|decoder_start)_token_id
    | (begin_)?suppress_tokens | encoder_.* | num_mel_bins
    # By the config's class, which turns them into other keys
    | use_sliding_window | max_window_layers | feed_forward_proj | original_max_position_embeddings
    """,
    re.VERBOSE,
)
# Shared code looks for them in any config, but no forward pass does unless its family's code too.
_ONLY_IF_DECLARED = {"head_dim", "layer_types", "sliding_window"}
_NEUTRAL = {"is_causal": True}
_SHARED_CODE = ("cache_utils", "masking_utils", "modeling_utils", "utils/generic")
_LOOK_UP = re.compile(r'attr\(\s*(?:self\.)?\w*config,\s*"(\w+)"')


class TrackedConfig:
    """Wraps a config, and notes which of its keys are read."""

    def __init__(self, hf: HfConfig) -> None:
        family = FAMILIES.get(hf.model_type)
        self._hf, self._read = hf, set(family.per_layer_keys if family else ())
        if getattr(hf, "is_heterogeneous", False):
            skips = {"skip" for layer in hf.per_layer_config if layer.skip}
            if others := (hf.per_layer_attributes | skips) - self._read:
                raise SetupError(
                    f"The model's per_layer_config has {min(others)}, in which its family's "
                    "layers cannot differ."
                )
        self._text = TrackedConfig(hf.text_config) if hasattr(hf, "text_config") else None

    def __getattr__(self, key: str) -> Any:
        self._read.add(self._hf.attribute_map.get(key, key))
        return self._text if key == "text_config" else getattr(self._hf, key)

    def unsupported(self, path: str = "") -> dict[str, Any]:
        """The keys that were not read, though they may change what transformers computes."""
        hf = self._hf
        declared = {hf.attribute_map.get(f.name, f.name): f.default for f in dataclasses.fields(hf)}
        if hf.model_type in WRAPPERS:  # the rule reads those that are not for its towers
            declared = {}
        defaults = _optional_keys(hf) | declared
        family = FAMILIES.get(hf.model_type)
        spared = self._read.union(family.unused_keys if family else ())
        found = {
            path + key: value
            for key, value in vars(hf).items()
            if key in defaults and key not in spared and value not in (None, defaults[key])
            if not (_NO_EFFECT_ON_LOGITS.fullmatch(key) or _FOLLOWED_ELSEWHERE.fullmatch(key))
        }
        return found | (self._text.unsupported("text_config.") if self._text else {})


def _optional_keys(hf: HfConfig) -> dict[str, Any]:
    """The keys that no config class declares, but that the installed transformers looks for."""
    keys = set[str]().union(*map(_looked_up_in, _SHARED_CODE)) - _ONLY_IF_DECLARED
    if not hasattr(hf, "text_config"):  # or that file's look-ups are in the text model's config
        module = type(hf).__module__.removeprefix("transformers.").replace(".", "/")
        keys |= _looked_up_in(module.replace("configuration_", "modeling_"))
    return {key: _NEUTRAL.get(key) for key in keys}


@functools.cache
def _looked_up_in(module: str) -> set[str]:
    source = importlib.resources.files("transformers").joinpath(f"{module}.py")
    return set(_LOOK_UP.findall(source.read_text("utf-8")))
