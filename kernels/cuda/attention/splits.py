"""Split-KV decoding: several programs share a sequence's keys, and their results are merged.

That way a few long sequences still fill the chip. The grid depends only on the batch's size, as a
replayed graph needs.
"""

import torch
import triton.language as tl
from torch import Tensor

from ...interface import PagedBatch
from ..common.launch import Value, jit, launch, padded
from ..common.pool import PER_TOKEN
from .softmax_tiles import hidden_tiles, sink_weight, window_of

_MIN_SPLITS = 4  # for one long sequence among many short ones
_MAX_SPLITS = 32


@jit
def split_length(num_keys: Value, num_splits: Value, min_tiles: Value, KEYS: tl.constexpr) -> Value:
    """The keys in a split, in whole tiles. A short sequence leaves its last splits unused."""
    return tl.maximum(min_tiles, tl.cdiv(num_keys, num_splits * KEYS)) * KEYS


@jit
def store_split(
    outs: Value,
    log_totals: Value,
    heads: Value,
    exists: Value,
    top: Value,
    total: Value,
    mixed: Value,
    HEAD_SIZE: tl.constexpr,
) -> None:
    """`heads` count through all tokens' heads. The grid's second axis is the split."""
    slots = heads * tl.num_programs(1) + tl.program_id(1)
    dims = tl.arange(0, mixed.shape[1])[None, :]
    tl.store(log_totals + slots, top + tl.log2(total), exists)
    inside = exists[:, None] & (dims < HEAD_SIZE)
    tl.store(outs + slots[:, None] * HEAD_SIZE + dims, mixed / total[:, None], inside)


@jit(
    do_not_specialize=["num_heads", "num_splits", "fewest_tiles"],
    do_not_specialize_on_alignment=PER_TOKEN,
)
def _merge_splits(
    outs: Value,
    log_totals: Value,
    out: Value,
    positions: Value,
    sink_logits: Value,
    num_heads: Value,
    num_splits: Value,
    min_tiles: Value,
    HEAD_SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    KEYS: tl.constexpr,
    SPLITS: tl.constexpr,
    WINDOW: tl.constexpr,
    NUM_SINKS: tl.constexpr,
    IS_CHUNKED: tl.constexpr,
) -> None:
    head = tl.program_id(0).to(tl.int64)  # of all tokens' heads
    num_keys = tl.load(positions + tl.program_id(0) // num_heads) + 1
    if WINDOW > 0:
        num_keys -= hidden_tiles(num_keys - 1, 0, num_keys, WINDOW, NUM_SINKS, IS_CHUNKED, KEYS)[1]
    splits, dims = tl.arange(0, SPLITS), tl.arange(0, DIMS)
    is_used = splits * split_length(num_keys, num_splits, min_tiles, KEYS) < num_keys
    slots = head * num_splits + splits
    logs = tl.load(log_totals + slots, is_used, -1e30)  # finite, since padding uses no split
    weights = tl.exp2(logs - tl.max(logs))
    inside = is_used[:, None] & (dims[None, :] < HEAD_SIZE)
    parts = tl.load(outs + slots[:, None] * HEAD_SIZE + dims[None, :], inside, 0)
    total = tl.sum(weights)
    if sink_logits is not None:
        total += sink_weight(sink_logits + head % num_heads, tl.max(logs))
    merged = tl.sum(parts * weights[:, None], 0) / total
    tl.store(out + head * HEAD_SIZE + dims, merged, dims < HEAD_SIZE)


class Splits:
    """The partial results of a batch's decodes, for each head and split."""

    def __init__(self, out: Tensor, batch: PagedBatch, num_heads: int, room: int) -> None:
        """`room` is how many splits the chip would run in one wave."""
        self._out, self._batch, self._num_heads = out, batch, num_heads
        self.count = min(max(room, _MIN_SPLITS), _MAX_SPLITS)
        num_slots = batch.num_decodes * num_heads * self.count
        self.outs = out.new_empty(num_slots, out.shape[1] // num_heads, dtype=torch.float32)
        self.log_totals = out.new_empty(num_slots, dtype=torch.float32)

    def merge(self, min_tiles: int, keys_per_tile: int, sink_logits: Tensor | None = None) -> None:
        batch, size = self._batch, self.outs.shape[1]
        launch(
            _merge_splits,
            (batch.num_decodes * self._num_heads,),
            self.outs,
            self.log_totals,
            self._out,
            batch.positions,
            sink_logits,
            self._num_heads,
            self.count,
            min_tiles,
            HEAD_SIZE=size,
            DIMS=padded(size, 16),
            KEYS=keys_per_tile,
            SPLITS=_MAX_SPLITS,
            num_warps=4 if size <= 256 else 8,
            **window_of(batch),
        )
