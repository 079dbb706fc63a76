"""Parsing config.json with transformers, and mapping the result onto a native family."""

import contextlib
import importlib.util
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from ...core.config.settings import WorkerSettings
from ...core.utils.errors import INSTALL_MEDIA_EXTRA, SetupError, first_line
from .checkpoint import PROCESSOR_FILES, Checkpoint
from .config_keys import TrackedConfig
from .decoder_config import DecoderConfig
from .families import FAMILIES
from .hf_config import HfConfig
from .wrappers.rule import family_of, is_native, read_native
from .wrappers.table import WRAPPERS

_UNQUANTIZED = {"BF16", "F16", "F32", "I64"}  # older checkpoints store position ids


class NativeConfig(NamedTuple):
    model_type: str  # a wrapper has that of its text model's family
    dtype_name: str  # the checkpoint's own
    decoder: DecoderConfig


def parse_config(checkpoint: Checkpoint) -> NativeConfig | None:
    """None if the model has no native family."""
    if not is_native((hf := read_config(checkpoint)).model_type):
        return None
    return NativeConfig(family_of(hf), dtype_name_of(hf), decoder_config(checkpoint, hf))


def why_no_images(checkpoint: Checkpoint, settings: WorkerSettings | None = None) -> str:
    """Why a wrapper is served for text alone. It is empty if it is not, or is no wrapper."""
    model_type = str(checkpoint.read_json("config.json").get("model_type"))
    if (wrapper := WRAPPERS.get(model_type)) is None:
        return ""
    if not wrapper.tower:
        return f"only the text model of {model_type} is supported"
    if settings and not settings.media_config.max_images:
        return "media_config.max_images is 0"
    if settings and settings.speculative_config.speculative_model:
        return "speculative_model is set, and a draft model cannot follow images"
    if not any((checkpoint.folder / name).is_file() for name in PROCESSOR_FILES):
        return f"the checkpoint has no {PROCESSOR_FILES[0]}"
    if importlib.util.find_spec("PIL") is None:
        return f"the workers lack Pillow. {INSTALL_MEDIA_EXTRA}"
    if not (dtypes := set(_stored_dtypes(checkpoint, wrapper.stored_tower))):
        return "the checkpoint has no weights for one"
    return "" if dtypes <= _UNQUANTIZED else "the tower's weights are quantized"


def _stored_dtypes(checkpoint: Checkpoint, prefixes: tuple[str, ...]) -> Iterator[str]:
    for path in checkpoint.weight_files():
        # The loader says what is wrong with a file.
        with contextlib.suppress(OSError, SafetensorError), safe_open(path, "numpy") as file:
            names = (name for name in list(file.keys()) if name.startswith(prefixes))
            yield from (file.get_slice(name).get_dtype() for name in names)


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
    if not is_native(hf.model_type):
        raise SetupError(f"{checkpoint.name} is of no native family: it is {hf.model_type}.")
    packing = checkpoint.packing()
    try:
        keys = TrackedConfig(hf)
        config = replace(read_native(keys), packing=packing)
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
