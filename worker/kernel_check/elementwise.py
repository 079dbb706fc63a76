"""Checks of the ops that treat each token alone."""

from typing import Any

import torch
from torch import Tensor

from .checker import REFERENCE, TOLERANCES, Checker, compare, ints

_NUM_ROWS = 3


def take_rows(check: Checker, x: Tensor, rows: Tensor) -> Tensor:
    x, rows = _like(check, x), ints(2, 0)
    with check.of("taking rows"):
        out = check.kernels.take_rows(check.upload(x), check.upload(rows))
        compare(out, REFERENCE.take_rows(x.float(), rows), TOLERANCES[torch.float32])
    return out


def add_norm(check: Checker, *arguments: Any) -> Tensor:
    return _check(check, "norms", "add_norm", *arguments)


def add(check: Checker, total: Tensor, x: Tensor) -> None:
    _check(check, "adding", "add", total, x)


def rescale(check: Checker, x: Tensor, factor: float = 1.0, soft_cap: float = 0.0) -> None:
    _check(check, "scaling", "rescale", x, 0.7, soft_cap and 2.0)  # a cap that these inputs reach


def activate(check: Checker, *arguments: Any) -> Tensor:
    return _check(check, "activations", "activate", *arguments)


def _check(check: Checker, kernel: str, op: str, *arguments: Any) -> Any:
    """Run the op on random tensors like the given ones. Changes in place are compared too."""
    inputs = [_like(check, x) if isinstance(x, Tensor) else x for x in arguments]
    with check.of(kernel):
        ours = [check.upload(x) for x in inputs]
        theirs = [x.float() if isinstance(x, Tensor) else x for x in inputs]
        out, expected = getattr(check.kernels, op)(*ours), getattr(REFERENCE, op)(*theirs)
        for a, b in zip((out, *ours), (expected, *theirs), strict=True):
            if isinstance(a, Tensor) and a.dim() == 2:
                compare(a, b, TOLERANCES[a.dtype])
    return out


def _like(check: Checker, x: Tensor) -> Tensor:
    """Random values whose mean is not 0 and variance not 1, so that a norm has work to do."""
    shape = (_NUM_ROWS, x.shape[1]) if x.dim() == 2 else x.shape
    return (2 * check.randn(*shape) + 1).to(x.dtype)
