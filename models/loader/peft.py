"""Reading a LoRA or a tuned prompt, as PEFT saves them."""

import contextlib
import functools
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from splitserve.v1.adapters_pb2 import (
    LORA_MODULE_EMBEDDING,
    AdapterWeights,
    LoraTarget,
    LowRankUpdate,
)
from splitserve.v1.tensor_pb2 import Tensor as TensorMessage

from ...core.adapters.adapter import split_update
from ...core.config.server import LoraConfig
from ...core.utils.errors import SetupError, first_line
from ..config.checkpoint import Checkpoint, find_files
from ..config.decoder_config import DecoderConfig
from ..config.hub import Repo
from ..config.wrappers.table import WRAPPERS, is_text_weight
from ..weights.lora import lora_targets, vocabulary_targets
from ..weights.reader import STORED_DTYPES, Weights
from .load import open_weights
from .peft_options import Options, check_options, key_that_leaves_out, option_for

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_PROMPT = "prompt_embeddings"
_PROMPT_TYPES = ("PROMPT_TUNING", "P_TUNING")
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_MATRIX = re.compile(r"\.lora_([AB]\.weight|embedding_[AB])$")
_ROWS_AT_ONCE = 1024


class SavedAdapter(NamedTuple):
    weights: AdapterWeights
    changed_ns: int


def read_adapter(
    path: str,
    bases: Sequence[Checkpoint],
    config: DecoderConfig,
    settings: LoraConfig,
    is_served: bool = False,
) -> SavedAdapter:
    """Read from a folder or a Hugging Face name. Raises a `SetupError` unless it fits a base.

    An adapter that `is_served` already is not compared with the bases: that was done when it was
    loaded, with the weights that the fleet had at the time.
    """
    download_dir = bases[-1].download_dir if bases else None
    folder = find_files(Repo(path, download_dir=download_dir), [_CONFIG, _WEIGHTS], "adapter")
    options = Checkpoint(path, folder).read_json(_CONFIG)
    if not (file := folder / _WEIGHTS).is_file():
        raise SetupError(f"{path} has no {_WEIGHTS}. Only safetensors weights are loaded.")
    try:
        if not (settings.allow_other_base or is_served):
            bases = _named_bases(options.get("base_model_name_or_path"), bases)
        if (kind := options.get("peft_type") or "LORA") not in ("LORA", *_PROMPT_TYPES):
            raise ValueError(f"its peft_type is {kind!r:.40}, not LORA, PROMPT_TUNING or P_TUNING")
        check_options(options)
        stored = load_file(file)  # these tensors map the file
        for base in bases[:-1]:
            with contextlib.suppress(SetupError, ValueError):
                tensors = _own_tensors(stored, base, config, is_served)
                break
        else:
            tensors = _own_tensors(stored, bases[-1], config, is_served)
        if sum(tensor.nbytes for tensor in tensors.values()) > settings.host_cache_size:
            raise ValueError(f"it is over lora_config.host_cache_size ({settings.host_cache_size})")
        if kind == "LORA":
            weights = AdapterWeights(updates=_read_lora(options, tensors, config))
        else:
            weights = AdapterWeights(prompt_embeddings=_read_prompt(options, tensors, config))
        changed_ns = max((folder / name).stat().st_mtime_ns for name in (_CONFIG, _WEIGHTS))
    except (OSError, SafetensorError, TypeError, ValueError, re.error) as error:
        problem = first_line(error).rstrip(".")
        raise SetupError(f"Cannot use the adapter {path}: {problem}.") from None
    return SavedAdapter(weights, max(0, changed_ns))


def _named_bases(named: object, bases: Sequence[Checkpoint]) -> list[Checkpoint]:
    """The bases that `base_model_name_or_path` may mean. Raises a `ValueError` if there is none."""
    if found := [base for base in bases if _may_name(named, base)]:
        return found
    raise ValueError(
        f"it is for another base model, {named:.200}, not {bases[-1].name}. "
        "To use it all the same, set lora_config.allow_other_base"
    )


def _may_name(named: object, base: Checkpoint) -> bool:
    """A folder's name says little, so where one is involved only its weights can tell.

    A GGUF file has neither the name nor the bytes of the model that it was made from.
    """
    if not isinstance(named, str) or not named or named == base.name or base.gguf_files:
        return True
    theirs = Checkpoint(named, Path(named).expanduser())
    if all(file.is_file() for file in theirs.weight_files()):
        return theirs.sample() == base.sample()
    are_hub_names = _HUB_NAME.fullmatch(named) and not Path(base.name).expanduser().is_dir()
    return not are_hub_names or Path(named).name.lower() == Path(base.name).name.lower()


def _own_tensors(
    tensors: dict[str, Tensor], base: Checkpoint, config: DecoderConfig, is_served: bool
) -> dict[str, Tensor]:
    """Drop the tensors of towers that change no answer, and PEFT's copies of the base."""
    stored, own = functools.cache(lambda: open_weights(base, config)), {}
    head, embedding = (f"{name}.weight" for name in (config.names.head, config.names.embedding))
    is_wrapper = base.read_json("config.json").get("model_type") in WRAPPERS
    for name, tensor in tensors.items():
        original = config.names.normalize(name.removeprefix(_PREFIX)).replace(".base_layer.", ".")
        if is_wrapper and name != _PROMPT and not is_text_weight(name.removeprefix(_PREFIX)):
            # Training on text alone leaves a tower's matrices B at zero.
            up = tensors.get(_MATRIX.sub(".lora_B.weight", name)) if _MATRIX.search(name) else None
            if not original.startswith(config.encoder_weights) or not (up is None or up.any()):
                continue
        if original == head and config.ties_embeddings and head not in stored():
            original = embedding
        if name == _PROMPT or _MATRIX.search(name) or original not in stored():
            own[name] = tensor
        elif not is_served and not _is_copy(tensor, stored(), original):
            hint = "Merge the adapter into the model, and serve that"
            raise ValueError(f"its {name:.200} differs from the base model's {original}. {hint}")
    return own


