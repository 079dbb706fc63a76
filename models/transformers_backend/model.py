"""The transformers backend: a decoder of no native family, on our paged cache."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn

from ...core.config.settings import Quantization
from ...core.config.window import Window
from ...core.utils.errors import SetupError
from ...kernels.interface import Kernels, activation_dtype
from ...kernels.low_rank import LowRankBatch
from ...kernels.memory import if_gpu_is_full
from ...kernels.paged_kv import CacheGroup, CacheSpec, group_layers, locate_layers
from ...kernels.quantization import KV_DTYPES
from ...kernels.reference import ReferenceKernels
from ..config.checkpoint import Checkpoint
from ..config.parsing import read_config
from ..config.supported import cannot_run, check_layer_types
from ..layers.decoder import narrower
from ..layers.model import Dimensions, Inputs, Model
from ..weights.lora import Site
from ..weights.parameters import Parameters
from ..weights.reader import digest_of
from .inspection import Heads, Structure, check_positions, check_tokens_stay_apart, inspect_model
from .module import SplitModel, Unsupported, describe, read_module
from .outline import StandInProducts, build_outline
from .parity import LENGTHS, ParityCheck
from .weights import WeightUses, pack_weights

logger = logging.getLogger(__name__)

_LENGTH_IF_UNSTATED = 2048


@dataclass(frozen=True)
class TransformersModel:
    """transformers sees a step as one sequence, `[1, token]`. Only attention tells them apart."""

    split: SplitModel
    heads: Heads
    windows: list[Window]
    dimensions: Dimensions
    kernels: Kernels
    dtype: torch.dtype
    max_seq_len: int
    parameters: Parameters
    lora_sites: tuple[Site, ...] = ()
    expert_loads: dict[int, Tensor] = field(default_factory=dict)
    draft: Model | None = None
    self_draft: None = None
    can_be_captured: bool = False

    @property
    def digest(self) -> bytes:
        return self.parameters.digest()

    def with_draft(self, draft: Model) -> Self:
        return replace(self, draft=draft)

    def with_windows(self, window_of: Callable[[int], Window]) -> Self:
        windows = [narrower(own, window_of(index)) for index, own in enumerate(self.windows)]
        return replace(self, windows=windows)

    def cache_groups(self, tokens_per_block: int, dtype_name: str = "auto") -> list[CacheGroup]:
        dtype = KV_DTYPES.get(dtype_name, self.dtype)
        spec = CacheSpec(*self.heads, tokens_per_block, dtype, self.kernels.kv_layout)
        return group_layers([replace(spec, window=window) for window in self.windows])

    def forward(self, inputs: Inputs) -> Tensor:
        kernels, dtype = self.kernels, activation_dtype(self.kernels, self.dtype)
        places = iter(self._cache_places)

        def attend(query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any) -> Tensor:
            group, layer = next(places)
            batch, size = inputs.batches[group], self.heads.head_size
            qkv = torch.cat([x[0].transpose(0, 1) for x in (query, key, value)], dim=1)
            qkv = qkv.flatten(1).to(dtype).contiguous()
            kernels.rotary_cache_write(qkv, self._no_angles, None, batch, layer)
            scale, soft_cap = options.get("scaling") or size**-0.5, options.get("softcap") or 0.0
            mixed = kernels.attention(qkv, batch, layer, scale, soft_cap)
            return mixed.view(1, len(qkv), -1, size).to(value.dtype)

        position_ids = inputs.position_ids.clamp(min=0)  # padding would miss a table of positions
        hidden_states = self.split.body(inputs.token_ids, position_ids, attend)
        if next(places, None) is not None:
            raise RuntimeError("The model skipped a layer's attention, so its KV is incomplete.")
        return hidden_states[inputs.logits_indices]

    def logits(self, hidden_states: Tensor, loras: LowRankBatch | None = None) -> Tensor:
        dtype = activation_dtype(self.kernels, self.dtype)
        if not len(hidden_states):
            return hidden_states.new_empty((0, self.dimensions.vocab_size), dtype=dtype)
        return self.split.head(hidden_states).to(dtype).contiguous()

    @cached_property
    def _cache_places(self) -> list[tuple[int, int]]:
        """Each layer's cache group, and its index within that."""
        return locate_layers(self.cache_groups(1))  # the same for any block size and dtype

    @cached_property
    def _no_angles(self) -> Tensor:
        """An empty RoPE table, since the model has rotated its queries and keys already."""
        return torch.empty(self.max_seq_len, 0, device=self.kernels.device)


