"""The feed-forward layers: a dense MLP, and a mixture of experts."""

from dataclasses import dataclass

from torch import Tensor

from ...kernels.interface import (
    Activation,
    Kernels,
    Linear,
    LinearStack,
    Routing,
)
from .common import LayerStep, Projection


@dataclass(frozen=True)
class Mlp:
    gate_up: Projection
    down: Projection
    activation: Activation
    is_gated: bool

    def __call__(self, kernels: Kernels, x: Tensor, step: LayerStep) -> Tensor:
        inner = kernels.activate(self.gate_up(kernels, x, step), self.activation, self.is_gated)
        return self.down(kernels, inner, step)


@dataclass(frozen=True)
class MoeBlock:
    """This rank's experts. A token's choice of another rank's expert adds nothing here."""

    router: Linear
    routing: Routing
    load: Tensor
    gate_up: LinearStack
    down: LinearStack
    first_expert: int
    shared: Mlp | None

    def __call__(self, kernels: Kernels, x: Tensor, step: LayerStep) -> Tensor:
        logits = kernels.linear(x, self.router)
        chosen = kernels.route(logits, self.routing, self.load, step.inputs.position_ids)
        mixed = kernels.mix_experts(x, *chosen, self.gate_up, self.down, self.first_expert)
        if self.shared is not None:
            kernels.add(mixed, self.shared(kernels, x, step))
        return mixed
