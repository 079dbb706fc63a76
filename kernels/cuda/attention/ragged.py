"""Attention for chunks of any length. A program takes one KV head and a tile of its queries.

A tile's rows are (token, query head) pairs, so grouped queries share each load of K and V.
"""

import triton.language as tl
from torch import Tensor

from ...interface import PagedBatch
from ..common.launch import Value, jit, launch, padded
from ..common.pool import PER_TOKEN, pool_arguments, shape_of
from .softmax_tiles import attend, hidden_end, nothing_seen, score_factors, sink_weight, window_of


@jit
def _first_tile(
    query_starts: Value, sequence: Value, first: Value, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> Value:
    """Each sequence has a tile to spare, so this needs no sum over the ones before it."""
    return (tl.load(query_starts + sequence) - first) * GROUP // ROWS + sequence - first


def count_tiles(batch: PagedBatch, first_sequence: int, group: int, rows: int) -> int:
    """The tiles of the sequences from `first_sequence` on, if each token has `group` rows."""
    num_sequences = len(batch.query_starts) - 1 - first_sequence
    return (len(batch.positions) - first_sequence) * group // rows + num_sequences


@jit
def find_tile(
    tile: Value,
    query_starts: Value,
    first_sequence: Value,
    num_sequences: Value,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> Value:
    """A tile's (sequence's first token, first row in that sequence, rows of that sequence)."""
    sequence, after = first_sequence, num_sequences
    while after - sequence > 1:
        middle = (sequence + after) // 2
        is_reached = _first_tile(query_starts, middle, first_sequence, GROUP, ROWS) <= tile
        sequence = tl.where(is_reached, middle, sequence)
        after = tl.where(is_reached, after, middle)
    start = tl.load(query_starts + sequence)
    first_row = (tile - _first_tile(query_starts, sequence, first_sequence, GROUP, ROWS)) * ROWS
    return start, first_row, (tl.load(query_starts + sequence + 1) - start) * GROUP


@jit(
    do_not_specialize=["first_sequence", "num_sequences"],
    do_not_specialize_on_alignment=[*PER_TOKEN, "last_keys"],
)
def _ragged_attention(
    qkv: Value,
    out: Value,
    layer: Value,
    block_tables: Value,
    positions: Value,
    token_rows: Value,
    query_starts: Value,
    first_sequence: Value,
    num_sequences: Value,
    scale: Value,
    cap: Value,
    sink_logits: Value,
    last_keys: Value,
    NUM_HEADS: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    HALF_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    DIMS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    NUM_SINKS: tl.constexpr,
    IS_CHUNKED: tl.constexpr,
    IS_INVARIANT: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = NUM_HEADS // NUM_KV_HEADS
    # Backwards: a chunk's last tokens see the most keys, and short programs should come last.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile, kv_head = program // NUM_KV_HEADS, program % NUM_KV_HEADS
    start, first_row, num_rows = find_tile(
        tile, query_starts, first_sequence, num_sequences, GROUP, ROWS
    )
    if first_row >= num_rows:
        return
    exists = first_row + tl.arange(0, ROWS) < num_rows
    rows = tl.minimum(first_row + tl.arange(0, ROWS), num_rows - 1)
    tokens = (start + rows // GROUP).to(tl.int64)
    dims = tl.arange(0, DIMS)[None, :]
    columns = (kv_head * GROUP + rows % GROUP)[:, None] * HEAD_SIZE + dims
    at = qkv + tokens[:, None] * (NUM_HEADS + 2 * NUM_KV_HEADS) * HEAD_SIZE + columns
    queries = tl.load(at, dims < HEAD_SIZE, 0)
    own = tl.load(positions + tokens)
    lasts = own if last_keys is None else tl.load(last_keys + tokens)
    table = block_tables + tl.load(token_rows + start).to(tl.int64) * TABLE_STRIDE

    # fmt: off
    top, total, mixed = nothing_seen(ROWS, DIMS)
    diagonal = 0
    if not IS_INVARIANT:  # two loops could round differently, and chunks move the line between them
        diagonal = (tl.min(own) + 1) // KEYS * KEYS
        clear = 0  # every query sees the keys from here to the diagonal
        if WINDOW > 0:
            clear = hidden_end(tl.max(own), WINDOW, NUM_SINKS, IS_CHUNKED)
            clear = tl.minimum(tl.cdiv(clear, KEYS) * KEYS, diagonal)
            top, total, mixed = attend(
                queries, own, lasts, top, total, mixed, layer, table, kv_head, 0, clear, scale,
                cap, HEAD_SIZE, TOKENS_PER_BLOCK, HALF_STRIDE, HEAD_STRIDE, BLOCK_STRIDE, DIMS,
                KEYS, WINDOW, NUM_SINKS, IS_CHUNKED, IS_MASKED=True,
            )
        top, total, mixed = attend(
            queries, own, lasts, top, total, mixed, layer, table, kv_head, clear, diagonal,
            scale, cap, HEAD_SIZE, TOKENS_PER_BLOCK, HALF_STRIDE, HEAD_STRIDE, BLOCK_STRIDE, DIMS,
            KEYS, WINDOW, NUM_SINKS, IS_CHUNKED, IS_MASKED=False,
        )
    end = tl.max(lasts) + 1
    top, total, mixed = attend(
        queries, own, lasts, top, total, mixed, layer, table, kv_head, diagonal, end, scale, cap,
        HEAD_SIZE, TOKENS_PER_BLOCK, HALF_STRIDE, HEAD_STRIDE, BLOCK_STRIDE, DIMS, KEYS,
        WINDOW, NUM_SINKS, IS_CHUNKED, IS_MASKED=True,
    )
    # fmt: on
    if sink_logits is not None:
        total += sink_weight(sink_logits + kv_head * GROUP + rows % GROUP, top)
    mixed /= tl.where(total > 0, total, 1)[:, None]  # padding sees no key
    at = out + tokens[:, None] * NUM_HEADS * HEAD_SIZE + columns
    tl.store(at, mixed, exists[:, None] & (dims < HEAD_SIZE))


def ragged_attention(
    qkv: Tensor,
    out: Tensor,
    batch: PagedBatch,
    layer: int,
    scale: float,
    soft_cap: float,
    sink_logits: Tensor | None,
    first_sequence: int,
    is_invariant: bool,
) -> None:
    """Attend for the sequences from `first_sequence` on. Earlier ones must have one token each."""
    shape, num_sequences = shape_of(qkv, batch), len(batch.query_starts) - 1
    tiles = _choose_tiles(padded(shape["HEAD_SIZE"], 16), qkv.element_size(), is_invariant)
    if batch.kv.spec.is_quantized:  # scales and widened copies need the registers
        tiles["KEYS"] = min(tiles["KEYS"], 32)
    group = shape["NUM_HEADS"] // shape["NUM_KV_HEADS"]
    num_tiles = count_tiles(batch, first_sequence, group, tiles["ROWS"])
    launch(
        _ragged_attention,
        (num_tiles * shape["NUM_KV_HEADS"],),
        qkv,
        out,
        *pool_arguments(batch, layer),
        batch.query_starts,
        first_sequence,
        num_sequences,
        *score_factors(scale, soft_cap),
        sink_logits,
        batch.last_keys,
        IS_INVARIANT=is_invariant,
        **shape,
        **tiles,
        **window_of(batch),
    )


def _choose_tiles(dims: int, item_bytes: int, is_invariant: bool) -> dict[str, int]:
    """Tiles depend on the model, never the batch. Invariant ones also decode, so are short.

    They fit in 99 KiB, the least shared memory of any chip. Looking blocks up takes half of the
    pipeline's stages, so it takes five, where they fit, to load a tile during the one before it.
    """
    head_bytes = dims * item_bytes
    rows = min(128 if item_bytes == 2 and not is_invariant else 64, 32768 // head_bytes)
    keys = max(16, min(64 if item_bytes == 2 else 32, 16384 // head_bytes))
    num_warps = 8 if rows * head_bytes == 32768 else 4
    stages = 5 if item_bytes == 2 and dims <= 128 else 3 if head_bytes <= 1024 else 1
    return {"DIMS": dims, "ROWS": rows, "KEYS": keys, "num_warps": num_warps, "num_stages": stages}
