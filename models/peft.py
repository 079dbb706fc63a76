"""Reading a LoRA or a tuned prompt, as PEFT saves them."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from splitserve.v1.adapters_pb2 import AdapterWeights, LowRankUpdate
from splitserve.v1.tensor_pb2 import Tensor as TensorMessage

from ..core.adapters.adapter import split_update
from ..core.errors import SetupError, first_line
from ..core.settings import LoraConfig
from .checkpoint import Checkpoint, find_files
from .config import DecoderConfig
from .lora import lora_targets
from .weights import STORED_DTYPES

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_PROMPT = "prompt_embeddings"
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
# With these, a LoRA computes something else. Options that add tensors are refused by those.
_VARIANTS = """
    alora_invocation_tokens arrow_config kasa_config layer_replication target_parameters use_bdlora
    use_dora use_qalora
""".split()  # noqa: SIM905
_CHANGING_THE_BASE = ("astra", "corda", "loftq", "lora_ga", "olora", "pissa")


class SavedAdapter(NamedTuple):
    weights: AdapterWeights
    changed_ns: int


def read_adapter(
    path: str, base: Checkpoint, config: DecoderConfig, settings: LoraConfig
) -> SavedAdapter:
    """`path` is a folder or a Hugging Face name. Raises a `SetupError` unless it fits."""
    folder = find_files(path, [_CONFIG, _WEIGHTS], "adapter")
    options = Checkpoint(path, folder).read_json(_CONFIG)
    if not (file := folder / _WEIGHTS).is_file():
        raise SetupError(f"{path} has no {_WEIGHTS}. Only safetensors weights are loaded.")
    try:
        if not settings.allow_other_base:
            _check_base(options.get("base_model_name_or_path"), base)
        if file.stat().st_size > settings.host_cache_size:
            raise ValueError(f"it is over lora_config.host_cache_size ({settings.host_cache_size})")
        kind = options.get("peft_type") or "LORA"
        if kind == "LORA":
            weights = AdapterWeights(updates=_read_lora(options, load_file(file), config))
        elif kind in ("PROMPT_TUNING", "P_TUNING"):
            weights = AdapterWeights(prompt_embeddings=_read_prompt(load_file(file), config))
        else:
            raise ValueError(f"its peft_type is {kind!r:.40}, not LORA, PROMPT_TUNING or P_TUNING")
        changed_ns = max((folder / name).stat().st_mtime_ns for name in (_CONFIG, _WEIGHTS))
    except (OSError, SafetensorError, TypeError, ValueError, re.error) as error:
        problem = first_line(error).rstrip(".")
        raise SetupError(f"Cannot use the adapter {path}: {problem}.") from None
    return SavedAdapter(weights, max(0, changed_ns))


def _check_base(named: object, base: Checkpoint) -> None:
    """A folder's name says little, so where one is involved only its weights can tell."""
    if not isinstance(named, str) or not named or named == base.name:
        return
    theirs = Checkpoint(named, Path(named).expanduser())
    if all(file.is_file() for file in theirs.weight_files()):
        is_other = theirs.sample() != base.sample()
    else:
        are_hub_names = _HUB_NAME.fullmatch(named) and not Path(base.name).expanduser().is_dir()
        is_other = are_hub_names and Path(named).name.lower() != Path(base.name).name.lower()
    if is_other:
        mend = "To use it all the same, set lora_config.allow_other_base"
        raise ValueError(f"it is for another base model, {named[:200]}, not {base.name}. {mend}")


def _read_prompt(tensors: dict[str, Tensor], config: DecoderConfig) -> TensorMessage:
    if others := sorted(tensors.keys() - {_PROMPT}):
        raise ValueError(f"it has {others[0]}, and a tuned prompt may have only {_PROMPT}")
    table = _take(tensors, _PROMPT, None, config.hidden_size)
    return _as_message(table)


def _read_lora(
    options: dict[str, Any], tensors: dict[str, Tensor], config: DecoderConfig
) -> Iterator[LowRankUpdate]:
    if variant := next((name for name in _VARIANTS if options.get(name)), None):
        raise ValueError(f"it has {variant}, which is not supported")
    if (start := str(options.get("init_lora_weights")).lower()).startswith(_CHANGING_THE_BASE):
        mend = "Save it with path_initial_model_for_weight_conversion"
        raise ValueError(f"its init_lora_weights, {start}, changes the base model too. {mend}")
    targets = lora_targets(config)
    pattern = re.compile(rf"{re.escape(config.names.layers)}\.(\d+)\.(.+)")
    for stem in sorted({re.sub(r"\.lora_[AB]\.weight$", "", name) for name in tensors}):
        module = stem.removeprefix(_PREFIX)
        match = pattern.fullmatch(config.names.respell(module))
        if not match or match[2] not in targets or int(match[1]) not in targets[match[2]][0].layers:
            allowed = f"{', '.join(targets) or 'nothing'} in its {config.num_layers} layers"
            raise ValueError(f"it has {stem[:200]}, but on this model a LoRA may change {allowed}")
        own = targets[match[2]]
        rank = _option_for(module, options, "r", "rank_pattern")
        down = _take(tensors, f"{stem}.lora_A.weight", rank, own[0].num_inputs)
        up = _take(tensors, f"{stem}.lora_B.weight", sum(t.num_outputs for t in own), rank)
        alpha = _option_for(module, options, "lora_alpha", "alpha_pattern")
        scale = alpha / (math.sqrt(rank) if options.get("use_rslora") else rank)
        down, up = _as_message(down), _as_message(up.T)
        yield from split_update(
            LowRankUpdate(layer=int(match[1]), down=down, up=up, scale=scale), own
        )


def _option_for(module: str, options: dict[str, Any], name: str, by_pattern: str) -> Any:
    """The value of the first pattern that matches the end of the module's name, if one does."""
    exceptions = dict(options.get(by_pattern) or {}).items()
    matches = (value for key, value in exceptions if re.fullmatch(rf"(.*\.)?({key})", module))
    value = next(matches, options.get(name, 8))  # which is PEFT's default for both
    if not isinstance(value, int | float) or not abs(value) < 1e30:
        raise ValueError(f"its {name} is {value!r:.40}, and must be a number")
    return value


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
