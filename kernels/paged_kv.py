"""Cache specs and groups, the memory of a group, and the layouts inside its blocks.

A block is contiguous: `[KV head][layer][keys, values]`. Heads come first because a model has far
fewer of them, so any rank's share of a block is a few long runs.

A GPU's tensor cores read keys and values token-major, as `[token][head_size]`. The CPU's packed
layout stores each as the right-hand side of the product that reads it, so that attention needs no
transpose:

    keys    [head_size / pack][token][pack]
    values  [token / pack][head_size][pack]

`pack` neighbours along the summed axis share a lane, as the bfloat16 and integer dot products want.
In either layout, eight-bit keys are followed by a bfloat16 scale for each token, and so are values.

Latent attention stores one vector for each token, as its key and its value. That is token-major on
every backend, and never has eight bits.

A recurrent layer stores nothing for each token. Its block is the state after one of them, as
`[head][layer][head_size]` in float32, and looks the same on every backend. A head is whatever part
of the state tensor parallelism keeps together, with its share of the convolution's window.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from splitserve.v1.kv_transfer_pb2 import (
    CACHE_KIND_CHUNKED_ATTENTION,
    CACHE_KIND_FULL_ATTENTION,
    CACHE_KIND_RECURRENT,
    CACHE_KIND_SLIDING_WINDOW,
    KV_LAYOUT_PACKED,
    KV_LAYOUT_TOKEN_MAJOR,
    CacheKind,
    KvLayout,
)

from ..core.config.window import NO_WINDOW, Window
from ..core.protocol.cache_state import TOKENS_PER_STATE
from .memory import CPU, allocate
from .quantization import KV_SCALE_DTYPE, LARGEST, dequantize, quantize
from .streams import wait_for_stream

LAYOUTS = (KV_LAYOUT_PACKED, KV_LAYOUT_TOKEN_MAJOR)


def pack_factor(dtype: torch.dtype) -> int:
    return 2 if dtype in (torch.bfloat16, torch.int8) else 1


@dataclass(frozen=True)
class CacheSpec:
    """What one layer stores in the KV cache of one rank."""

    num_kv_heads: int
    head_size: int
    tokens_per_block: int
    dtype: torch.dtype
    layout: KvLayout = KV_LAYOUT_PACKED
    window: Window = NO_WINDOW
    kv_factor: int = 2  # vectors for each token and head: a key and a value, or one latent
    total_num_kv_heads: int | None = None  # over all ranks; None means `num_kv_heads`
    is_recurrent: bool = False

    @classmethod
    def of_state(cls, num_heads: int, total_num_heads: int, size: int) -> Self:
        """A recurrent layer's."""
        form = torch.float32, KV_LAYOUT_TOKEN_MAJOR, NO_WINDOW, 1
        return cls(num_heads, size, TOKENS_PER_STATE, *form, total_num_heads, is_recurrent=True)

    @property
    def kind(self) -> CacheKind:
        if self.is_recurrent:
            return CACHE_KIND_RECURRENT
        if self.window.is_chunked:
            return CACHE_KIND_CHUNKED_ATTENTION
        return CACHE_KIND_SLIDING_WINDOW if self.window.size else CACHE_KIND_FULL_ATTENTION

    @property
    def is_quantized(self) -> bool:
        return self.dtype in LARGEST

    @property
    def head_bytes(self) -> int:
        """What one KV head of the layer takes in a block."""
        scale_bytes = KV_SCALE_DTYPE.itemsize if self.is_quantized else 0
        vector_bytes = self.head_size * self.dtype.itemsize + scale_bytes
        return self.kv_factor * self.vectors_per_block * vector_bytes

    @property
    def vectors_per_block(self) -> int:
        return 1 if self.is_recurrent else self.tokens_per_block


@dataclass(frozen=True)
class CacheGroup:
    """The layers that have one spec. They share blocks, and a block table for each sequence."""

    spec: CacheSpec
    layers: Sequence[int] = (0,)  # their indices in the whole model
    stage: range | None = None  # the layers of this rank's pipeline stage; None means all
    is_draft: bool = False  # whether they are the draft model's

    @cached_property
    def local_layers(self) -> list[int]:
        """Those that this rank stores, in their order within a block."""
        return [layer for layer in self.layers if self.stage is None or layer in self.stage]

    @property
    def num_layers(self) -> int:
        """The layers in a block. A stage that has none of them still has room for one."""
        return len(self.local_layers) or 1

    @property
    def tokens_per_block(self) -> int:
        return self.spec.tokens_per_block

    @property
    def window(self) -> Window:
        return self.spec.window

    @property
    def block_size_bytes(self) -> int:
        return self.num_layers * self.spec.num_kv_heads * self.spec.head_bytes

    def with_spec(self, **changes: Any) -> Self:
        return replace(self, spec=replace(self.spec, **changes))


def group_layers(specs: Sequence[CacheSpec | None], stage: range | None = None) -> list[CacheGroup]:
    """The cache groups of a model whose layer i has `specs[i]`, or stores nothing.

    The widest window comes first, and recurrent states last.
    """
    layers = defaultdict[CacheSpec, list[int]](list)
    for layer, spec in enumerate(specs):
        if spec is not None:
            layers[spec].append(layer)

    def order(spec: CacheSpec) -> tuple[bool, bool, int, int]:
        return spec.is_recurrent, spec.window.size != 0, -spec.window.size, spec.window.num_sinks

    return [CacheGroup(spec, tuple(layers[spec]), stage) for spec in sorted(layers, key=order)]


