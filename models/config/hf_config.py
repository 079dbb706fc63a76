"""What a model family is, and readers for the keys that most of transformers' configs share."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from ...core.utils.errors import SetupError
from .decoder_config import Activation, DecoderConfig, Rope

HfConfig = Any  # transformers' config classes have no common set of typed fields

_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "longrope", "llama3", "proportional")
_UNREACHED_STEP = 1e9  # JSON has no infinity, so some configs have a large number for it
_ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "gelu_tanh"),
    "gelu": "gelu",
    "relu": "relu",
    "relu2": "relu2",
}
_OPTIONAL_FIELDS = {  # and their keys, which a family that gives the field may lack
    "intermediate_size": "intermediate_size",
    "norm_eps": "rms_norm_eps",
    "num_kv_heads": "num_key_value_heads",
}


class Family(NamedTuple):
    """How the native decoder serves one `model_type`."""

    read_config: Callable[[HfConfig], DecoderConfig]
    name: str = "its family"  # for messages about the next two
    can_be_quantized: bool = True  # whether it takes a checkpoint that was published quantized
    overflows_float16: bool = False  # whether its activations do
    unused_keys: tuple[str, ...] = ()  # config keys that change nothing in transformers either
    per_layer_keys: tuple[str, ...] = ()  # config keys that it reads from per_layer_config
    known_as: str = ""  # the model_type that transformers has for it, if it lacks this one


def like_llama(hf: HfConfig, **differences: Any) -> DecoderConfig:
    """A config from the keys that Llama has. `differences` are fields of `DecoderConfig`."""
    if "rope" not in differences:
        differences["rope"] = read_rope(hf, hf.rope_parameters)
    if "activation" not in differences:
        differences["activation"] = read_activation(hf, "hidden_act")
    if "head_size" not in differences:
        stated = getattr(hf, "head_dim", None)
        differences["head_size"] = stated or hf.hidden_size // hf.num_attention_heads
    for field, key in _OPTIONAL_FIELDS.items():
        if field not in differences:
            differences[field] = getattr(hf, key)
    shared: dict[str, Any] = {
        "vocab_size": hf.vocab_size,
        "hidden_size": hf.hidden_size,
        "num_layers": hf.num_hidden_layers,
        "num_heads": hf.num_attention_heads,
        "max_positions": hf.max_position_embeddings,
        "ties_embeddings": getattr(hf, "tie_word_embeddings", False),
    }
    return DecoderConfig(**shared | differences)


def expect(hf: HfConfig, key: str, *allowed: Any) -> Any:
    """The key's value, which must be among `allowed`. The first of those is its default."""
    if (value := getattr(hf, key, None)) is None:
        return allowed[0]
    if value not in allowed:
        supported = ", ".join(map(str, allowed))
        raise SetupError(f"The model's {key} is {value}. Supported in its family: {supported}.")
    return value


def read_biases(hf: HfConfig) -> dict[str, Any]:
    return {"has_qkv_bias": hf.attention_bias, "has_output_bias": hf.attention_bias}


def read_activation(hf: HfConfig, key: str) -> Activation:
    return _ACTIVATIONS[expect(hf, key, *_ACTIVATIONS)]


def read_windows(hf: HfConfig, may_differ: bool = True) -> tuple[int, ...]:
    """Each layer's window size. With no layer_types, every layer has the sliding_window."""
    sizes = {"full_attention": 0, "sliding_attention": hf.sliding_window or 0}
    kinds = getattr(hf, "layer_types", None) or ["sliding_attention"]
    _check_layer_types(kinds, sizes)
    windows = tuple(sizes[kind] for kind in kinds)
    if not may_differ and set(windows) != {sizes["sliding_attention"]}:
        raise SetupError("The model has layer_types, but its family has one window for all layers.")
    return windows if any(windows) else ()


def read_layers(hf: HfConfig, *other_kinds: str) -> dict[str, tuple[int, ...]]:
    """The layers of each kind in layer_types, which may have these and full_attention."""
    kinds, known = hf.layer_types, ("full_attention", *other_kinds)
    _check_layer_types(kinds, known)
    return {kind: tuple(i for i, own in enumerate(kinds) if own == kind) for kind in known}


