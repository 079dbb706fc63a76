"""The memory of one cache group, and the layout inside its blocks.

A block is contiguous: `[layer][KV head][keys, values]`. Keys and values are each stored as the
right-hand side of the product that reads them, so attention needs no transpose:

    keys    [head_size / pack][token][pack]
    values  [token / pack][head_size][pack]

`pack` neighbours along the summed axis share a 32-bit lane, as the bfloat16 dot product wants.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from .memory import allocate


def pack_factor(dtype: torch.dtype) -> int:
    return 2 if dtype == torch.bfloat16 else 1


@dataclass(frozen=True)
class CacheGroup:
    """Layers whose KV shares a block shape and a block table."""

    num_layers: int
    num_kv_heads: int
    head_size: int
    tokens_per_block: int
    dtype: torch.dtype

    @property
    def block_size_bytes(self) -> int:
        per_token = self.num_layers * self.num_kv_heads * 2 * self.head_size
        return per_token * self.tokens_per_block * self.dtype.itemsize


class PagedKv:
    """A group's blocks. `blocks` is all of them as bytes, one row each."""

    def __init__(self, group: CacheGroup, num_blocks: int) -> None:
        self.group = group
        # Zeroing touches every page now, so that no request pays for a page fault.
        self.blocks = allocate(num_blocks * group.block_size_bytes).zero_().view(num_blocks, -1)
        pack, size, length = pack_factor(group.dtype), group.head_size, group.tokens_per_block
        shape = (num_blocks, group.num_layers, group.num_kv_heads, 2, -1)
        keys, values = self.blocks.view(group.dtype).view(shape).unbind(3)
        self._pack = pack
        self._keys = keys.unflatten(-1, (size // pack, length, pack))
        self._values = values.unflatten(-1, (length // pack, size, pack))

    def write(
        self, layer: int, blocks: Tensor, offsets: Tensor, keys: Tensor, values: Tensor
    ) -> None:
        """Store `[token, head, head_size]` keys and values at each token's block and offset."""
        pack, dtype = self._pack, self.group.dtype
        self._keys[:, layer][blocks, :, :, offsets] = keys.to(dtype).unflatten(-1, (-1, pack))
        self._values[:, layer][blocks, :, offsets // pack, :, offsets % pack] = values.to(dtype)

    def read(self, layer: int, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and values of these blocks, each as `[head, token, head_size]`."""
        shape = (self.group.num_kv_heads, -1, self.group.head_size)
        keys = self._keys[blocks, layer].permute(1, 0, 3, 2, 4)
        values = self._values[blocks, layer].permute(1, 0, 2, 4, 3)
        return keys.reshape(shape), values.reshape(shape)
