"""Finding the kernels that a rank will launch, by taking its model through a made-up step."""

import functools
import inspect
import logging
import time
from collections.abc import Callable, Hashable
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ...core.config.settings import WorkerSettings
from ...kernels.interface import (
    BIAS_SLACK,
    Kernels,
    KeySpans,
    LinearStack,
    PagedBatch,
    activation_dtype,
)
from ...kernels.low_rank import LowRankBatch, LowRankSlots, padded_row
from ...kernels.memory import CPU, if_gpu_is_full
from ...kernels.paged_kv import CacheGroup, PagedKv
from ...models.layers.decoder import Decoder
from ...models.layers.model import Inputs, Model
from ...models.transformers_backend.weights import PackedWeight
from . import attention, elementwise, gemm, recurrent, sampling
from .checker import Checker

logger = logging.getLogger(__name__)

# A function that is named after an op is its check. It takes a `Checker` and the op's arguments,
# and returns the backend's result on made-up inputs.
_CHECKS: dict[str, Callable[..., Any]] = {
    name: function
    for module in (attention, elementwise, gemm, recurrent, sampling)
    for name, function in inspect.getmembers(module, inspect.isfunction)
    if hasattr(Kernels, name)
}


def check_kernels(model: Model, settings: WorkerSettings) -> None:
    """Raises a `SetupError` for the first kernel that fails, or is off the reference.

    The model's kernels must be Triton's. It changes nothing of the model, and needs no other rank.
    """
    start_s = time.monotonic()
    check = Checker(model.kernels, settings, is_transformers=not isinstance(model, Decoder))
    with if_gpu_is_full("checking its kernels"):
        _check_model(check, model, settings.enable_lora)
        if model.draft is not None:
            _check_model(check, model.draft, has_loras=False)
    logger.info(
        "The kernels passed %d checks against the reference in %.1f s, with any compiling.",
        check.num_passed,
        time.monotonic() - start_s,
    )


def _check_model(check: Checker, model: Model, has_loras: bool) -> None:
    config = check.settings.kv_cache_config
    groups = model.cache_groups(config.tokens_per_block, config.dtype)
    for group in groups:
        model.kernels.check_cache(group)
    kernels, inputs = CheckingKernels(check), _one_token(model, groups)
    if has_loras and model.lora_sites:  # the check reads only their rank and makes its own
        slots = LowRankSlots((0, 0, 0), check.settings.lora_config.max_lora_rank, model.dtype, CPU)
        dtype = activation_dtype(model.kernels, model.dtype)
        rows = torch.empty(1, padded_row(slots.max_rank), dtype=dtype), inputs.token_ids
        inputs = replace(inputs, loras=(LowRankBatch(slots, inputs.token_ids),) * 2, lora_rows=rows)
    if isinstance(model, Decoder):
        _step_decoder(_without_sums(replace(model, kernels=kernels)), inputs)
    else:
        _step_transformers(model, kernels, inputs)
    for group in groups:
        attention.move_blocks(check, group)
    if not isinstance(model, Decoder) or model.shard.rank == 0:
        for dtype in dict.fromkeys((model.dtype, torch.float32)):  # logits are shaped in float32
            sampling.check_sampling(check, model.dimensions.vocab_size, dtype)
            sampling.check_log_probs(check, model.dimensions.vocab_size, dtype)


def _one_token(model: Model, groups: list[CacheGroup]) -> Inputs:
    """Inputs whose batches only tell the checks what shapes the real ones have."""
    device = model.kernels.device
    zero = torch.zeros(1, dtype=torch.int32, device=device)

    def batch(group: CacheGroup) -> PagedBatch:
        kv = PagedKv(group, torch.empty(1, group.block_size_bytes, dtype=torch.uint8))
        tables = torch.empty(1, -(-model.max_seq_len // group.tokens_per_block))
        return PagedBatch(kv, tables, zero, zero, zero)

    residual = torch.zeros(1, model.dimensions.hidden_size, device=device)
    return Inputs(zero, zero, [batch(group) for group in groups], zero, slice(0, 1), residual)


def _step_decoder(model: Decoder, inputs: Inputs) -> None:
    if model.config.cross:
        assert inputs.residual is not None
        model.store_encoded(inputs.residual, inputs.batches[0])
        plain = KeySpans(inputs.token_ids, inputs.token_ids)
        own = replace(plain, bias=model.distance_bias)
        masked = replace(plain, bias=torch.empty(1, model.max_seq_len + BIAS_SLACK))
        model.forward(replace(inputs, spans=(own, masked)))
        inputs = replace(inputs, spans=(own, plain))
    hidden_states = model.forward(inputs)
    if model.head is not None:
        model.logits(hidden_states, inputs.loras and inputs.loras[1])


def _step_transformers(model: Any, kernels: Any, inputs: Inputs) -> None:
    """Check each matrix directly: it has its own backend, and a token skips most experts."""
    for part in model.split.module.modules():
        if isinstance(weight := getattr(part, "weight", None), PackedWeight):
            if isinstance(part, nn.Embedding):
                kernels.embed(inputs.token_ids, weight.packed)
            else:
                kernels.linear(torch.empty(1, weight.shape[1], dtype=weight.dtype), weight.packed)
    replace(model, kernels=kernels).forward(inputs)


def _without_sums(part: Any) -> Any:
    """A copy of a decoder, or of one of its layers, with the same weights and no all-reduce."""
    if isinstance(part, list):
        return [_without_sums(each) for each in part]
    if not is_dataclass(part) or isinstance(part, type):
        return part
    values = {field.name: getattr(part, field.name) for field in fields(part)}
    parts = {k: _without_sums(x) for k, x in values.items() if callable(x) or isinstance(x, list)}
    if "sum_over_ranks" in parts:
        parts["sum_over_ranks"] = Tensor.clone
    return replace(part, **parts)


class CheckingKernels:
    """Kernels that check each new kind of call in a step of one token, and compute nothing for it.

    A result has the right shape and dtype, but means nothing. So no check depends on activations,
    and a repeated layer costs no launch. An op with no check raises, so none can be forgotten.
    """

    def __init__(self, check: Checker) -> None:
        kernels = check.kernels
        self.name, self.device, self.kv_layout = kernels.name, kernels.device, kernels.kv_layout
        self._check = check
        self._results: dict[Hashable, Any] = {}

    def __getattr__(self, op: str) -> Callable[..., Any]:
        if op not in _CHECKS:
            raise AttributeError(f"The op {op} has no check.")
        return functools.partial(self._call, op)

    def _call(self, op: str, *arguments: object) -> Any:
        # The index of a layer or of a LoRA's site changes no kernel.
        key = (op, *(_kind_of(each) for each in arguments if type(each) is not int))
        if key not in self._results:
            self._results[key] = _first_row(_CHECKS[op](self._check, *arguments))
        return self._results[key]


def _kind_of(value: object) -> Hashable:
    """All of an argument that may choose a kernel. Of a float, that is only whether it is 0."""
    match value:
        case Tensor():
            return value.dtype, value.shape, value.stride(), value.storage_offset()
        case float():
            return bool(value)
        case LinearStack():
            return _kind_of(value.members[0]), len(value.members)
        case tuple():
            return tuple(map(_kind_of, value))
        case PagedBatch():
            return value.kv.group
        case _ if is_dataclass(value):
            return tuple(_kind_of(getattr(value, field.name)) for field in fields(value))
    return value


def _first_row(result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(map(_first_row, result))
    return None if result is None else result[:1].clone()