def load_transformers(
    checkpoint: Checkpoint,
    kernels: Kernels,
    dtype: torch.dtype,
    max_seq_len: int | None = None,
    report_progress: Callable[[float], None] = lambda fraction: None,
    quantization: Quantization | None = None,
) -> Model:
    """Raises a `SetupError`, with the reason, unless running the model shows that it fits."""
    check_outline(checkpoint, max_seq_len)
    try:
        with if_gpu_is_full(f"loading {checkpoint.name}", "Use a smaller model or dtype."):
            module = read_module(checkpoint, dtype)
            max_seq_len = _check_length(checkpoint.name, module.config, max_seq_len)
            parameters = Parameters(kernels, dtype, _describe(checkpoint, dtype, quantization))
            parameters.digests = {k: digest_of(x.flatten()) for k, x in module.state_dict().items()}
            parameters.refusal = "it runs through transformers, which renames and merges them"
            module.to(kernels.device)
            parity = ParityCheck(module, dtype, kernels.device)
            with WeightUses() as uses:
                found = _inspect(module, max_seq_len, parity.sequences[0])
                kernels.check_model(dtype, found.heads.head_size)
                model = TransformersModel(*found, kernels, dtype, max_seq_len, parameters)
                logits = parity.run(model)
            reference = ReferenceKernels(kernels.device)
            parity.check(logits, replace(model, kernels=reference, dtype=torch.float32))
            parameters.held = pack_weights(
                module, kernels, uses.unpackable, quantization, report_progress
            )
            parity.run(model)  # so that code which cannot take packed weights fails now
            return model
    except SetupError:
        raise
    except Unsupported as reason:
        raise cannot_run(checkpoint.name, str(reason)) from None
    except Exception as error:  # the model's code may raise anything
        raise cannot_run(checkpoint.name, f"a trial run fails with {describe(error)}") from None


def check_outline(checkpoint: Checkpoint, max_seq_len: int | None) -> None:
    """Refuse what config.json and the model's code rule out. This reads no weights."""
    config, name = read_config(checkpoint), checkpoint.name
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise cannot_run(name, f"transformers has no causal language model for {config.model_type}")
    text = config.get_text_config()  # config.json may only imply its layer types
    check_layer_types(name, text.to_dict() | {"layer_types": getattr(text, "layer_types", None)})
    max_seq_len = _check_length(name, config, max_seq_len)
    try:
        module = build_outline(config)
        with StandInProducts():
            _inspect(module, max_seq_len, torch.arange(LENGTHS[0]) + 10)
    except Unsupported as reason:
        raise cannot_run(name, str(reason)) from None
    except Exception as error:  # which real weights may not cause
        logger.debug("A trial run without weights fails with %s.", describe(error))


def _inspect(module: nn.Module, max_seq_len: int, token_ids: Tensor) -> Structure:
    length = max(max_seq_len, *LENGTHS)
    found = inspect_model(module, token_ids, length)
    check_tokens_stay_apart(found.split, token_ids)
    check_positions(found.split, token_ids, length)
    return found


def _check_length(name: str, config: Any, max_seq_len: int | None) -> int:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if not isinstance(limit, int) or limit <= 0:
        return max_seq_len or _LENGTH_IF_UNSTATED
    if max_seq_len and max_seq_len > limit:
        raise SetupError(f"max_seq_len is {max_seq_len}, but {name} has only {limit} positions.")
    return max_seq_len or limit


def _describe(checkpoint: Checkpoint, dtype: torch.dtype, quantization: Quantization | None) -> str:
    """All but the weights that shapes its KV, which includes the code."""
    config = json.dumps(checkpoint.read_json("config.json"), sort_keys=True)
    return f"transformers {transformers.__version__} {config} {dtype} {quantization}"
