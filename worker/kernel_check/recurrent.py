"""Checks of the ops on a recurrent state, and of the gates around them."""

from collections.abc import Sequence
from dataclasses import is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...kernels.interface import (
    NO_STATE,
    Activation,
    Conv,
    GatedNorm,
    PagedBatch,
    Scan,
    StateBlocks,
)
from ...kernels.paged_kv import PagedKv
from .checker import REFERENCE, TOLERANCES, Checker, compare, ints

# A sequence that writes over its source on the way, a new one, and a token of padding
_QUERY_STARTS = (0, 5, 7, 8)
_SOURCES = (0, NO_STATE, NO_STATE)
_DESTINATIONS = (0, NO_STATE, NO_STATE, NO_STATE, 1, NO_STATE, 2, NO_STATE)
_NUM_BLOCKS = 3


def concatenate(check: Checker, *parts: Tensor) -> Tensor:
    return _check(check, "joining heads", "concatenate", parts)


def gate(check: Checker, x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
    return _check(check, "gates", "gate", (x, gates, activation))


def gated_norm(check: Checker, x: Tensor, gates: Tensor, norm: GatedNorm) -> Tensor:
    return _check(check, "gated norms", "gated_norm", (x, gates, norm))


def causal_conv(check: Checker, x: Tensor, conv: Conv, batch: PagedBatch, layer: int) -> Tensor:
    return _check(check, "convolutions", "causal_conv", (x, conv), batch)


def scan(check: Checker, *arguments: Any) -> Tensor:
    *inputs, batch, _ = arguments
    return _check(check, "recurrent scans", "scan", inputs, batch)


def _check(
    check: Checker, kernel: str, op: str, arguments: Sequence[Any], batch: PagedBatch | None = None
) -> Tensor:
    """Run the op on random inputs like the given ones. A batch's states are compared too."""
    with check.of(kernel):
        ours, theirs = map(list, zip(*(_pair(check, each) for each in arguments), strict=True))
        pools = []
        if batch is not None:
            group = batch.kv.group
            blocks = check.randn(_NUM_BLOCKS, group.block_size_bytes // 4)
            pools = [check.upload(blocks), blocks]
            for own, pool in zip((ours, theirs), pools, strict=True):
                own += [_batch(PagedKv(group, pool.view(torch.uint8))), group.num_layers - 1]
        out = getattr(check.kernels, op)(*ours)
        compare(out, getattr(REFERENCE, op)(*theirs), TOLERANCES[out.dtype])
        if pools:
            compare(pools[0], pools[1], TOLERANCES[torch.float32])
    return out


def _batch(kv: PagedKv) -> PagedBatch:
    lists = _QUERY_STARTS, _SOURCES, _DESTINATIONS
    starts, sources, destinations = (ints(*each).to(kv.blocks.device) for each in lists)
    unread = torch.zeros_like(destinations)
    return PagedBatch(kv, unread, unread, unread, starts, states=StateBlocks(sources, destinations))


def _pair(check: Checker, like: Any) -> tuple[Any, Any]:
    """A random argument for the backend, and the same for the reference."""
    if isinstance(like, Tensor):  # a view keeps its strides and its offset
        shape, offset = (len(_DESTINATIONS), *like.shape[1:]), like.storage_offset()
        memory = check.randn(shape[0] * like.stride(0) or 1).to(like.dtype)
        copies = check.upload(memory), memory.float()
        ours, theirs = (each.as_strided(shape, like.stride(), offset) for each in copies)
        return ours, theirs
    if is_dataclass(like) and not isinstance(like, type):
        tensors = {name: x for name, x in vars(like).items() if isinstance(x, Tensor)}
        like = replace(like, **{name: check.randn(*x.shape) for name, x in tensors.items()})
    if isinstance(like, Scan):  # so that a state outlasts the tokens
        like = replace(like, log_rates=like.log_rates - 2)
    return check.upload(like), like
