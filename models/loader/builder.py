"""Putting one rank's decoder together, from the weights that a config names."""

import functools

import torch
from torch import Tensor

from splitserve.v1 import adapters_pb2 as pb

from ...kernels.interface import Linear
from ..layers.common import Norm, PostNorm, Scaled, Sublayer
from ..layers.decoder import Layer
from ..layers.embedding import Embedding, EmbeddingTable, Lookup
from ..layers.model import SumOverRanks
from ..layers.parallel import AllReduced, ChunkedMlp, DataParallelAttention, VocabParallelLookup
from ..weights.slices import Slice
from .parts.attention import attention, cross_attention, latent_attention
from .parts.context import BuildContext
from .parts.feed_forward import mixture, mlp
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
        lookup: Lookup = EmbeddingTable(self._token_table)
        if self._sum is not None:
            lookup = VocabParallelLookup(lookup, self._vocabulary, self._sum)
        if name := self._names.positions:
            shape, first = (c.max_positions, c.hidden_size), c.cross.fixed_length if c.cross else 0
            positions = self._packer.positions(f"{name}.weight", *shape, first)
        scale = torch.tensor(
            c.embedding_scale, dtype=self._context.parameters.dtype
        )  # as in training
        # Every rank adds all of a LoRA, after the sum.
        outputs = {pb.LORA_MODULE_EMBEDDING: range(c.hidden_size)}
        site = self._context.add_site(0, range(c.vocab_size), outputs)
        return Embedding(lookup, site, scale.item(), positions)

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

        def with_norms(part: Sublayer, before: str, after: str | None) -> tuple[Norm, Sublayer]:
            part = part if self._sum is None else AllReduced(part, self._sum)
            if after is not None:
                part = PostNorm(part, self._context.norm(f"{prefix}.{after}"))
            if c.residual_scale != 1:
                part = Scaled(part, c.residual_scale)
            return self._context.norm(f"{prefix}.{before}"), part

        first = second = None, None
        if index not in c.layers_without_attention:
            part = self._attention(prefix, index)
            part = DataParallelAttention(part) if self._has_attention_dp else part
            first = with_norms(part, names.attention_norm, names.after_attention_norm)
        if index not in c.layers_without_mlp:
            part = self._mlp(prefix, index)
            part = ChunkedMlp(part) if self._has_attention_dp else part
            second = with_norms(part, names.mlp_norm, names.after_mlp_norm)
        cross = c.cross and cross_attention(self._context, prefix, index, c.cross)
        return Layer(index, *first, *second, cross)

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
        return attention(self._context, prefix, index)

    def _mlp(self, prefix: str, index: int) -> Sublayer:
        c = self._config
        if c.experts is None or index not in c.experts.layers:
            module = f"{prefix}.{self._names.mlp}".rstrip(".")
            return mlp(self._context, module, c.intermediate_size, index)
        block = mixture(self._context, index, c.experts)
        self.expert_loads[index] = block.load
        return block
