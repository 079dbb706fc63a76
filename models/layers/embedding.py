"""The input embedding: token ids to the first residual."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from ...kernels.interface import (
    Kernels,
    Linear,
)
from .model import Inputs

Lookup = Callable[[Kernels, Tensor], Tensor]


@dataclass(frozen=True)
class EmbeddingTable:
    matrix: Linear

    def __call__(self, kernels: Kernels, token_ids: Tensor) -> Tensor:
        return kernels.embed(token_ids, self.matrix)


@dataclass(frozen=True)
class Embedding:
    tokens: Lookup
    site: int
    scale: float = 1.0
    positions: Tensor | None = None  # a spare row lies before the first, for `PADDING` to read

    def __call__(self, kernels: Kernels, inputs: Inputs) -> Tensor:
        residual = self.tokens(kernels, inputs.token_ids)
        if inputs.loras is not None and inputs.lora_rows is not None:
            rows = kernels.take_rows(*inputs.lora_rows)
            kernels.add_low_rank(residual, rows, inputs.loras[0], self.site)
        if self.scale != 1:
            kernels.rescale(residual, self.scale)
        if inputs.embeddings is not None:
            # On a GPU they take memory only here, and not beside the layers' own.
            indices, rows = inputs.embeddings
            kernels.put_rows(residual, indices, rows.to(residual.device, non_blocking=True))
        if self.positions is not None:
            kernels.add(residual, kernels.take_rows(self.positions, inputs.position_ids))
        return residual
