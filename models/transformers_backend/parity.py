"""Checking two short sequences, decoded through a paged cache, against transformers' logits."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...kernels.interface import PagedBatch
from ...kernels.paged_kv import PagedKv
from ..layers.model import Inputs, Model
from .inspection import relative_errors
from .module import Unsupported

_STEPS = ((3, 2), (1, 1), (1, 4), (4, 1))  # how many tokens each sequence adds
_TOKENS_PER_BLOCK = 32
_TOLERANCE = 1e-3  # in float32
_MAX_ERROR_RATIO = 3  # ours may be so many times as far from float32's logits as transformers' are
_HALVES = (torch.bfloat16, torch.float16)

LENGTHS = [sum(counts) for counts in zip(*_STEPS, strict=True)]


class InFloat32(TorchFunctionMode):
    """While it is entered, a model in half precision computes in float32.

    A weight is widened only as it meets an activation, so no second copy of the model need fit.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_mixed = any(_dtype_of(each) == torch.float32 for each in (*args, *kwargs.values()))

        def widen(operand: Any) -> Any:
            if isinstance(operand, torch.dtype):
                return torch.float32 if operand in _HALVES else operand
            return operand.float() if is_mixed and _dtype_of(operand) in _HALVES else operand

        result = function(*map(widen, args), **{k: widen(each) for k, each in kwargs.items()})
        return result.float() if function is F.embedding else result


def _dtype_of(operand: object) -> torch.dtype | None:
    return operand.dtype if isinstance(operand, Tensor) else None


class ParityCheck:
    def __init__(self, module: Any, dtype: torch.dtype, device: torch.device) -> None:
        """`module` must still have its own attention."""
        generator = torch.Generator().manual_seed(0)
        vocab_size = module.config.get_text_config().vocab_size
        # Special tokens lie at the ends of a vocabulary.
        ids = torch.randint(vocab_size // 4, vocab_size // 2, (sum(LENGTHS),), generator=generator)
        self.sequences = ids.to(device).split(LENGTHS)

        def their_logits() -> Tensor:
            outputs = (module(input_ids=each[None], use_cache=False) for each in self.sequences)
            return torch.cat([output.logits[0] for output in outputs])

        self._rounded = self._exact = their_logits()
        if dtype in _HALVES:
            with InFloat32():
                self._exact = their_logits()

    def check(self, logits: Tensor, in_float32: Model) -> None:
        """Half precision would hide a mismatch, so the model is first judged in float32."""
        if not self._rounded.isfinite().all():
            raise Unsupported("its logits are not finite in this dtype, even in transformers")
        if self._rounded is not self._exact:
            with InFloat32():
                unrounded = self.run(in_float32, [LENGTHS])
            self._compare(unrounded, _TOLERANCE)
        self._compare(logits, _TOLERANCE + _MAX_ERROR_RATIO * self._error_of(self._rounded))

    def _error_of(self, logits: Tensor) -> float:
        """The median, since rounding may send a few tokens to other experts."""
        return float(relative_errors(logits, self._exact).median())

    def _compare(self, logits: Tensor, tolerance: float) -> None:
        if not (error := self._error_of(logits)) <= tolerance:
            raise Unsupported(
                f"through the paged cache its logits are {error:.1%} off transformers' own, "
                "so it does something besides standard attention"
            )

    def run(self, model: Model, steps: Sequence[Sequence[int]] = _STEPS) -> Tensor:
        """Every token's logits, a sequence after the other."""
        device = model.kernels.device

        def indices(values: list[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=device)

        pools = [PagedKv.allocate(g, 2, device) for g in model.cache_groups(_TOKENS_PER_BLOCK)]
        tables, done, logits = indices([1, 0])[:, None], [0, 0], ([], [])
        for counts in steps:
            rows = [row for row, count in enumerate(counts) for _ in range(count)]
            places = [done[row] + i for row, count in enumerate(counts) for i in range(count)]
            ids = indices([int(self.sequences[r][p]) for r, p in zip(rows, places, strict=True)])
            starts = indices(list(itertools.accumulate(counts, initial=0)))
            batch = PagedBatch(pools[0], tables, indices(places), indices(rows), starts)
            batches = [replace(batch, kv=pool) for pool in pools]
            inputs = Inputs(ids, batch.positions, batches, indices(list(range(len(ids)))))
            for row, lines in enumerate(model.logits(model.forward(inputs)).split(list(counts))):
                logits[row].append(lines)
                done[row] += len(lines)
        return torch.cat([*logits[0], *logits[1]])
