"""Putting one rank's decoder together, from the weights that a config names."""

import functools

from torch import Tensor

from splitserve.v1 import adapters_pb2 as pb

from ...kernels.interface import Linear
from ..layers.common import NoNorm, Norm, PostNorm, PreNorm, Scaled, SideBySide, Sublayer
from ..layers.decoder import Layer
from ..layers.embedding import Embedding, EmbeddingTable, Lookup
from ..layers.model import SumOverRanks
from ..layers.parallel import AllReduced, ChunkedMlp, DataParallelAttention, VocabParallelLookup
from ..layers.per_layer import PerLayerEmbedding
from ..weights.slices import Slice
from .parts.attention import attention, cross_attention, latent_attention
from .parts.context import BuildContext
from .parts.feed_forward import mixture, mlp
from .parts.per_layer import per_layer_embedding, per_layer_input
from .parts.recurrent import recurrent


class DecoderBuilder:
    def __init__(self, context: BuildContext, sum_over_ranks: SumOverRanks | None) -> None:
        self.expert_loads: dict[int, Tensor] = {}
        self._context, self._packer = context, context.packer
        self._config, self._names = context.config, context.config.names
        self._sum = sum_over_ranks if context.shard.layout.tensor_size > 1 else None
        self._has_attention_dp = self._sum is not None and context.shard.layout.has_attention_dp
        self._vocabulary = context.shard.tensor.of(context.config.vocab_size)

    def embedding(self) -> Embedding:
        c, positions = self._config, None
        lookup = self._over_ranks(EmbeddingTable(self._token_table))
        if name := self._names.positions:
            shape, first = (c.max_positions, c.hidden_size), c.cross.fixed_length if c.cross else 0
            positions = self._packer.positions(f"{name}.weight", *shape, first)
        # Every rank adds all of a LoRA, after the sum.
        outputs = {pb.LORA_MODULE_EMBEDDING: range(c.hidden_size)}
        site = self._context.add_site(0, range(c.vocab_size), outputs)
        return Embedding(lookup, site, self._context.rounded(c.embedding_scale), positions)

    def per_layer_embedding(self) -> PerLayerEmbedding | None:
        if not self._config.per_layer_size:
            return None
        return per_layer_embedding(self._context, self._over_ranks)

    def head_site(self) -> int:
        hidden = range(self._config.hidden_size)
        return self._context.add_site(0, hidden, {pb.LORA_MODULE_LM_HEAD: self._vocabulary})

    def head(self) -> Linear:
        """A stored head that differs from the embedding wins over the claim that they are tied."""
        head, embedding = (f"{name}.weight" for name in (self._names.head, self._names.embedding))
        weights = self._context.weights
        has_own = head in weights or f"{self._names.head}.qweight" in weights
        if self._config.ties_embeddings and head in weights:
            has_own = weights.digest(head) != weights.digest(embedding)
        if has_own or not self._config.ties_embeddings:
            return self._packer.head(self._tokens_of(self._names.head))
        self._context.parameters.aliases[head] = embedding
        return self._token_table

    def layer(self, index: int) -> Layer:
        c, names, prefix = self._config, self._names, f"{self._names.layers}.{index}"
        context = self._context

        def with_norms(
            part: Sublayer, before: str | None, after: str | None
        ) -> tuple[Norm | NoNorm, Sublayer]:
            if after is not None:
                part = PostNorm(part, context.norm(f"{prefix}.{after}"))
            if c.residual_scale != 1:
                part = Scaled(part, c.residual_scale)
            return context.norm(f"{prefix}.{before}") if before else context.no_norm, part

        first = second = None, None
        if index not in c.layers_without_attention:
            part = self._attention(prefix, index)
            part = self._summed(DataParallelAttention(part) if self._has_attention_dp else part)
            first = with_norms(part, names.attention_norm, names.after_attention_norm)
        if c.experts is not None and c.experts.are_beside_mlp:
            second = with_norms(self._side_by_side(prefix, index), None, names.after_mlp_norm)
        elif index not in c.layers_without_mlp:
            part = self._mlp(prefix, index) if index in c.dense_layers else self._mixture(index)
            second = with_norms(self._whole_mlp(part), names.mlp_norm, names.after_mlp_norm)
        cross = c.cross and cross_attention(context, prefix, index, c.cross)
        third = per_layer_input(context, prefix, index) if c.per_layer_size else None
        scalar = None
        if c.has_layer_scalar:
            scalar = self._packer.float32_vector(f"{prefix}.layer_scalar", 1)
        return Layer(index, *first, *second, cross, third, scalar)

    def distance_bias(self) -> Tensor | None:
        if (cross := self._config.cross) is None or cross.distance_bias is None:
            return None
        sizes = self._config.num_heads, self._context.max_seq_len
        return self._packer.by_distance(f"{cross.distance_bias}.weight", cross, *sizes)

    @functools.cached_property
    def _token_table(self) -> Linear:
        return self._packer.table(self._tokens_of(self._names.embedding))

    def _tokens_of(self, module: str) -> Slice:
        c = self._config
        return Slice.of(module, c.vocab_size, c.hidden_size, rows=self._vocabulary)

    def _attention(self, prefix: str, index: int) -> Sublayer:
        c = self._config
        if c.recurrent is not None and index in c.recurrent.layers:
            return recurrent(self._context, prefix, c.recurrent)
        if c.latent is not None:
            return latent_attention(self._context, prefix, index, c.latent)
        sum_over_heads = None if self._has_attention_dp else self._sum
        return attention(self._context, prefix, index, sum_over_heads)

    def _mlp(self, prefix: str, index: int) -> Sublayer:
        module = f"{prefix}.{self._names.mlp}".rstrip(".")
        return mlp(self._context, module, self._config.intermediate_size_of(index), index)

    def _mixture(self, index: int) -> Sublayer:
        assert self._config.experts is not None
        block = mixture(self._context, index, self._config.experts)
        self.expert_loads[index] = block.load
        return block

    def _side_by_side(self, prefix: str, index: int) -> Sublayer:
        """An MLP and experts, which each norm their own input and their own output."""
        names, norm = self._names, self._context.norm
        dense = PreNorm(norm(f"{prefix}.{names.mlp_norm}"), self._mlp(prefix, index))
        first, second = (
            PostNorm(self._whole_mlp(part), norm(f"{prefix}.{names.after_mlp_norm}_{number}"))
            for number, part in enumerate((dense, self._mixture(index)), start=1)
        )
        return SideBySide(first, second)

    def _whole_mlp(self, part: Sublayer) -> Sublayer:
        return self._summed(ChunkedMlp(part) if self._has_attention_dp else part)

    def _summed(self, part: Sublayer) -> Sublayer:
        return part if self._sum is None else AllReduced(part, self._sum)

    def _over_ranks(self, lookup: Lookup) -> Lookup:
        if self._sum is None:
            return lookup
        return VocabParallelLookup(lookup, self._vocabulary, self._sum)
