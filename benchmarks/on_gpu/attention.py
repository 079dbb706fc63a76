"""Paged attention, against the card's bandwidth and against torch's attention."""

import torch
import torch.nn.functional as F
from report import Targets, describe_error
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from splitserve.kernels.interface import PagedBatch
from splitserve.kernels.paged_kv import CacheGroup, PagedKv

from .card import Card, compare

BLOCK = 32
FLASH, CUDNN = "FlashAttention 2", "cuDNN"
_BACKENDS = {FLASH: SDPBackend.FLASH_ATTENTION, CUDNN: SDPBackend.CUDNN_ATTENTION}


def random_pool(card: Card, group: CacheGroup, num_tokens: int) -> PagedKv:
    kv = PagedKv.allocate(group, num_tokens // BLOCK, card.device)
    kv.blocks.view(card.dtype).normal_()
    return kv


def shuffled_batch(kv: PagedKv, num_sequences: int, length: int, num_queries: int) -> PagedBatch:
    """The last tokens of each sequence. `length` is a whole number of blocks."""
    indices = {"dtype": torch.int32, "device": kv.blocks.device}
    rows = torch.arange(num_sequences + 1, **indices)
    blocks = torch.randperm(len(kv.blocks), **indices)
    return PagedBatch(
        kv,
        block_tables=blocks[: num_sequences * length // BLOCK].view(num_sequences, -1),
        positions=torch.arange(length - num_queries, length, **indices).repeat(num_sequences),
        token_rows=rows[:-1].repeat_interleave(num_queries),
        query_starts=rows * num_queries,
        num_decodes=num_sequences if num_queries == 1 else 0,
    )


def torch_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Causal, from `[sequence, head, token, size]`."""
    is_grouped = queries.shape[1] != keys.shape[1]
    return F.scaled_dot_product_attention(
        queries, keys, values, is_causal=True, enable_gqa=is_grouped
    )


def time_peers(card: Card, targets: Targets, name: str, qkv: list[Tensor]) -> dict[str, float]:
    """The seconds that each of torch's fused kernels takes, if this card has it."""
    num_calls, times_s = 1 if card.is_toy else 4, {}
    for peer, backend in _BACKENDS.items():
        queries, keys, values = qkv
        if peer == FLASH:  # it takes only values that are as wide as the keys
            values = F.pad(values, (0, keys.shape[-1] - values.shape[-1]))

        def attend(inputs: tuple[Tensor, ...] = (queries, keys, values)) -> None:
            for _ in range(num_calls):
                torch_attention(*inputs)

        try:
            with sdpa_kernel(backend):
                times_s[peer] = card.seconds(attend) / num_calls
        except RuntimeError as error:
            targets.skip(f"{name}, against {peer}", describe_error(error))
    return times_s


class Attention:
    def __init__(self, card: Card, kv: PagedKv, num_heads: int) -> None:
        self._card, self._kv, self._num_heads = card, kv, num_heads

    def seconds(self, num_sequences: int, length: int, num_queries: int) -> float:
        """For all of the pool's layers."""
        return self._time(*self._inputs(num_sequences, length, num_queries))

    def measure_prompts(self, targets: Targets, name: str, count: int, length: int) -> None:
        card, size = self._card, self._kv.spec.head_size
        qkv, batch = self._inputs(count, length, length)
        queries = qkv.view(count, length, -1, size)[:, :, : self._num_heads].transpose(1, 2)
        stored = zip(*(self._kv.read(0, table) for table in batch.block_tables), strict=True)
        dense = [queries.contiguous(), *(torch.stack(each).to(card.dtype) for each in stored)]
        expected = torch_attention(*dense).transpose(1, 2).reshape(len(qkv), -1)
        compare(targets, name, card.kernels.attention(qkv, batch, 0, size**-0.5), expected)

        layer_s = self._time(qkv, batch) / self._kv.group.num_layers
        targets.note(f"{name}: a layer", 1e3 * layer_s, "ms")
        for peer, peer_s in time_peers(card, targets, name, dense).items():
            share, target = 100 * peer_s / layer_s, 100 if peer == FLASH else 80
            targets.at_least(f"{name}, against {peer}", share, target, "% of its speed")

    def _inputs(self, count: int, length: int, num_queries: int) -> tuple[Tensor, PagedBatch]:
        group = self._kv.group
        width = (self._num_heads + 2 * group.spec.num_kv_heads) * group.spec.head_size
        batch = shuffled_batch(self._kv, count, length, num_queries)
        return self._card.random(count * num_queries, width), batch

    def _time(self, qkv: Tensor, batch: PagedBatch) -> float:
        kernels, group = self._card.kernels, self._kv.group

        def attend() -> Tensor:
            for layer in range(group.num_layers):
                out = kernels.attention(qkv, batch, layer, group.spec.head_size**-0.5)
            return out

        return self._card.seconds(kernels.capture(attend))
