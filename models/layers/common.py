"""What every kind of layer uses: its context in a step, linear projections and norms."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.interface import (
    Kernels,
    Linear,
    PagedBatch,
)
from ...kernels.low_rank import LowRankBatch
from .model import Inputs


class LayerStep(NamedTuple):
    """What one layer knows of a step."""

    inputs: Inputs
    batch: PagedBatch
    cache_layer: int  # the layer's index within the batch's cache group
    loras: LowRankBatch | None = None
    per_layer: Tensor | None = None  # see `PerLayerEmbedding`


Sublayer = Callable[[Kernels, Tensor, LayerStep], Tensor]


class Columns(NamedTuple):
    """Where an activation has one of several things that a single product computes."""

    start: int
    num_heads: int
    size: int
    stride: int  # from one head's first column to the next's

    @classmethod
    def run(cls, start: int, size: int) -> "Columns":
        return cls(start, 1, size, size)

    def of(self, x: Tensor) -> Tensor:
        """A view, as `[token, head, size]`."""
        shape, strides = (len(x), self.num_heads, self.size), (x.shape[1], self.stride, 1)
        return x.as_strided(shape, strides, x.storage_offset() + self.start)


@dataclass(frozen=True)
class Projection:
    """A linear layer, plus each token's LoRA."""

    matrix: Linear
    site: int | None  # None where no LoRA acts

    def __call__(self, kernels: Kernels, x: Tensor, step: LayerStep) -> Tensor:
        out = kernels.linear(x, self.matrix)
        if step.loras is not None and self.site is not None:
            kernels.add_low_rank(out, x, step.loras, self.site)
        return out


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    eps: float
    offset: float = 0.0
    bias: Tensor | None = None

    def __call__(self, kernels: Kernels, residual: Tensor, x: Tensor | None = None) -> Tensor:
        """Add `x` to the residual in place, and return the norm of the sum."""
        return kernels.add_norm(x, residual, self.weight, self.eps, self.offset, self.bias)


@dataclass(frozen=True)
class NoNorm:
    """In place of the `Norm` before a sublayer that reads the residual as it is."""

    dtype: torch.dtype  # of activations

    def __call__(self, kernels: Kernels, residual: Tensor, x: Tensor | None = None) -> Tensor:
        if x is not None:
            kernels.add(residual, x)
        return residual.to(self.dtype)


@dataclass(frozen=True)
class PreNorm:
    """A sublayer with a norm of its own on its input."""

    norm: Norm
    part: Sublayer

    def __call__(self, kernels: Kernels, x: Tensor, step: LayerStep) -> Tensor:
        return self.part(kernels, self.norm(kernels, x), step)


@dataclass(frozen=True)
class SideBySide:
    """The sum of two sublayers with one input."""

    first: Sublayer
    second: Sublayer

    def __call__(self, kernels: Kernels, x: Tensor, step: LayerStep) -> Tensor:
        kernels.add(out := self.first(kernels, x, step), self.second(kernels, x, step))
        return out


@dataclass(frozen=True)
class PostNorm:
    """A sublayer with a norm on its output."""

    part: Sublayer
    norm: Norm

    def __call__(self, kernels: Kernels, x: Tensor, step: LayerStep) -> Tensor:
        return self.norm(kernels, self.part(kernels, x, step))


@dataclass(frozen=True)
class Scaled:
    """A sublayer with a multiplier on its output."""

    part: Sublayer
    factor: float

    def __call__(self, kernels: Kernels, x: Tensor, step: LayerStep) -> Tensor:
        kernels.rescale(out := self.part(kernels, x, step), self.factor)
        return out