def _is_copy(tensor: Tensor, weights: Weights, name: str) -> bool:
    """A trainer may load the base in half precision, and widen it again before it is saved."""
    if tensor.shape != (shape := weights.describe(name).shape) or not shape:
        return False
    runs = [range(shape[0])[i : i + _ROWS_AT_ONCE] for i in range(0, shape[0], _ROWS_AT_ONCE)]

    def matches_if_loaded_in(dtype: torch.dtype) -> bool:
        loaded = (weights.read(name, *shape, rows=rows).to(dtype) for rows in runs)
        saved = (each.to(tensor.dtype) for each in loaded)
        return all(map(torch.equal, saved, tensor.split(_ROWS_AT_ONCE)))

    return any(map(matches_if_loaded_in, (tensor.dtype, torch.bfloat16, torch.float16)))


def _read_prompt(
    options: Options, tensors: dict[str, Tensor], config: DecoderConfig
) -> TensorMessage:
    if others := sorted(tensors.keys() - {_PROMPT}):
        raise ValueError(f"it has {others[0]}, and a tuned prompt may have only {_PROMPT}")
    table = _take(tensors, _PROMPT, options.get("num_virtual_tokens"), config.hidden_size)
    return _as_message(table)


def _read_lora(
    options: Options, tensors: dict[str, Tensor], config: DecoderConfig
) -> Iterator[LowRankUpdate]:
    is_tied = bool(options.get("ensure_weight_tying")) and config.ties_embeddings
    ends, unread = dict[int, tuple[Tensor, Tensor]](), set(tensors)
    for stem in sorted({_MATRIX.sub("", name) for name in tensors}):
        module = stem.removeprefix(_PREFIX)
        layer, own = _find_targets(stem, config)
        is_implied = is_tied and layer is None
        if not is_implied and (key := key_that_leaves_out(module, layer, options)):
            raise ValueError(f"it has matrices for {module:.200}, which its {key} leaves out")
        is_embedding = own[0].module == LORA_MODULE_EMBEDDING
        a, b = (f"{stem}.lora_{f'embedding_{x}' if is_embedding else f'{x}.weight'}" for x in "AB")
        rank = option_for(module, options, "r", "rank_pattern")
        down = _take(tensors, a, rank, own[0].num_inputs)
        up = _take(tensors, b, sum(target.num_outputs for target in own), rank).T
        unread -= {a, b}
        if is_implied:
            ends[own[0].module] = (up, down) if is_embedding else (down, up)
        alpha = option_for(module, options, "lora_alpha", "alpha_pattern")
        scale = alpha / (math.sqrt(rank) if options.get("use_rslora") else rank)
        whole = LowRankUpdate(layer=layer, down=_as_message(down), up=_as_message(up), scale=scale)
        yield from split_update(whole, own)
    if unread:
        raise ValueError(f"it has {min(unread):.200}, which is no matrix of that module's LoRA")
    if ends and (len(ends) < 2 or not all(map(torch.equal, *ends.values()))):
        raise ValueError("it has ensure_weight_tying, but its head's LoRA is not its embedding's")


def _find_targets(stem: str, config: DecoderConfig) -> tuple[int | None, list[LoraTarget]]:
    """A module's layer, if it is in one, and the matrices that it has fused."""
    module = config.names.normalize(stem.removeprefix(_PREFIX))
    if module in (ends := vocabulary_targets(config)):
        return None, [ends[module]]
    targets = lora_targets(config)
    match = re.fullmatch(rf"{re.escape(config.names.layers)}\.(\d+)\.(.+)", module)
    own = match and [each for each in targets.get(match[2], ()) if int(match[1]) in each.layers]
    if not match or not own:
        allowed = f"{', '.join(ends)} and {', '.join(targets) or 'nothing'}"
        allowed += f" in its {config.num_layers} layers"
        raise ValueError(f"it has {stem[:200]}, but on this model a LoRA may change {allowed}")
    return int(match[1]), own


def _take(tensors: dict[str, Tensor], name: str, num_rows: int | None, num_columns: int) -> Tensor:
    if (tensor := tensors.get(name)) is None:
        raise ValueError(f"it lacks {name}")
    if tensor.dtype not in STORED_DTYPES:
        raise ValueError(f"{name} is stored as {str(tensor.dtype).removeprefix('torch.')}")
    shape = list(tensor.shape)
    if not tensor.numel() or shape[1:] != [num_columns] or num_rows not in (None, shape[0]):
        wanted = f"this model and {_CONFIG} call for [{num_rows or 'n'}, {num_columns}]"
        raise ValueError(f"{name} has shape {shape}, but {wanted}. Is it for another base model?")
    return tensor


def _as_message(tensor: Tensor) -> TensorMessage:
    data = tensor.contiguous().flatten().view(torch.uint8).numpy().tobytes()
    return TensorMessage(
        dtype=str(tensor.dtype).removeprefix("torch."), shape=tensor.shape, data=data
    )
