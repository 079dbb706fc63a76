"""Wrappers that make one rank's plain parts, built from slices of weights, add up to the whole."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...kernels.interface import Kernels
from .common import Part, Step
from .embedding import Lookup
from .model import SumOverRanks


@dataclass(frozen=True)
class Summed:
    """Each rank has some of the heads, of an MLP's inner elements, or of the experts."""

    part: Part
    sum_over_ranks: SumOverRanks

    def __call__(self, kernels: Kernels, x: Tensor, step: Step) -> Tensor:
        return self.sum_over_ranks(self.part(kernels, x, step))


@dataclass(frozen=True)
class OnOwnTokens:
    """Attention DP: the other tokens are other ranks' business, and get zeros here."""

    part: Part

    def __call__(self, kernels: Kernels, x: Tensor, step: Step) -> Tensor:
        own, out = step.inputs.own, torch.zeros_like(x)
        assert own is not None
        if len(x[own]):
            out[own] = self.part(kernels, x[own], _with_loras_of(own, step))
        return out


@dataclass(frozen=True)
class InSlices:
    """Attention DP: an MLP gets all ranks' tokens, but needs the working memory of one rank's."""

    part: Part

    def __call__(self, kernels: Kernels, x: Tensor, step: Step) -> Tensor:
        most = step.inputs.most_mlp_tokens
        if most is None or len(x) <= most:
            return self.part(kernels, x, step)
        out = torch.empty_like(x)
        for start in range(0, len(x), most):
            tokens = slice(start, start + most)
            inputs = replace(step.inputs, position_ids=step.inputs.position_ids[tokens])
            own = _with_loras_of(tokens, step)._replace(inputs=inputs)
            out[tokens] = self.part(kernels, x[tokens], own)
        return out


def _with_loras_of(tokens: slice, step: Step) -> Step:
    if step.loras is None:
        return step
    return step._replace(loras=replace(step.loras, token_slots=step.loras.token_slots[tokens]))


@dataclass(frozen=True)
class SummedLookup:
    """Each rank has a run of the vocabulary. No shape depends on the tokens, as a graph needs."""

    lookup: Lookup
    vocabulary: range
    sum_over_ranks: SumOverRanks

    def __call__(self, kernels: Kernels, token_ids: Tensor) -> Tensor:
        shifted = token_ids - self.vocabulary.start
        nearest = shifted.clamp(0, len(self.vocabulary) - 1)
        rows = self.lookup(kernels, nearest).masked_fill_((nearest != shifted)[:, None], 0)
        return self.sum_over_ranks(rows)
