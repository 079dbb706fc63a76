"""The layers that keep a recurrent state in place of KV."""

from dataclasses import dataclass
from functools import reduce

from torch import Tensor

from ...kernels.interface import Conv, GatedNorm, Kernels, Linear, Scan
from .common import Columns, LayerStep

Input = tuple[int, Columns]
"""Which of a layer's projections has an input, and where."""


@dataclass(frozen=True)
class LinearAttention:
    """Gated DeltaNet, Kimi delta attention or Mamba-2, whose C, B and x are q, k and v."""

    projections: tuple[tuple[Linear, ...], ...]  # each is one matrix, or two of low rank
    convs: tuple[tuple[Input, Conv], ...]  # of the queries, the keys and the values
    steps: Input
    betas: Input | None
    rule: Scan
    gates: Input
    norm: GatedNorm
    own_columns: Columns | None  # this rank's part of the result, if others have its head too
    output: Linear

    def __call__(self, kernels: Kernels, x: Tensor, step: LayerStep) -> Tensor:
        projected = [reduce(kernels.linear, matrices, x) for matrices in self.projections]

        def view(wanted: Input) -> Tensor:
            return wanted[1].of(projected[wanted[0]])

        cache, betas = (step.batch, step.cache_layer), self.betas and view(self.betas)
        queries, keys, values = (kernels.causal_conv(view(i), c, *cache) for i, c in self.convs)
        x = kernels.scan(queries, keys, values, view(self.steps), betas, self.rule, *cache)
        del queries, keys, values
        x = kernels.gated_norm(x, view(self.gates), self.norm)
        if self.own_columns is not None:
            x = kernels.concatenate(self.own_columns.of(x))
        return kernels.linear(x, self.output)


@dataclass(frozen=True)
class ShortConv:
    """LFM2's convolution, with a gate before it and one after it."""

    projection: Linear
    num_heads: int
    conv: Conv
    output: Linear

    def __call__(self, kernels: Kernels, x: Tensor, step: LayerStep) -> Tensor:
        shape = (self.num_heads, -1)
        before, after, x = kernels.linear(x, self.projection).unflatten(1, (3, *shape)).unbind(1)
        x = kernels.gate(x, before, "identity").unflatten(1, shape)
        x = kernels.causal_conv(x, self.conv, step.batch, step.cache_layer).unflatten(1, shape)
        return kernels.linear(kernels.gate(x, after, "identity"), self.output)
