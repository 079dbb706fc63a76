"""The attention layers: self-attention, cross-attention and latent attention (MLA)."""

from dataclasses import dataclass, replace

from torch import Tensor

from ...kernels.interface import (
    PLAIN_ROTARY,
    HeadNorm,
    Kernels,
    LatentRotary,
    Linear,
    LinearStack,
    PagedBatch,
    RotaryOptions,
)
from .common import Columns, LayerStep, Norm, Projection
from .model import SumOverRanks


@dataclass(frozen=True)
class NormAcrossHeads:
    """One RMS norm over all of a token's queries, and one over its keys, on whichever rank."""

    norm: HeadNorm  # with the weights of this rank's heads
    num_ranks: int = 1
    sum_over_ranks: SumOverRanks | None = None

    def __call__(self, kernels: Kernels, qkv: Tensor) -> None:
        means = kernels.mean_squares(qkv, self.norm, self.num_ranks)
        if self.sum_over_ranks is not None:
            means = self.sum_over_ranks(means)
        kernels.norm_across_heads(qkv, means, self.norm)


@dataclass(frozen=True)
class Attention:
    qkv: Projection
    head_norm: HeadNorm | None
    output: Projection
    angles: Tensor
    scale: float
    soft_cap: float = 0.0
    rotary: RotaryOptions = PLAIN_ROTARY
    parts: tuple[Columns, ...] = ()  # of the product, if it is not queries, keys and values in turn
    gates: Columns | None = None  # of the product too, for the output
    norm: NormAcrossHeads | None = None
    sink_logits: Tensor | None = None
    is_bidirectional: bool = False  # within an image

    def __call__(self, kernels: Kernels, x: Tensor, step: LayerStep) -> Tensor:
        qkv = self.qkv(kernels, x, step)
        gates = self.gates and self.gates.of(qkv)
        if self.parts:
            qkv = kernels.concatenate(*(columns.of(qkv) for columns in self.parts))
        if self.norm is not None:
            self.norm(kernels, qkv)
        inputs, cache = step.inputs, (step.batch, step.cache_layer)
        angles = self.angles if inputs.angles is None else inputs.angles
        kernels.rotary_cache_write(qkv, angles, self.head_norm, *cache, self.rotary)
        if self.is_bidirectional:  # even with no image, so that a GPU needs no other kernel for one
            lasts = step.batch.positions if inputs.last_keys is None else inputs.last_keys
            cache = replace(step.batch, last_keys=lasts), step.cache_layer
        if inputs.spans is None:
            mixed = kernels.attention(qkv, *cache, self.scale, self.soft_cap, self.sink_logits)
        else:
            mixed = kernels.span_attention(qkv, inputs.spans[0], *cache, self.scale)
        if gates is not None:
            mixed = kernels.gate(mixed.view(gates.shape), gates, "sigmoid")
        return self.output(kernels, mixed, step)


@dataclass(frozen=True)
class CrossAttention:
    """Its KV is stored in the layer's own cache, at the encoder's positions."""

    norm: Norm
    query: Linear
    key_value: Linear
    output: Linear
    scale: float

    def store(self, kernels: Kernels, encoded: Tensor, batch: PagedBatch, layer: int) -> None:
        no_angles = encoded.new_empty(0, 0)
        keys_and_values = kernels.linear(encoded, self.key_value)
        kernels.rotary_cache_write(keys_and_values, no_angles, None, batch, layer)

    def __call__(self, kernels: Kernels, x: Tensor, step: LayerStep) -> Tensor:
        assert step.inputs.spans is not None
        queries, cache = kernels.linear(x, self.query), (step.batch, step.cache_layer)
        mixed = kernels.span_attention(queries, step.inputs.spans[1], *cache, self.scale)
        return kernels.linear(mixed, self.output)


@dataclass(frozen=True)
class LatentAttention:
    """MLA with absorbed weights: the key and value matrices act on queries and outputs."""

    query_down: tuple[Linear, Norm] | None
    query: Linear
    latent: Linear
    rotary: LatentRotary
    keys: LinearStack  # transposed
    values: LinearStack
    output: Linear
    scale: float

    def __call__(self, kernels: Kernels, x: Tensor, step: LayerStep) -> Tensor:
        latents, cache = kernels.linear(x, self.latent), (step.batch, step.cache_layer)
        if self.query_down is not None:
            down, norm = self.query_down
            x = norm(kernels, kernels.linear(x, down))
        queries = kernels.linear(x, self.query)
        kernels.latent_cache_write(queries, latents, self.rotary, *cache)
        absorbed, num_heads = kernels.linear_by_head(queries, self.keys), self.rotary.num_heads
        mixed = kernels.latent_attention(absorbed, queries, num_heads, *cache, self.scale)
        return kernels.linear(kernels.linear_by_head(mixed, self.values), self.output)
