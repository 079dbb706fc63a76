"""Per-layer embeddings: a short vector that a token has for each layer, besides its residual."""

from dataclasses import dataclass

from torch import Tensor

from ...kernels.interface import Activation, Kernels, Linear
from .common import Columns, LayerStep, Norm
from .embedding import Lookup


@dataclass(frozen=True)
class PerLayerEmbedding:
    """The vectors of a stage's layers, side by side.

    Each is a row of a table plus a normed projection of the token's embedding. A virtual token
    has the id 0, and so that row.
    """

    tokens: Lookup
    scale: float  # of a row
    projection: Linear
    norm: Norm

    def __call__(self, kernels: Kernels, token_ids: Tensor, embedded: Tensor) -> Tensor:
        """`embedded` is an activation, and so is the result."""
        rows, size = self.tokens(kernels, token_ids), len(self.norm.weight)
        kernels.rescale(rows, self.scale)
        projected = kernels.linear(embedded, self.projection)
        kernels.rescale(projected, embedded.shape[1] ** -0.5)
        kernels.add(rows.view(-1, size), self.norm(kernels, projected.view(-1, size)))
        kernels.rescale(rows, 0.5**0.5)
        return rows.to(embedded.dtype)


@dataclass(frozen=True)
class PerLayerInput:
    """The sublayer in which the residual gates one layer's vector, and takes it in."""

    columns: Columns
    gate: Linear
    activation: Activation
    output: Linear

    def __call__(self, kernels: Kernels, x: Tensor, step: LayerStep) -> Tensor:
        assert step.per_layer is not None
        own, gates = self.columns.of(step.per_layer), kernels.linear(x, self.gate)[:, None]
        return kernels.linear(kernels.gate(own, gates, self.activation), self.output)