def locate_layers(groups: Sequence[CacheGroup]) -> list[tuple[int, int]]:
    """For each of this rank's layers in order: its group, and its index in that group's blocks."""
    places = {
        layer: (index, place)
        for index, group in enumerate(groups)
        for place, layer in enumerate(group.local_layers)
    }
    return [places[layer] for layer in sorted(places)]


class PagedKv:
    """A group's blocks. `blocks` is all of them as bytes, one row each."""

    def __init__(self, group: CacheGroup, blocks: Tensor) -> None:
        self.group = group
        self.spec = spec = group.spec
        self.blocks = blocks
        shape = (len(blocks), spec.num_kv_heads, group.num_layers, spec.kv_factor, -1)
        heads = blocks.view(spec.dtype).view(shape).transpose(1, 2)
        self.layers = heads.unbind(1)

        # Whatever the layout, keys are seen as [token][head_size / pack][pack] and values as
        # [token / pack][pack][head_size].
        pack, size, length = pack_factor(spec.dtype), spec.head_size, spec.vectors_per_block
        keys, values = (heads[:, :, :, half, : length * size] for half in (0, -1))
        self._scales = None  # or as [keys, values][token]
        if spec.is_quantized:
            self._scales = heads[..., length * size :].view(KV_SCALE_DTYPE)
        if spec.layout == KV_LAYOUT_PACKED:
            self._keys = keys.unflatten(-1, (size // pack, length, pack)).transpose(-3, -2)
            self._values = values.unflatten(-1, (length // pack, size, pack)).transpose(-2, -1)
        else:
            self._keys = keys.unflatten(-1, (length, size // pack, pack))
            self._values = values.unflatten(-1, (length // pack, pack, size))
        self._pack = pack

    @classmethod
    def allocate(cls, group: CacheGroup, num_blocks: int, device: torch.device = CPU) -> Self:
        """The host's new pages are zeros already, and take no memory until they are written."""
        size_bytes = num_blocks * group.block_size_bytes
        if device == CPU:
            memory = allocate(size_bytes)
        else:
            memory = torch.empty(size_bytes, dtype=torch.uint8, device=device)
        kv = cls(group, memory.view(num_blocks, -1))
        if device != CPU:
            kv.clear()
        return kv

    def states(self, layer: int) -> Tensor:
        """A recurrent layer's, as `[block, head, head_size]`."""
        return self.layers[layer][:, :, 0]

    def clear(self) -> None:
        self.blocks.zero_()
        wait_for_stream(self.blocks.device)  # or it could wipe what a pull or a tier has written

    def write(
        self, layer: int, blocks: Tensor, offsets: Tensor, keys: Tensor, values: Tensor
    ) -> None:
        """Store `[token, head, head_size]` keys and values at each token's block and offset."""
        pack, dtype = self._pack, self.spec.dtype
        if self._scales is not None:
            (keys, values), scales = quantize(torch.stack([keys, values]), dtype, KV_SCALE_DTYPE)
            self._scales[:, layer][blocks, :, :, offsets] = scales.permute(1, 2, 0)
        self._keys[:, layer][blocks, :, offsets] = keys.to(dtype).unflatten(-1, (-1, pack))
        self._values[:, layer][blocks, :, offsets // pack, offsets % pack] = values.to(dtype)

    def read(self, layer: int, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and values of these blocks, each as float32 `[head, token, head_size]`."""
        shape = (self.spec.num_kv_heads, -1, self.spec.head_size)
        keys, values = (x[blocks, layer].transpose(0, 1) for x in (self._keys, self._values))
        key_scales = value_scales = None
        if self._scales is not None:
            key_scales, value_scales = self._scales[blocks, layer].permute(2, 1, 0, 3).flatten(2)
        keys, values = keys.reshape(shape), values.reshape(shape)
        return dequantize(keys, key_scales), dequantize(values, value_scales)

    def copy_tokens(self, block: int, tokens: slice, source: Self, at: int, first: int) -> None:
        """Copy from block `at`, token `first`, of a pool with any layout and block size."""
        theirs, pack = slice(first, first + tokens.stop - tokens.start), self._pack
        self._keys[block, :, :, tokens] = source._keys[at, :, :, theirs]
        ours, sent = (slice(s.start // pack, s.stop // pack) for s in (tokens, theirs))
        self._values[block, :, :, ours] = source._values[at, :, :, sent]
        if self._scales is not None and source._scales is not None:
            self._scales[block, ..., tokens] = source._scales[at, ..., theirs]


def gather_blocks(kv: PagedKv, block_ids: Tensor, staging: Tensor) -> None:
    staging.copy_(kv.blocks[block_ids])


def scatter_blocks(kv: PagedKv, block_ids: Tensor, staging: Tensor, layout: KvLayout) -> None:
    staged = PagedKv(kv.group.with_spec(layout=layout), staging.to(kv.blocks.device))
    kv._keys[block_ids], kv._values[block_ids] = staged._keys, staged._values
    if kv._scales is not None and staged._scales is not None:
        kv._scales[block_ids] = staged._scales
