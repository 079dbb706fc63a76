"""Latent attention over a prompt, against torch's attention over expanded keys and values."""

from typing import NamedTuple

import torch
from report import Targets
from torch import Tensor

from splitserve.kernels.paged_kv import CacheGroup, CacheSpec

from .attention import BLOCK, random_pool, shuffled_batch, time_peers, torch_attention
from .card import Card, compare


class LatentShape(NamedTuple):
    num_heads: int
    rank: int
    head_size: int  # of a value, and of a key without its rotated tail
    tail: int


def measure_prompt(
    card: Card, targets: Targets, name: str, shape: LatentShape, length: int
) -> None:
    """Ours is timed with the products that absorb, and torch's without those that expand."""
    kernels, (num_heads, rank, size, tail) = card.kernels, shape
    group = CacheGroup(CacheSpec(1, rank + tail, BLOCK, card.dtype, kernels.kv_layout, kv_factor=1))
    kv = random_pool(card, group, length)
    batch = shuffled_batch(kv, 1, length, length)
    queries = card.random(length, num_heads * (size + tail))
    to_keys = card.random(num_heads, rank, size) * rank**-0.5
    to_values = card.random(num_heads, size, rank) * rank**-0.5
    stacks = [kernels.stack([kernels.pack(head) for head in each]) for each in (to_keys, to_values)]

    def attend() -> Tensor:
        absorbed, scale = kernels.linear_by_head(queries, stacks[0]), (size + tail) ** -0.5
        mixed = kernels.latent_attention(absorbed, queries, num_heads, batch, 0, scale)
        return kernels.linear_by_head(mixed, stacks[1])

    latents, tails = kv.read(0, batch.block_tables[0])[0].to(card.dtype).split([rank, tail], -1)
    keys = torch.cat([latents @ to_keys, tails.expand(num_heads, -1, -1)], dim=-1)
    heads = (queries.view(length, num_heads, -1).transpose(0, 1), keys, latents @ to_values.mT)
    expanded = [each[None].contiguous() for each in heads]
    compare(targets, name, attend(), torch_attention(*expanded)[0].transpose(0, 1).flatten(1))

    time_s = card.seconds(attend)
    targets.note(f"{name}: time", 1e3 * time_s, "ms")
    if peers_s := time_peers(card, targets, name, expanded).values():
        share = 100 * min(peers_s) / time_s
        targets.at_least(f"{name}, against the fastest SDPA", share, 70, "% of its speed")