def read_layers_without_rope(hf: HfConfig) -> tuple[int, ...]:
    """Despite its name, no_rope_layers has a 1 for each layer that has RoPE."""
    if len(flags := hf.no_rope_layers) < hf.num_hidden_layers:
        raise ValueError(f"its no_rope_layers has {len(flags)} entries, and not one for a layer.")
    return tuple(index for index in range(hf.num_hidden_layers) if not flags[index])


def values_per_head(hf: HfConfig, values_key: str, heads_key: str) -> int:
    num_values, num_heads = getattr(hf, values_key), getattr(hf, heads_key)
    if num_heads < 1 or num_values % num_heads:
        raise ValueError(f"{heads_key} is {num_heads}, and {values_key} is no multiple of that.")
    return num_values // num_heads


def check_step_limit(hf: HfConfig) -> None:
    """transformers clamps Mamba-2's steps in a prompt and not after it, so no limit can match."""
    lowest, highest = limit = tuple(hf.time_step_limit)
    if lowest > 0 or highest < _UNREACHED_STEP:
        raise SetupError(f"The model's time_step_limit is {limit}. Only (0, inf) is supported.")


def read_rope(hf: HfConfig, given: dict[str, Any], may_be_partial: bool = False) -> Rope:
    if (kind := given.get("rope_type", "default")) not in _ROPE_TYPES:
        raise SetupError(f"The model's rope_type is {kind}. Supported: {', '.join(_ROPE_TYPES)}.")
    is_partial = may_be_partial or kind == "proportional"
    fraction = float(given.get("partial_rotary_factor", 1)) if is_partial else 1.0
    rope = Rope(float(given["rope_theta"]), fraction, kind)
    if kind == "default":
        return rope
    if not is_partial and (stated := given.get("partial_rotary_factor")) not in (None, 1):
        raise SetupError(f"The model's partial_rotary_factor is {stated}. Its family has only 1.")
    original = longest = hf.max_position_embeddings
    if kind in ("llama3", "longrope", "yarn"):
        original = given["original_max_position_embeddings"]
    factor = float(given.get("factor") or longest / original)
    rope = replace(rope, factor=factor, original_positions=original)
    if kind == "llama3":
        return replace(rope, blended_turns=(given["low_freq_factor"], given["high_freq_factor"]))
    if kind == "yarn":
        if given.get("truncate", True) != hf.rope_parameters.get("truncate", True):
            raise SetupError("The model has truncate for a kind of layer: transformers ignores it.")
        return _with_yarn(rope, given)
    if kind == "longrope":
        magnitude = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
        return replace(
            rope,
            magnitude=given.get("attention_factor") or magnitude,
            short_factors=tuple(given["short_factor"]),
            long_factors=tuple(given["long_factor"]),
        )
    return rope


def read_ropes(hf: HfConfig) -> dict[str, Rope]:
    """`rope` and `local_rope`, for a config that has parameters for each kind of layer."""
    kinds = {"rope": "full_attention", "local_rope": "sliding_attention"}
    return {field: read_rope(hf, hf.rope_parameters[kind]) for field, kind in kinds.items()}


def yarn_magnitude(factor: float, strength: float = 1.0) -> float:
    """Attention spreads over more keys once positions are stretched, and this sharpens it."""
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _check_layer_types(kinds: Iterable[str], known: Iterable[str]) -> None:
    if unknown := set(kinds) - set(known):
        raise SetupError(f"The model's layer_types has {min(unknown)}, which is not supported.")


def _with_yarn(rope: Rope, given: dict[str, Any]) -> Rope:
    magnitude = yarn_magnitude(rope.factor)
    if (turned := given.get("mscale")) and (whole := given.get("mscale_all_dim")):
        magnitude = yarn_magnitude(rope.factor, turned) / yarn_magnitude(rope.factor, whole)
    return replace(
        rope,
        magnitude=given.get("attention_factor") or magnitude,
        blended_turns=(given.get("beta_slow") or 1, given.get("beta_fast") or 32),
        rounds_blend=given.get("truncate", True),
    )
