"""How much of everything a model has, from its config alone."""

from dataclasses import dataclass

from ...models.config.decoder_config import DecoderConfig


@dataclass(frozen=True)
class Sizes:
    """Counts of weights or elements, over all layers. Norms and biases are too few to count."""

    shared: int
    """The layers' weights that every token uses."""
    experts: int
    chosen_share: float
    """Of the experts, those that one token uses."""
    head: int
    embedding: int
    """0 if it is the head too."""
    kv_per_head: int
    """For one token."""
    num_kv_heads: int
    products_per_pair: int
    """Of one query with one key and its value."""


def sizes_of(c: DecoderConfig) -> Sizes:
    width, num_matrices = c.hidden_size, 3 if c.is_gated else 2
    attention = 2 * width * c.head_size * (c.num_heads + c.num_kv_heads)
    kv, num_kv_heads, per_pair = 2 * c.head_size, c.num_kv_heads, 2 * c.head_size
    if latent := c.latent:
        queries, rank = c.num_heads * c.head_size, latent.query_rank
        kv, num_kv_heads = latent.rank + latent.rotary_size, 1
        expanded = c.num_heads * (c.head_size - latent.rotary_size + latent.value_size)
        attention = rank * (width + queries) if rank else width * queries
        attention += width * kv + latent.rank * expanded + c.num_heads * latent.value_size * width
        per_pair = kv + latent.rank
    inner, in_experts, chosen_share = c.num_layers * c.intermediate_size, 0, 0.0
    if experts := c.experts:
        inner += len(experts.layers) * (experts.shared_size - c.intermediate_size)
        in_experts = len(experts.layers) * experts.num_experts * experts.intermediate_size
        chosen_share = experts.top_k / experts.num_experts
    return Sizes(
        shared=c.num_layers * attention + num_matrices * width * inner,
        experts=num_matrices * width * in_experts,
        chosen_share=chosen_share,
        head=c.vocab_size * width,
        embedding=0 if c.ties_embeddings else c.vocab_size * width,
        kv_per_head=c.num_layers * kv,
        num_kv_heads=num_kv_heads,
        products_per_pair=c.num_layers * c.num_heads * per_pair,
    )
