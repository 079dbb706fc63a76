"""Kernels that check each new kind of call that a model makes, and compute nothing for it."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import fields, is_dataclass
from typing import Any

from torch import Tensor

from ...kernels.interface import LinearStack, PagedBatch
from . import attention, elementwise, gemm, sampling
from .checker import Trial

# Each takes a trial and its op's arguments, and returns what the backend made of its own inputs.
_CHECKS: dict[str, Callable[..., Any]] = {
    check.__name__: check
    for check in (
        attention.attention,
        attention.latent_attention,
        attention.latent_cache_write,
        attention.rotary_cache_write,
        attention.span_attention,
        sampling.route,
        elementwise.activate,
        elementwise.add,
        elementwise.add_norm,
        elementwise.rescale,
        elementwise.take_rows,
        gemm.add_low_rank,
        gemm.embed,
        gemm.linear,
        gemm.linear_by_head,
        gemm.mix_experts,
    )
}


class CheckingKernels:
    """For a step of one token. A result has the right shape and dtype, but means nothing.

    So no check depends on a model's activations, and a layer like an earlier one costs no launch.
    An op with no check raises, so none can be forgotten.
    """

    def __init__(self, trial: Trial) -> None:
        self.name, self.device = trial.kernels.name, trial.kernels.device
        self._trial = trial
        self._results: dict[Hashable, Any] = {}

    def __getattr__(self, op: str) -> Callable[..., Any]:
        if op not in _CHECKS:
            raise AttributeError(f"The op {op} has no check.")
        return functools.partial(self._call, op)

    def _call(self, op: str, *arguments: object) -> Any:
        # The index of a layer or of a LoRA's site changes no kernel.
        key = (op, *(_kind_of(each) for each in arguments if type(each) is not int))
        if key not in self._results:
            self._results[key] = _first_row(_CHECKS[op](self._trial, *arguments))
        return self._results[key]


def _kind_of(value: object) -> Hashable:
    """All of an argument that may choose a kernel. Of a float, that is only whether it is 0."""
    match value:
        case Tensor():
            return value.dtype, value.shape
        case float():
            return bool(value)
        case LinearStack():
            return _kind_of(value.members[0]), len(value.members)
        case PagedBatch():
            return value.kv.group
        case _ if is_dataclass(value):
            return tuple(_kind_of(getattr(value, field.name)) for field in fields(value))
    return value


def _first_row(result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(map(_first_row, result))
    return None if result is None else result[:1].clone()
