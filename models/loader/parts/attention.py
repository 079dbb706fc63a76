"""Building self-attention, cross-attention and latent attention."""

from collections.abc import Sequence

import torch

from splitserve.v1 import adapters_pb2 as pb

from ....kernels.interface import HeadNorm, LatentRotary, Linear, RotaryOptions
from ...config.decoder_config import NO_ROTATION, CrossConfig, Latent
from ...layers.attention import Attention, CrossAttention, LatentAttention, NormAcrossHeads
from ...layers.common import Columns, Norm, Projection
from ...layers.model import SumOverRanks
from ...weights.lora import QKV
from ...weights.slices import Slice, merged_slices
from .context import BuildContext


def attention(
    context: BuildContext, prefix: str, index: int, sum_over_ranks: SumOverRanks | None
) -> Attention:
    """`sum_over_ranks` is None if this rank has all heads."""
    c, size = context.config, context.config.heads_of(index).size
    outputs = [context.heads(*each) for each in c.qkv_of(index)]
    modules = [f"{prefix}.{name}" for name in c.names.qkv[: len(outputs)]]
    hidden, runs = range(c.hidden_size), [run for _, run in outputs]
    _, mixed = context.heads(c.num_heads, size)
    slices = merged_slices(modules, outputs, c.hidden_size)
    qkv = context.packer.linear(*slices, has_bias=c.has_qkv_bias)
    norm = sink_logits = scales = None
    if c.has_norm_across_heads:
        norm = _norm_across_heads(context, prefix, outputs, sum_over_ranks)
    if c.has_sink_logits:
        own = context.shard.heads.of(c.num_heads)
        (sink_logits,) = context.float32_runs(f"{prefix}.self_attn.sinks", (c.num_heads,), own)
    if c.query_scaling and index in c.query_scaling.layers:
        scales = context.query_scales
    parts, gates = _find_heads(context, index, [len(run) for run in runs])
    return Attention(
        qkv=Projection(qkv, context.add_site(index, hidden, dict(zip(QKV, runs, strict=False)))),
        head_norm=_head_norm(context, prefix, index),
        output=Projection(
            _output(context, prefix, size),
            context.add_site(index, mixed, {pb.LORA_MODULE_ATTN_DENSE: hidden}),
        ),
        angles=context.angles(c.rope_of(index), size),
        scale=c.attention_scale_of(index),
        soft_cap=c.attention_soft_cap,
        rotary=RotaryOptions(c.has_interleaved_rope, scales, stores=not c.borrows_kv(index)),
        parts=parts,
        gates=gates,
        norm=norm,
        sink_logits=sink_logits,
        is_bidirectional=index in c.bidirectional_layers,
    )


def cross_attention(
    context: BuildContext, prefix: str, index: int, cross: CrossConfig
) -> CrossAttention:
    c, linear = context.config, context.packer.linear
    *qkv, output = (f"{prefix}.{name}" for name in cross.qkvo)
    width = c.num_heads * c.head_size
    query, *key_value = (Slice.of(module, width, c.hidden_size) for module in qkv)
    return CrossAttention(
        context.norm(f"{prefix}.{cross.norm}"),
        linear(query, has_bias=c.has_qkv_bias),
        linear(*key_value, has_bias=c.has_qkv_bias),
        linear(Slice.of(output, c.hidden_size, width), has_bias=c.has_output_bias),
        c.attention_scale_of(index),
    )


def latent_attention(
    context: BuildContext, prefix: str, index: int, latent: Latent
) -> LatentAttention:
    c, packer, own = context.config, context.packer, f"{prefix}.self_attn"

    def down(name: str, size: int) -> Linear:
        piece = Slice.of(f"{own}.{name}", size, c.hidden_size)
        return packer.linear(piece, has_bias=c.has_qkv_bias)

    def up(name: str, head_size: int, rank: int) -> Slice:
        size, rows = context.heads(c.num_heads, head_size)
        return Slice.of(f"{own}.{name}", size, rank, rows=rows)

    query_down, query = None, up("q_proj", c.head_size, c.hidden_size)
    if rank := latent.query_rank:
        norm = Norm(packer.vector(f"{own}.q_a_layernorm.weight", rank), latent.norm_eps)
        query_down, query = (down("q_a_proj", rank), norm), up("q_b_proj", c.head_size, rank)
    rotary = LatentRotary(
        num_heads=len(context.shard.heads.of(c.num_heads)),
        angles=context.angles(c.rope or NO_ROTATION, latent.rotary_size),
        is_interleaved=latent.is_interleaved,
        norm_weight=packer.vector(f"{own}.kv_a_layernorm.weight", latent.rank),
        eps=latent.norm_eps,
    )
    sizes = c.head_size - latent.rotary_size, latent.value_size
    return LatentAttention(
        query_down,
        packer.linear(query),
        down("kv_a_proj_with_mqa", latent.rank + latent.rotary_size),
        rotary,
        *packer.by_head(up("kv_b_proj", sum(sizes), latent.rank), *sizes),
        output=_output(context, prefix, latent.value_size),
        scale=c.attention_scale_of(index),
    )


def _head_norm(context: BuildContext, prefix: str, index: int) -> HeadNorm | None:
    c, size = context.config, context.config.heads_of(index).size
    if not c.has_head_norm or index in c.layers_without_rope:
        return None
    names = c.names.head_norms[: len(c.qkv_of(index))]  # a borrower has none for keys
    weights = [context.packer.vector(f"{prefix}.{name}.weight", size) for name in names]
    weights = weights or [torch.ones(size, device=context.device)]
    return HeadNorm(weights[0], weights[-1], c.norm_eps, c.norm_offset, c.has_value_norm)


def _norm_across_heads(
    context: BuildContext,
    prefix: str,
    outputs: Sequence[tuple[int, range]],
    sum_over_ranks: SumOverRanks | None,
) -> NormAcrossHeads:
    c, num_ranks = context.config, context.shard.heads.num_parts
    (query,), (key,) = (
        context.float32_runs(f"{prefix}.{name}.weight", (size,), run)
        for name, (size, run) in zip(c.names.head_norms, outputs, strict=False)
    )
    return NormAcrossHeads(HeadNorm(query, key, c.norm_eps), num_ranks, sum_over_ranks)


def _find_heads(
    context: BuildContext, index: int, widths: Sequence[int]
) -> tuple[tuple[Columns, ...], Columns | None]:
    """`Attention.parts` and `gates`, for a product of matrices with so many outputs."""
    c, (num_kv_heads, size, keys_are_values) = context.config, context.config.heads_of(index)
    queries, *others = widths
    if c.has_output_gate:
        heads = queries // (2 * size), size, 2 * size
        return (Columns(0, *heads), Columns.run(queries, sum(others))), Columns(size, *heads)
    if c.borrows_kv(index):  # the kernels want room for keys and values, which they do not read
        filler = Columns(0, 2 * len(context.shard.heads.of(num_kv_heads)), size, 0)
        return (Columns.run(0, queries), filler), None
    if keys_are_values:
        return (Columns.run(0, sum(widths)), Columns.run(queries, *others)), None
    return (), None


def _output(context: BuildContext, prefix: str, head_size: int) -> Linear:
    c, adds_bias = context.config, context.shard.heads.part == 0
    size, columns = context.heads(c.num_heads, head_size)
    piece = Slice.of(f"{prefix}.{c.names.output}", c.hidden_size, size, columns=columns)
    return context.packer.linear(piece, has_bias=c.has_output_bias, adds_bias=adds_bias)
