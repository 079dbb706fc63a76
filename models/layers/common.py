"""What every kind of layer uses: its context in a step, linear projections and norms."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ...kernels.interface import (
    Kernels,
    Linear,
    PagedBatch,
)
from ...kernels.low_rank import LowRankBatch
from .model import Inputs


class Step(NamedTuple):
    """What one layer knows of a step."""

    inputs: Inputs
    batch: PagedBatch
    cache_layer: int  # the layer's index within the batch's cache group
    loras: LowRankBatch | None = None


Part = Callable[[Kernels, Tensor, Step], Tensor]


@dataclass(frozen=True)
class Projection:
    """A matrix, to whose product each token's LoRA adds."""

    matrix: Linear
    site: int | None  # None where no LoRA acts

    def __call__(self, kernels: Kernels, x: Tensor, step: Step) -> Tensor:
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
        """It adds `x` to the residual first."""
        return kernels.add_norm(x, residual, self.weight, self.eps, self.offset, self.bias)


@dataclass(frozen=True)
class Normed:
    """A part whose output has a norm of its own."""

    part: Part
    norm: Norm

    def __call__(self, kernels: Kernels, x: Tensor, step: Step) -> Tensor:
        return self.norm(kernels, self.part(kernels, x, step))
