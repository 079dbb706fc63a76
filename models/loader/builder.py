"""Building one rank's layers from the weights that a config names."""

import functools

import torch
from torch import Tensor

from splitserve.v1 import adapters_pb2 as pb

from ...core.config.parallel import Shard, Split
from ...core.config.settings import Quantization
from ...kernels.interface import HeadNorm, Kernels, LatentRotary, Linear, Routing
from ..config.decoder_config import CrossConfig, DecoderConfig, Experts, Latent, Rope
from ..config.sharding import intermediate_range
from ..layers.attention import Attention, CrossAttention, LatentAttention
from ..layers.common import Norm, PostNorm, Projection, Sublayer
from ..layers.decoder import Layer
from ..layers.embedding import Embedding, EmbeddingTable, Lookup
from ..layers.mlp import Mlp, MoeBlock
from ..layers.model import SumOverRanks
from ..layers.parallel import AllReduced, ChunkedMlp, DataParallelAttention, VocabParallelLookup
from ..layers.rope import rotation_table
from ..weights.lora import GATE_UP, QKV, Site
from ..weights.packer import WeightPacker
from ..weights.parameters import Parameters
from ..weights.reader import WeightSource
from ..weights.slices import HashingSource, Slice, merged_slices, scaled


class DecoderBuilder:
    def __init__(
        self,
        config: DecoderConfig,
        weights: WeightSource,
        kernels: Kernels,
        parameters: Parameters,
        max_seq_len: int,
        quantization: Quantization | None,
        shard: Shard,
        sum_over_ranks: SumOverRanks | None,
        is_filled: bool,
        is_hashed: bool,
    ) -> None:
        self.expert_loads: dict[int, Tensor] = {}
        self.lora_sites: list[Site] = []
        self._config, self._names = config, config.names
        self._weights = weights
        self._device = kernels.device
        self._parameters = parameters
        self._shard = shard
        self._sum = sum_over_ranks if shard.layout.tensor_size > 1 else None
        self._vocabulary = shard.tensor.of(config.vocab_size)

        def packer(readers: Split) -> WeightPacker:
            source = HashingSource(weights, readers, parameters.digests) if is_hashed else weights
            return WeightPacker(config, source, kernels, parameters, quantization, is_filled)

        @functools.cache  # layers share their tables
        def angles(rope: Rope | None, size: int) -> Tensor:
            return rotation_table(rope, size, max_seq_len).to(kernels.device)

        self._packer, self._experts_packer = packer(shard.tensor), packer(shard.within_expert)
        self._max_seq_len = max_seq_len
        self.angles = angles

    def embedding(self) -> Embedding:
        c, positions = self._config, None
        lookup: Lookup = EmbeddingTable(self._token_table)
        if self._sum is not None:
            lookup = VocabParallelLookup(lookup, self._vocabulary, self._sum)
        if name := self._names.positions:
            shape, first = (c.max_positions, c.hidden_size), c.cross.fixed_length if c.cross else 0
            positions = self._packer.positions(f"{name}.weight", *shape, first)
        scale = torch.tensor(c.embedding_scale, dtype=self._parameters.dtype)  # as in training
        # Every rank adds all of a LoRA, after the sum.
        outputs = {pb.LORA_MODULE_EMBEDDING: range(c.hidden_size)}
        site = self._add_site(0, range(c.vocab_size), outputs)
        return Embedding(lookup, site, scale.item(), positions)

    def head_site(self) -> int:
        hidden = range(self._config.hidden_size)
        return self._add_site(0, hidden, {pb.LORA_MODULE_LM_HEAD: self._vocabulary})

    def head(self) -> Linear:
        """A stored head that differs from the embedding wins over the claim that they are tied."""
        head, embedding = (f"{name}.weight" for name in (self._names.head, self._names.embedding))
        weights = self._weights
        has_own = head in weights or f"{self._names.head}.qweight" in weights
        if self._config.ties_embeddings and head in weights:
            has_own = weights.digest(head) != weights.digest(embedding)
        if has_own or not self._config.ties_embeddings:
            return self._packer.head(self._tokens_of(self._names.head))
        self._parameters.aliases[head] = embedding
        return self._token_table

    def norm(self, module: str) -> Norm:
        c = self._config
        weight = self._packer.vector(f"{module}.weight", c.hidden_size)
        bias = self._packer.vector(f"{module}.bias", c.hidden_size) if c.has_layer_norm else None
        return Norm(weight, c.norm_eps, c.norm_offset, bias)

    def layer(self, index: int) -> Layer:
        c, names, prefix = self._config, self._names, f"{self._names.layers}.{index}"
        if c.latent is None:
            attention: Sublayer = self._attention(prefix, index)
        else:
            attention = self._latent_attention(prefix, index, c.latent)
        if c.experts is not None and index in c.experts.layers:
            mlp = self._mixture(f"{prefix}.{names.mlp}", c.experts)
            self.expert_loads[index] = mlp.load
        else:
            mlp = self._mlp(f"{prefix}.{names.mlp}".rstrip("."), c.intermediate_size, index)
        if self._sum is not None and self._shard.layout.has_attention_dp:
            attention, mlp = DataParallelAttention(attention), ChunkedMlp(mlp)

        def finish(part: Sublayer, norm: str | None) -> Sublayer:
            part = part if self._sum is None else AllReduced(part, self._sum)
            return part if norm is None else PostNorm(part, self.norm(f"{prefix}.{norm}"))

        return Layer(
            index,
            attention_norm=self.norm(f"{prefix}.{names.attention_norm}"),
            attention=finish(attention, names.after_attention_norm),
            mlp_norm=self.norm(f"{prefix}.{names.mlp_norm}"),
            mlp=finish(mlp, names.after_mlp_norm),
            cross=c.cross and self._cross_attention(prefix, index, c.cross),
        )

    def distance_bias(self) -> Tensor | None:
        if (cross := self._config.cross) is None or cross.distance_bias is None:
            return None
        sizes = self._config.num_heads, self._max_seq_len
        return self._packer.by_distance(f"{cross.distance_bias}.weight", cross, *sizes)

    @functools.cached_property
    def _token_table(self) -> Linear:
        return self._packer.table(self._tokens_of(self._names.embedding))

    def _tokens_of(self, module: str) -> Slice:
        c = self._config
        return Slice.of(module, c.vocab_size, c.hidden_size, rows=self._vocabulary)

    def _heads(self, count: int, size: int) -> tuple[int, range]:
        """How many elements that many heads have, and which are this rank's."""
        return count * size, scaled(self._shard.heads.of(count), size)

    def _add_site(self, layer: int, inputs: range, outputs: dict[pb.LoraModule, range]) -> int:
        self.lora_sites.append(Site(layer, inputs, outputs))
        return len(self.lora_sites) - 1

    def _attention(self, prefix: str, index: int) -> Attention:
        c, head_norm = self._config, None
        outputs = [self._heads(n, c.head_size) for n in (c.num_heads, *[c.num_kv_heads] * 2)]
        slices = merged_slices([f"{prefix}.{name}" for name in c.names.qkv], outputs, c.hidden_size)
        if c.has_head_norm:
            names = (f"{prefix}.self_attn.{name}_norm.weight" for name in "qk")
            query, key = (self._packer.vector(name, c.head_size) for name in names)
            head_norm = HeadNorm(query, key, c.norm_eps, c.norm_offset)
        hidden, runs = range(c.hidden_size), [run for _, run in outputs]
        return Attention(
            qkv=Projection(
                self._packer.linear(*slices, has_bias=c.has_qkv_bias),
                self._add_site(index, hidden, dict(zip(QKV, runs, strict=True))),
            ),
            head_norm=head_norm,
            output=Projection(
                self._output(prefix, c.head_size),
                self._add_site(index, runs[0], {pb.LORA_MODULE_ATTN_DENSE: hidden}),
            ),
            angles=self.angles(c.rope_of(index), c.head_size),
            scale=c.attention_scale_of(index),
            soft_cap=c.attention_soft_cap,
        )

    def _cross_attention(self, prefix: str, index: int, cross: CrossConfig) -> CrossAttention:
        c, linear = self._config, self._packer.linear
        *qkv, output = (f"{prefix}.{name}" for name in cross.qkvo)
        width = c.num_heads * c.head_size
        query, *key_value = (Slice.of(module, width, c.hidden_size) for module in qkv)
        return CrossAttention(
            self.norm(f"{prefix}.{cross.norm}"),
            linear(query, has_bias=c.has_qkv_bias),
            linear(*key_value, has_bias=c.has_qkv_bias),
            linear(Slice.of(output, c.hidden_size, width), has_bias=c.has_output_bias),
            c.attention_scale_of(index),
        )

    def _latent_attention(self, prefix: str, index: int, latent: Latent) -> LatentAttention:
        c, packer, own = self._config, self._packer, f"{prefix}.self_attn"

        def down(name: str, size: int) -> Linear:
            piece = Slice.of(f"{own}.{name}", size, c.hidden_size)
            return packer.linear(piece, has_bias=c.has_qkv_bias)

        def up(name: str, head_size: int, rank: int) -> Slice:
            size, rows = self._heads(c.num_heads, head_size)
            return Slice.of(f"{own}.{name}", size, rank, rows=rows)

        query_down, query = None, up("q_proj", c.head_size, c.hidden_size)
        if rank := latent.query_rank:
            norm = Norm(packer.vector(f"{own}.q_a_layernorm.weight", rank), latent.norm_eps)
            query_down, query = (down("q_a_proj", rank), norm), up("q_b_proj", c.head_size, rank)
        rotary = LatentRotary(
            num_heads=len(self._shard.heads.of(c.num_heads)),
            angles=self.angles(c.rope, latent.rotary_size),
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
            output=self._output(prefix, latent.value_size),
            scale=c.attention_scale_of(index),
        )

    def _output(self, prefix: str, head_size: int) -> Linear:
        c, adds_bias = self._config, self._shard.heads.part == 0
        size, columns = self._heads(c.num_heads, head_size)
        piece = Slice.of(f"{prefix}.{c.names.output}", c.hidden_size, size, columns=columns)
        return self._packer.linear(piece, has_bias=c.has_output_bias, adds_bias=adds_bias)

    def _mlp_slices(self, prefix: str, size: int, inner: range) -> tuple[list[Slice], list[Slice]]:
        c = self._config
        modules = [f"{prefix}.{name}" for name in c.names.gate_up]
        gate_up = merged_slices(modules, [(size, inner)] * (2 if c.is_gated else 1), c.hidden_size)
        return gate_up, [Slice.of(f"{prefix}.{c.names.down}", c.hidden_size, size, columns=inner)]

    def _mlp(self, prefix: str, size: int, layer: int | None = None) -> Mlp:
        """A dense MLP. With no `layer`, it takes no LoRA."""
        c, split, packer = self._config, self._shard.tensor, self._packer
        gate_up, down = self._mlp_slices(prefix, size, inner := intermediate_range(c, size, split))
        hidden, up_site, down_site = range(c.hidden_size), None, None
        if layer is not None:
            modules = GATE_UP if c.is_gated else GATE_UP[1:]
            up_site = self._add_site(layer, hidden, dict.fromkeys(modules, inner))
            down_site = self._add_site(layer, inner, {pb.LORA_MODULE_MLP_DOWN: hidden})
        up_matrix = packer.linear(*gate_up, has_bias=c.has_mlp_bias)
        down_matrix = packer.linear(*down, has_bias=c.has_mlp_bias, adds_bias=split.part == 0)
        projections = Projection(up_matrix, up_site), Projection(down_matrix, down_site)
        return Mlp(*projections, c.activation, c.is_gated)

    def _mixture(self, prefix: str, e: Experts) -> MoeBlock:
        c, size, own = self._config, e.intermediate_size, self._shard.experts.of(e.num_experts)
        inner = intermediate_range(c, size, self._shard.within_expert)
        slices = [self._mlp_slices(f"{prefix}.experts.{index}", size, inner) for index in own]
        router, bias, shared = Slice.of(f"{prefix}.gate", e.num_experts, c.hidden_size), None, None
        if e.has_bias:
            name = f"{prefix}.gate.e_score_correction_bias"
            bias = self._packer.float32_vector(name, e.num_experts)
        if e.shared_size:
            shared = self._mlp(f"{prefix}.shared_experts", e.shared_size)
        groups = e.num_groups, e.top_groups, e.experts_per_group_score
        return MoeBlock(
            router=self._packer.router(router),
            routing=Routing(e.top_k, e.scoring, bias, *groups, e.normalizes, e.scale),
            load=torch.zeros(e.num_experts, dtype=torch.int64, device=self._device),
            gate_up=self._experts_packer.stack([gate_up for gate_up, _ in slices]),
            down=self._experts_packer.stack([down for _, down in slices]),
            first_expert=own.start,
            shared=shared,
        )
