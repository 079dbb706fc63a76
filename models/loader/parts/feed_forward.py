"""Building a dense MLP, and a mixture of experts."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from splitserve.v1 import adapters_pb2 as pb

from ....kernels.interface import ClampedSwiglu, Linear, Routing
from ...config.decoder_config import Experts
from ...config.sharding import intermediate_range
from ...layers.common import Norm, Projection
from ...layers.mlp import Mlp, MoeBlock, MoeNorms
from ...weights.lora import GATE_UP
from ...weights.slices import Slice, merged_slices
from .context import BuildContext


def mlp(context: BuildContext, prefix: str, size: int, layer: int | None = None) -> Mlp:
    """A dense MLP. With no `layer`, it takes no LoRA."""
    c, split, packer = context.config, context.shard.tensor, context.packer
    inner, names = intermediate_range(c, size, split), (*c.names.gate_up, c.names.down)
    gate_up, down = _slices(context, prefix, names, c.hidden_size, size, inner)
    hidden, up_site, down_site = range(c.hidden_size), None, None
    if layer is not None:
        modules = GATE_UP if c.is_gated else GATE_UP[1:]
        up_site = context.add_site(layer, hidden, dict.fromkeys(modules, inner))
        down_site = context.add_site(layer, inner, {pb.LORA_MODULE_MLP_DOWN: hidden})
    up_matrix = packer.linear(*gate_up, has_bias=c.has_mlp_bias)
    down_matrix = packer.linear(*down, has_bias=c.has_mlp_bias, adds_bias=split.part == 0)
    projections = Projection(up_matrix, up_site), Projection(down_matrix, down_site)
    return Mlp(*projections, c.activation, c.is_gated)


def mixture(context: BuildContext, index: int, e: Experts) -> MoeBlock:
    c, packer, shard = context.config, context.packer, context.shard
    names, own = c.names.mixture_of(index), shard.experts.of(e.num_experts)
    sizes = e.latent_size or c.hidden_size, e.intermediate_size
    inner = intermediate_range(c, e.intermediate_size, shard.within_expert)
    slices = [_slices(context, f"{names.experts}.{i}", names.matrices, *sizes, inner) for i in own]
    bias = packer.float32_vector(names.router_bias, e.num_experts) if e.has_bias else None
    shared = mlp(context, names.shared, e.shared_size) if e.shared_size else None
    shared_gate = None
    if shared is not None and e.has_shared_gate:
        shared_gate = packer.router(Slice.of(f"{names.shared}_gate", 1, c.hidden_size))
    groups = e.num_groups, e.top_groups, e.experts_per_group_score
    norms, scales = _norms_and_scales(context, index, e) if e.are_beside_mlp else (None, None)
    stack = functools.partial(context.experts_packer.stack, has_bias=e.has_linear_bias)
    router = Slice.of(names.router, e.num_experts, c.hidden_size)
    return MoeBlock(
        router=packer.router(router, has_bias=e.has_linear_bias),
        routing=Routing(e.top_k, e.scoring, bias, *groups, e.normalizes, e.scale, scales),
        load=torch.zeros(e.num_experts, dtype=torch.int64, device=context.device),
        gate_up=stack([gate_up for gate_up, _ in slices]),
        down=stack([down for _, down in slices], adds_bias=shard.within_expert.part == 0),
        first_expert=own.start,
        activation=ClampedSwiglu(*e.clamped_swiglu) if e.clamped_swiglu else c.activation,
        shared=shared,
        shared_gate=shared_gate,
        latent=_latent(context, names.module, e.latent_size) if e.latent_size else None,
        weighs_inputs=e.weighs_inputs,
        norms=norms,
    )


def _norms_and_scales(context: BuildContext, index: int, e: Experts) -> tuple[MoeNorms, Tensor]:
    c, packer, prefix = context.config, context.packer, f"{context.config.names.layers}.{index}"
    router = Norm(packer.vector(f"{prefix}.router.scale", c.hidden_size), c.norm_eps)
    norms = MoeNorms(router, context.norm(f"{prefix}.{c.names.mlp_norm}_2"), c.hidden_size**-0.5)
    return norms, packer.float32_vector(f"{prefix}.router.per_expert_scale", e.num_experts)


def _latent(context: BuildContext, module: str, size: int) -> tuple[Linear, Linear]:
    """Every rank has both matrices whole, and one adds the second's bias."""
    c, linear, adds_bias = context.config, context.packer.linear, context.shard.tensor.part == 0
    down = Slice.of(f"{module}.fc1_latent_proj", size, c.hidden_size)
    up = Slice.of(f"{module}.fc2_latent_proj", c.hidden_size, size)
    has_bias = c.has_mlp_bias
    return linear(down, has_bias=has_bias), linear(up, has_bias=has_bias, adds_bias=adds_bias)


def _slices(
    context: BuildContext, prefix: str, names: Sequence[str], width: int, size: int, inner: range
) -> tuple[list[Slice], list[Slice]]:
    """Of an MLP from `width` elements to `size` and back. The last name is that of the way back."""
    *gate_up, down = (f"{prefix}.{name}" for name in names)
    outputs = [(size, inner)] * (2 if context.config.is_gated else 1)
    return merged_slices(gate_up, outputs, width), [Slice.of(down, width, size, columns=inner)]
