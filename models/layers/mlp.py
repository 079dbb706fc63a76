"""The feed-forward layers: a dense MLP, and a mixture of experts."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ...kernels.interface import (
    Activation,
    ClampedSwiglu,
    Kernels,
    Linear,
    LinearStack,
    Routing,
)
from .common import LayerStep, Norm, Projection


@dataclass(frozen=True)
class Mlp:
    gate_up: Projection
    down: Projection
    activation: Activation
    is_gated: bool

    def __call__(self, kernels: Kernels, x: Tensor, step: LayerStep) -> Tensor:
        inner = kernels.activate(self.gate_up(kernels, x, step), self.activation, self.is_gated)
        return self.down(kernels, inner, step)


class MoeNorms(NamedTuple):
    """For a router and experts that each norm the residual in their own way."""

    router: Norm
    experts: Norm
    logit_scale: float


@dataclass(frozen=True)
class MoeBlock:
    """This rank's experts. A token's choice of another rank's expert adds nothing here."""

    router: Linear
    routing: Routing
    load: Tensor
    gate_up: LinearStack
    down: LinearStack
    first_expert: int
    activation: Activation | ClampedSwiglu
    shared: Mlp | None
    shared_gate: Linear | None = None
    latent: tuple[Linear, Linear] | None = None  # to the experts' inputs, and from their outputs
    weighs_inputs: bool = False
    norms: MoeNorms | None = None

    def __call__(self, kernels: Kernels, x: Tensor, step: LayerStep) -> Tensor:
        if self.norms is None:
            logits = kernels.linear(x, self.router)
        else:
            logits = kernels.linear(self.norms.router(kernels, x), self.router)
            kernels.rescale(logits, self.norms.logit_scale)
            x = self.norms.experts(kernels, x)
        chosen = kernels.route(logits, self.routing, self.load, step.inputs.position_ids)
        kind = self.activation, self.weighs_inputs
        experts = *chosen, self.gate_up, self.down, self.first_expert, *kind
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
