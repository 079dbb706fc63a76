"""Parsing config.json with transformers, and mapping the result onto a native family."""

from dataclasses import replace
from typing import NamedTuple

from ...core.utils.errors import SetupError, first_line
from .checkpoint import Checkpoint
from .config_keys import TrackedConfig
from .decoder_config import DecoderConfig
from .families import FAMILIES
from .hf_config import HfConfig


class NativeConfig(NamedTuple):
    model_type: str
    dtype_name: str  # the checkpoint's own
    decoder: DecoderConfig


def parse_config(checkpoint: Checkpoint) -> NativeConfig | None:
    """None if the model has no native family."""
    if (hf := read_config(checkpoint)).model_type not in FAMILIES:
        return None
    return NativeConfig(hf.model_type, dtype_name_of(hf), decoder_config(checkpoint, hf))


def dtype_name_of(hf: HfConfig) -> str:
    """A multimodal checkpoint may name it only for its text model."""
    return str(hf.dtype or hf.get_text_config().dtype).removeprefix("torch.")


def read_config(checkpoint: Checkpoint) -> HfConfig:
    from transformers import AutoConfig  # it takes a second

    keys = checkpoint.read_json("config.json")
    family = FAMILIES.get(str(keys.get("model_type")))
    try:
        if family and family.known_as:
            return AutoConfig.for_model(**keys | {"model_type": family.known_as})
        return AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
    except Exception as error:  # transformers has no one type for a bad config
        problem = " ".join(str(error).split()) or first_line(error)
        raise SetupError(f"config.json of {checkpoint.name} is not valid: {problem}") from None


def decoder_config(checkpoint: Checkpoint, hf: HfConfig) -> DecoderConfig:
    if hf.model_type not in FAMILIES:
        raise SetupError(f"{checkpoint.name} is of no native family: it is {hf.model_type}.")
    packing = checkpoint.packing()
    try:
        keys = TrackedConfig(hf)
        config = replace(FAMILIES[hf.model_type].read_config(keys), packing=packing)
        config.check()
    except (ArithmeticError, KeyError, TypeError, ValueError) as error:
        raise SetupError(f"config.json of {checkpoint.name} is not valid: {error}") from None
    if unsupported := keys.unsupported():
        key = min(unsupported)
        raise SetupError(
            f"config.json of {checkpoint.name} has {key}: {unsupported[key]!r:.80}, which is not "
            f"supported for {hf.model_type}."
        )
    return config
