"""The parts that a decoder is made of. They know nothing of ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ...kernels.interface import (
    Activation,
    HeadNorm,
    Kernels,
    LatentRotary,
    Linear,
    LinearStack,
    PagedBatch,
    Routing,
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
Lookup = Callable[[Kernels, Tensor], Tensor]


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
class Table:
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


@dataclass(frozen=True)
class Attention:
    qkv: Projection
    head_norm: HeadNorm | None
    output: Projection
    angles: Tensor
    scale: float
    soft_cap: float = 0.0

    def __call__(self, kernels: Kernels, x: Tensor, step: Step) -> Tensor:
        qkv = self.qkv(kernels, x, step)
        inputs, cache = step.inputs, (step.batch, step.cache_layer)
        angles = self.angles if inputs.angles is None else inputs.angles
        kernels.rotary_cache_write(qkv, angles, self.head_norm, *cache)
        if inputs.spans is None:
            mixed = kernels.attention(qkv, *cache, self.scale, self.soft_cap)
        else:
            mixed = kernels.span_attention(qkv, inputs.spans[0], *cache, self.scale)
        return self.output(kernels, mixed, step)


@dataclass(frozen=True)
class CrossAttention:
    """Its keys and values lie where the layer's own would, at the encoder's positions."""

    norm: Norm
    query: Linear
    key_value: Linear
    output: Linear
    scale: float

    def store(self, kernels: Kernels, encoded: Tensor, batch: PagedBatch, layer: int) -> None:
        no_angles = encoded.new_empty(0, 0)
        keys_and_values = kernels.linear(encoded, self.key_value)
        kernels.rotary_cache_write(keys_and_values, no_angles, None, batch, layer)

    def __call__(self, kernels: Kernels, x: Tensor, step: Step) -> Tensor:
        assert step.inputs.spans is not None
        queries, cache = kernels.linear(x, self.query), (step.batch, step.cache_layer)
        mixed = kernels.span_attention(queries, step.inputs.spans[1], *cache, self.scale)
        return kernels.linear(mixed, self.output)


@dataclass(frozen=True)
class LatentAttention:
    """No key or value is ever made. The matrices that would make them go to queries and outputs."""

    query_down: tuple[Linear, Norm] | None
    query: Linear
    latent: Linear
    rotary: LatentRotary
    keys: LinearStack  # transposed
    values: LinearStack
    output: Linear
    scale: float

    def __call__(self, kernels: Kernels, x: Tensor, step: Step) -> Tensor:
        latents, cache = kernels.linear(x, self.latent), (step.batch, step.cache_layer)
        if self.query_down is not None:
            down, norm = self.query_down
            x = norm(kernels, kernels.linear(x, down))
        queries = kernels.linear(x, self.query)
        kernels.latent_cache_write(queries, latents, self.rotary, *cache)
        absorbed, num_heads = kernels.linear_by_head(queries, self.keys), self.rotary.num_heads
        mixed = kernels.latent_attention(absorbed, queries, num_heads, *cache, self.scale)
        return kernels.linear(kernels.linear_by_head(mixed, self.values), self.output)


@dataclass(frozen=True)
class Mlp:
    gate_up: Projection
    down: Projection
    activation: Activation
    is_gated: bool

    def __call__(self, kernels: Kernels, x: Tensor, step: Step) -> Tensor:
        inner = kernels.activate(self.gate_up(kernels, x, step), self.activation, self.is_gated)
        return self.down(kernels, inner, step)


@dataclass(frozen=True)
class Mixture:
    """A run of experts. Any other that a token chooses adds nothing."""

    router: Linear
    routing: Routing
    load: Tensor
    gate_up: LinearStack
    down: LinearStack
    first_expert: int
    shared: Mlp | None

    def __call__(self, kernels: Kernels, x: Tensor, step: Step) -> Tensor:
        logits = kernels.linear(x, self.router)
        chosen = kernels.route(logits, self.routing, self.load, step.inputs.position_ids)
        mixed = kernels.mix_experts(x, *chosen, self.gate_up, self.down, self.first_expert)
        if self.shared is not None:
            kernels.add(mixed, self.shared(kernels, x, step))
        return mixed


@dataclass(frozen=True)
class Layer:
    index: int  # in the whole model
    attention_norm: Norm
    attention: Part
    mlp_norm: Norm
    mlp: Part
    cross: CrossAttention | None = None
