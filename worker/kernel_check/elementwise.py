"""Checks of the ops that treat each token alone."""

from typing import Any

import torch
from torch import Tensor

from .checker import REFERENCE, TOLERANCES, Trial, compare, ints

_NUM_ROWS = 3


def take_rows(trial: Trial, x: Tensor, rows: Tensor) -> Tensor:
    x, rows = _like(trial, x), ints(2, 0)
    with trial.of("taking rows"):
        out = trial.kernels.take_rows(trial.upload(x), trial.upload(rows))
        compare(out, REFERENCE.take_rows(x.float(), rows), TOLERANCES[torch.float32])
    return out


def add_norm(trial: Trial, *arguments: Any) -> Tensor:
    return _check(trial, "norms", "add_norm", *arguments)


def add(trial: Trial, total: Tensor, x: Tensor) -> None:
    _check(trial, "adding", "add", total, x)


def rescale(trial: Trial, x: Tensor, factor: float = 1.0, soft_cap: float = 0.0) -> None:
    _check(trial, "scaling", "rescale", x, 0.7, soft_cap and 2.0)  # a cap that these inputs reach


def activate(trial: Trial, *arguments: Any) -> Tensor:
    return _check(trial, "activations", "activate", *arguments)


def _check(trial: Trial, kernel: str, op: str, *arguments: Any) -> Any:
    """With random tensors in place of the given ones. What it changes in place counts too."""
    inputs = [_like(trial, x) if isinstance(x, Tensor) else x for x in arguments]
    with trial.of(kernel):
        ours = [trial.upload(x) for x in inputs]
        theirs = [x.float() if isinstance(x, Tensor) else x for x in inputs]
        out, expected = getattr(trial.kernels, op)(*ours), getattr(REFERENCE, op)(*theirs)
        for a, b in zip((out, *ours), (expected, *theirs), strict=True):
            if isinstance(a, Tensor) and a.dim() == 2:
                compare(a, b, TOLERANCES[a.dtype])
    return out


def _like(trial: Trial, x: Tensor) -> Tensor:
    """Its mean is not 0 and its variance not 1, or a norm would have nothing to do."""
    shape = (_NUM_ROWS, x.shape[1]) if x.dim() == 2 else x.shape
    return (2 * trial.randn(*shape) + 1).to(x.dtype)
