"""Attention of all heads over one latent for each token, which is both its key and its value.

A tile's rows are (token, head) pairs, so they share each load of latents. A latent is read as two
tiles, its body and its rotated tail, since a tile's sides are powers of two.
"""

import triton.language as tl
from torch import Tensor

from ...interface import PagedBatch
from ..common.chip import Chip
from ..common.launch import Value, ceil_div, jit, launch, padded
from ..common.pool import PER_TOKEN, latent_offsets, latent_shape_of, pool_arguments
from .ragged import count_tiles, find_tile
from .softmax_tiles import LOG2_E, load_heads, nothing_seen
from .splits import Splits, split_length, store_split


@jit
def _attend(
    absorbed: Value,
    queries: Value,
    heads: Value,
    positions: Value,
    layer: Value,
    table: Value,
    start: Value,
    end: Value,
    scale: Value,
    QUERY_SIZE: tl.constexpr,
    RANK: tl.constexpr,
    TAIL: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    RANK_TILE: tl.constexpr,
    TAIL_TILE: tl.constexpr,
    KEYS: tl.constexpr,
) -> Value:
    """As `softmax_tiles.attend`, from nothing seen. `heads` count through all tokens' heads."""
    dtype = absorbed.dtype.element_ty
    query_bodies = load_heads(absorbed + heads * RANK, dtype, RANK, RANK_TILE)
    query_tails = load_heads(queries + (heads + 1) * QUERY_SIZE - TAIL, dtype, TAIL, TAIL_TILE)
    top, total, mixed = nothing_seen(heads.shape[0], RANK_TILE)
    for first in range(start, end, KEYS):
        keys = first + tl.arange(0, KEYS)
        stored = tl.minimum(keys, end - 1)  # what lies past the end could be NaN, or no block
        at = layer + latent_offsets(table, stored, RANK + TAIL, TOKENS_PER_BLOCK, BLOCK_STRIDE)
        bodies = load_heads(at, dtype, RANK, RANK_TILE)
        tails = load_heads(at + RANK, dtype, TAIL, TAIL_TILE)
        scores = tl.dot(query_tails, tl.trans(tails), input_precision="ieee")
        scores = tl.dot(query_bodies, tl.trans(bodies), scores, input_precision="ieee")
        scores = tl.where(keys[None, :] <= positions[:, None], scores * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        top, total = new_top, tl.fma(total, decay, tl.sum(weights, 1))
        mixed = tl.dot(weights.to(dtype), bodies, mixed * decay[:, None], input_precision="ieee")
    return top, total, mixed


@jit(do_not_specialize=["fewest_tiles"], do_not_specialize_on_alignment=PER_TOKEN)
def _attend_to_latent_split(
    absorbed: Value,
    queries: Value,
    layer: Value,
    block_tables: Value,
    positions: Value,
    token_rows: Value,
    scale: Value,
    outs: Value,
    log_totals: Value,
    min_tiles: Value,
    NUM_HEADS: tl.constexpr,
    QUERY_SIZE: tl.constexpr,
    RANK: tl.constexpr,
    TAIL: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    RANK_TILE: tl.constexpr,
    TAIL_TILE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (NUM_HEADS + ROWS - 1) // ROWS
    token, rows = tl.program_id(0) // TILES, tl.program_id(0) % TILES * ROWS + tl.arange(0, ROWS)
    position = tl.load(positions + token)
    length = split_length(position + 1, tl.num_programs(1), min_tiles, KEYS)
    start = tl.program_id(1) * length
    if start > position:
        return
    heads = token.to(tl.int64) * NUM_HEADS + tl.minimum(rows, NUM_HEADS - 1)
    table = block_tables + tl.load(token_rows + token).to(tl.int64) * TABLE_STRIDE
    top, total, mixed = _attend(
        absorbed, queries, heads, tl.full([ROWS], position, tl.int32), layer, table,
        start, tl.minimum(start + length, position + 1), scale,
        QUERY_SIZE, RANK, TAIL, TOKENS_PER_BLOCK, BLOCK_STRIDE, RANK_TILE, TAIL_TILE, KEYS,
    )  # fmt: skip
    store_split(outs, log_totals, heads, rows < NUM_HEADS, top, total, mixed, RANK)


@jit(
    do_not_specialize=["first_sequence", "num_sequences"], do_not_specialize_on_alignment=PER_TOKEN
)
def _ragged_latent_attention(
    absorbed: Value,
    queries: Value,
    layer: Value,
    block_tables: Value,
    positions: Value,
    token_rows: Value,
    scale: Value,
    out: Value,
    query_starts: Value,
    first_sequence: Value,
    num_sequences: Value,
    NUM_HEADS: tl.constexpr,
    QUERY_SIZE: tl.constexpr,
    RANK: tl.constexpr,
    TAIL: tl.constexpr,
    TOKENS_PER_BLOCK: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    TABLE_STRIDE: tl.constexpr,
    RANK_TILE: tl.constexpr,
    TAIL_TILE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # the longest first
    start, first_row, num_rows = find_tile(
        tile, query_starts, first_sequence, num_sequences, NUM_HEADS, ROWS
    )
    if first_row >= num_rows:
        return
    rows = first_row + tl.arange(0, ROWS)
    heads = start.to(tl.int64) * NUM_HEADS + tl.minimum(rows, num_rows - 1)
    own_positions = tl.load(positions + heads // NUM_HEADS)
    table = block_tables + tl.load(token_rows + start).to(tl.int64) * TABLE_STRIDE
    _top, total, mixed = _attend(
        absorbed, queries, heads, own_positions, layer, table, 0, tl.max(own_positions) + 1, scale,
        QUERY_SIZE, RANK, TAIL, TOKENS_PER_BLOCK, BLOCK_STRIDE, RANK_TILE, TAIL_TILE, KEYS,
    )  # fmt: skip
    mixed /= tl.where(total > 0, total, 1)[:, None]  # padding sees no key
    dims = tl.arange(0, RANK_TILE)[None, :]
    tl.store(out + heads[:, None] * RANK + dims, mixed, (rows < num_rows)[:, None] & (dims < RANK))


def latent_attention(
    absorbed: Tensor,
    queries: Tensor,
    num_heads: int,
    batch: PagedBatch,
    layer: int,
    scale: float,
    num_decodes: int,
    chip: Chip,
) -> Tensor:
    """The keys of the first `num_decodes` sequences are split."""
    out = absorbed.new_empty(absorbed.shape)
    shape = latent_shape_of(queries, num_heads, absorbed.shape[1] // num_heads, batch)
    common = (absorbed, queries, *pool_arguments(batch, layer), scale * LOG2_E)
    if num_decodes:
        tiles = _choose_tiles(padded(num_heads, 16), absorbed.element_size(), chip)
        num_runs = num_decodes * ceil_div(num_heads, tiles["ROWS"])
        room = (2 if tiles["ROWS"] == 16 else 1) * chip.num_multiprocessors // num_runs
        splits = Splits(out, batch, num_heads, room)
        # A split writes as many bytes for each head as two keys have. On a full chip that counts.
        min_tiles = 2 if room else max(8, tiles["ROWS"] // 2)
        own = (splits.outs, splits.log_totals, min_tiles)
        launch(_attend_to_latent_split, (num_runs, splits.count), *common, *own, **shape, **tiles)
        splits.merge(min_tiles, tiles["KEYS"])
    if num_decodes < len(out):
        tiles = _choose_tiles(64, absorbed.element_size(), chip)
        num_tiles = count_tiles(batch, num_decodes, num_heads, tiles["ROWS"])
        own = (out, batch.query_starts, num_decodes, len(batch.query_starts) - 1)
        launch(_ragged_latent_attention, (num_tiles,), *common, *own, **shape, **tiles)
    return out


def _choose_tiles(max_rows: int, item_bytes: int, chip: Chip) -> dict[str, int]:
    """For latents of up to 512 + 64 elements. Only on Hopper do 64 rows' sums fit in registers.

    Looking blocks up takes half of the pipeline's stages.
    """
    if item_bytes == 4:
        return {"ROWS": 16, "KEYS": 16, "num_warps": 8, "num_stages": 1}
    rows = min(max_rows, 64 if chip.capability == 90 else 32)
    stages = 5 if rows == 16 or chip.shared_bytes > 128 << 10 else 3
    return {"ROWS": rows, "KEYS": 32, "num_warps": 4 if rows == 16 else 8, "num_stages": stages}
