"""Building self-attention, cross-attention and latent attention."""

from splitserve.v1 import adapters_pb2 as pb

from ....kernels.interface import HeadNorm, LatentRotary, Linear
from ...config.decoder_config import NO_ROTATION, CrossConfig, Latent
from ...layers.attention import Attention, CrossAttention, LatentAttention, OutputGate
from ...layers.common import Columns, Norm, Projection
from ...weights.lora import QKV
from ...weights.slices import Slice, merged_slices
from .context import BuildContext


def attention(context: BuildContext, prefix: str, index: int) -> Attention:
    c, packer, head_norm = context.config, context.packer, None
    keys = context.heads(c.num_kv_heads, c.head_size)
    outputs = [context.heads(c.num_heads, c.query_size), keys, keys]
    slices = merged_slices([f"{prefix}.{name}" for name in c.names.qkv], outputs, c.hidden_size)
    if c.has_head_norm:
        names = (f"{prefix}.{name}.weight" for name in c.names.head_norms)
        query, key = (packer.vector(name, c.head_size) for name in names)
        head_norm = HeadNorm(query, key, c.norm_eps, c.norm_offset)
    hidden, runs = range(c.hidden_size), [run for _, run in outputs]
    _, mixed = context.heads(c.num_heads, c.head_size)
    return Attention(
        qkv=Projection(
            packer.linear(*slices, has_bias=c.has_qkv_bias),
            context.add_site(index, hidden, dict(zip(QKV, runs, strict=True))),
        ),
        head_norm=head_norm,
        output=Projection(
            _output(context, prefix, c.head_size),
            context.add_site(index, mixed, {pb.LORA_MODULE_ATTN_DENSE: hidden}),
        ),
        angles=context.angles(c.rope_of(index), c.head_size),
        scale=c.attention_scale_of(index),
        soft_cap=c.attention_soft_cap,
        gate=_output_gate(c.head_size, *runs) if c.has_output_gate else None,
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


def _output_gate(head_size: int, queries: range, keys: range, values: range) -> OutputGate:
    heads = len(queries) // (2 * head_size), head_size, 2 * head_size
    rest = Columns.run(len(queries), len(keys) + len(values))
    return OutputGate(Columns(0, *heads), Columns(head_size, *heads), rest)


def _output(context: BuildContext, prefix: str, head_size: int) -> Linear:
    c, adds_bias = context.config, context.shard.heads.part == 0
    size, columns = context.heads(c.num_heads, head_size)
    piece = Slice.of(f"{prefix}.{c.names.output}", c.hidden_size, size, columns=columns)
    return context.packer.linear(piece, has_bias=c.has_output_bias, adds_bias=adds_bias)
