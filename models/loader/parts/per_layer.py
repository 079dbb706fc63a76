"""Building per-layer embeddings, and the sublayers that take them in."""

from collections.abc import Callable

from ...layers.common import Columns, Norm, PostNorm
from ...layers.embedding import EmbeddingTable, Lookup
from ...layers.per_layer import PerLayerEmbedding, PerLayerInput
from ...weights.slices import Slice, scaled
from .context import BuildContext


def per_layer_embedding(
    context: BuildContext, over_ranks: Callable[[Lookup], Lookup]
) -> PerLayerEmbedding:
    """A stage has its own layers' part. Its ranks share out the table's rows, and nothing else."""
    c, packer, shard = context.config, context.packer, context.shard
    size, width = c.per_layer_size, c.num_layers * c.per_layer_size
    own, rows = scaled(shard.layers(c.num_layers), size), shard.tensor.of(c.vocab_size)
    table = Slice.of("model.embed_tokens_per_layer", c.vocab_size, width, rows=rows, columns=own)
    projection = Slice.of("model.per_layer_model_projection", width, c.hidden_size, rows=own)
    return PerLayerEmbedding(
        over_ranks(EmbeddingTable(packer.table(table))),
        context.rounded(size**0.5),
        packer.linear(projection),
        Norm(packer.vector("model.per_layer_projection_norm.weight", size), c.norm_eps),
    )


def per_layer_input(context: BuildContext, prefix: str, index: int) -> PostNorm:
    """Every rank has it whole, since it is small."""
    c, linear, size = context.config, context.packer.linear, context.config.per_layer_size
    part = PerLayerInput(
        Columns.run(context.shard.layers(c.num_layers).index(index) * size, size),
        linear(Slice.of(f"{prefix}.per_layer_input_gate", size, c.hidden_size)),
        c.activation,
        linear(Slice.of(f"{prefix}.per_layer_projection", c.hidden_size, size)),
    )
    return PostNorm(part, context.norm(f"{prefix}.post_per_layer_input_norm"))
