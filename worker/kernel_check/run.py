"""Finding the kernels that a rank will launch, by taking its model through a made-up step."""

import logging
import time
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ...core.config.settings import WorkerSettings
from ...kernels.interface import BIAS_SLACK, KeySpans, PagedBatch, activation_dtype
from ...kernels.low_rank import LowRankBatch, LowRankSlots, padded_row
from ...kernels.memory import CPU, if_gpu_is_full
from ...kernels.paged_kv import CacheGroup, PagedKv
from ...models.layers.decoder import Decoder
from ...models.layers.model import Inputs, Model
from ...models.transformers_backend.weights import PackedWeight
from . import attention, sampling
from .checker import Trial
from .checking_kernels import CheckingKernels

logger = logging.getLogger(__name__)


def check_kernels(model: Model, settings: WorkerSettings) -> None:
    """Raises a `SetupError` for the first kernel that fails, or is off the reference.

    The model's kernels must be Triton's. It changes nothing of the model, and needs no other rank.
    """
    start_s = time.monotonic()
    trial = Trial(model.kernels, settings, is_hosted=not isinstance(model, Decoder))
    with if_gpu_is_full("checking its kernels", "Use a smaller model, or free the GPU."):
        _check_model(trial, model, settings.enable_lora)
        if model.draft is not None:
            _check_model(trial, model.draft, has_loras=False)
    logger.info(
        "The kernels passed %d checks against the reference in %.1f s, with any compiling.",
        trial.num_passed,
        time.monotonic() - start_s,
    )


def _check_model(trial: Trial, model: Model, has_loras: bool) -> None:
    config = trial.settings.kv_cache_config
    groups = model.cache_groups(config.tokens_per_block, config.dtype)
    for group in groups:
        model.kernels.check_cache(group)
    kernels, inputs = CheckingKernels(trial), _one_token(model, groups)
    if has_loras and model.lora_sites:  # the check reads only their rank and makes its own
        slots = LowRankSlots((0, 0, 0), trial.settings.lora_config.max_lora_rank, model.dtype, CPU)
        dtype = activation_dtype(model.kernels, model.dtype)
        rows = torch.empty(1, padded_row(slots.max_rank), dtype=dtype), inputs.token_ids
        inputs = replace(inputs, loras=(LowRankBatch(slots, inputs.token_ids),) * 2, lora_rows=rows)
    if isinstance(model, Decoder):
        _step_decoder(_without_sums(replace(model, kernels=kernels)), inputs)
    else:
        _step_hosted(model, kernels, inputs)
    for group in groups:
        attention.move_blocks(trial, group)
    if not isinstance(model, Decoder) or model.shard.rank == 0:
        for dtype in dict.fromkeys((model.dtype, torch.float32)):  # logits are shaped in float32
            sampling.sample(trial, model.dimensions.vocab_size, dtype)
            sampling.log_probs(trial, model.dimensions.vocab_size, dtype)


def _one_token(model: Model, groups: list[CacheGroup]) -> Inputs:
    """Its batches only tell the checks what shapes the real ones have."""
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


def _step_hosted(model: Any, kernels: CheckingKernels, inputs: Inputs) -> None:
    """Its matrices call the backend themselves, and a token would pass most experts by."""
    for part in model.halves.module.modules():
        if isinstance(weight := getattr(part, "weight", None), PackedWeight):
            if isinstance(part, nn.Embedding):
                kernels.embed(inputs.token_ids, weight.packed)
            else:
                kernels.linear(torch.empty(1, weight.shape[1], dtype=weight.dtype), weight.packed)
    replace(model, kernels=kernels).forward(inputs)


def _without_sums(part: Any) -> Any:
    """A copy of a decoder, or of one of its parts, that shares the weights but meets no rank."""
    if isinstance(part, list):
        return [_without_sums(each) for each in part]
    if not is_dataclass(part) or isinstance(part, type):
        return part
    values = {field.name: getattr(part, field.name) for field in fields(part)}
    parts = {k: _without_sums(x) for k, x in values.items() if callable(x) or isinstance(x, list)}
    if "sum_over_ranks" in parts:
        parts["sum_over_ranks"] = Tensor.clone
    return replace(part, **parts)
