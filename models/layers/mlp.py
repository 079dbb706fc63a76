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
    activation: Activation
    shared: Mlp | None
    shared_gate: Linear | None = None
    latent: tuple[Linear, Linear] | None = None  # to the experts' inputs, and from their outputs

    def __call__(self, kernels: Kernels, x: Tensor, step: LayerStep) -> Tensor:
        logits = kernels.linear(x, self.router)
        chosen = kernels.route(logits, self.routing, self.load, step.inputs.position_ids)
        experts = *chosen, self.gate_up, self.down, self.first_expert, self.activation
        if self.latent is None:
            mixed = kernels.mix_experts(x, *experts)
        else:
            down, up = self.latent
            mixed = kernels.linear(kernels.mix_experts(kernels.linear(x, down), *experts), up)
        if self.shared is not None:
            shared = self.shared(kernels, x, step)
            if self.shared_gate is not None:
                gates = kernels.linear(x, self.shared_gate)
                shared = kernels.gate(shared[:, None], gates[:, None], "sigmoid")
            kernels.add(mixed, shared)
        return mixed
