"""Wrappers that combine the ranks' sharded layers, for tensor parallelism and attention DP."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...kernels.interface import Kernels
from .common import LayerStep, Sublayer
from .embedding import Lookup
from .model import SumOverRanks


@dataclass(frozen=True)
class AllReduced:
    """Sums a sublayer over ranks, each of which has some heads, MLP columns or experts."""

    part: Sublayer
    sum_over_ranks: SumOverRanks

    def __call__(self, kernels: Kernels, x: Tensor, step: LayerStep) -> Tensor:
        return self.sum_over_ranks(self.part(kernels, x, step))


@dataclass(frozen=True)
class DataParallelAttention:
    """Attends for this rank's own tokens. Those of other ranks get zeros."""

    part: Sublayer

    def __call__(self, kernels: Kernels, x: Tensor, step: LayerStep) -> Tensor:
        own, out = step.inputs.own, torch.zeros_like(x)
        assert own is not None
        if len(x[own]):
            out[own] = self.part(kernels, x[own], _with_loras_of(own, step))
        return out


@dataclass(frozen=True)
class ChunkedMlp:
    """Runs all DP ranks' tokens in chunks, so that it needs only one rank's working memory."""

    part: Sublayer

    def __call__(self, kernels: Kernels, x: Tensor, step: LayerStep) -> Tensor:
        most = step.inputs.max_mlp_tokens
        if most is None or len(x) <= most:
            return self.part(kernels, x, step)
        out = torch.empty_like(x)
        for start in range(0, len(x), most):
            tokens = slice(start, start + most)
            inputs = replace(step.inputs, position_ids=step.inputs.position_ids[tokens])
            own = _with_loras_of(tokens, step)._replace(inputs=inputs)
            out[tokens] = self.part(kernels, x[tokens], own)
        return out


def _with_loras_of(tokens: slice, step: LayerStep) -> LayerStep:
    if step.loras is None:
        return step
    return step._replace(loras=replace(step.loras, token_slots=step.loras.token_slots[tokens]))


@dataclass(frozen=True)
class VocabParallelLookup:
    """Each rank has part of the vocabulary. No shape depends on the tokens, as a graph needs."""

    lookup: Lookup
    vocabulary: range
    sum_over_ranks: SumOverRanks

    def __call__(self, kernels: Kernels, token_ids: Tensor) -> Tensor:
        shifted = token_ids - self.vocabulary.start
        nearest = shifted.clamp(0, len(self.vocabulary) - 1)
        rows = self.lookup(kernels, nearest).masked_fill_((nearest != shifted)[:, None], 0)
        return self.sum_over_ranks(rows)
