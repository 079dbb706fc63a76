"""Adding each token's LoRA to a product, in two launches whose shapes no adapter changes.

A program takes one slot's part for a tile of tokens, and ends at once if none of them has that
slot. No sum is split, so a token's bits do not depend on its batch.
"""

import triton.language as tl
from torch import Tensor

from ...low_rank import MAX_PARTS, ROW_UNIT, LowRankBatch, Place, padded_row
from ..common.chip import Chip
from ..common.launch import Value, ceil_div, jit, launch

_TOKENS, _RANKS, _WIDTH = tl.constexpr(16), tl.constexpr(16), tl.constexpr(128)
_PARTS, _UNIT, _WORDS = (tl.constexpr(n) for n in (MAX_PARTS, ROW_UNIT, len(Place._fields)))
_RANK, _DOWN, _UP, _FIRST_OUTPUT, _NUM_OUTPUTS = map(tl.constexpr, range(len(Place._fields)))


@jit
def _own_piece(token_slots: Value, table: Value, site: Value, num_tokens: Value) -> Value:
    """This program's tokens, which of them use its slot, its table entry, and its rank."""
    tokens = tl.program_id(0).to(tl.int64) * _TOKENS + tl.arange(0, _TOKENS)
    is_own = tl.load(token_slots + tokens, tokens < num_tokens, -1) == tl.program_id(1) // _PARTS
    entry = site * tl.num_programs(1) + tl.program_id(1)
    rank = tl.load(table + entry * _WORDS + _RANK).to(tl.int32) * tl.max(is_own.to(tl.int32))
    return tokens, is_own, entry, rank


@jit(do_not_specialize=["site", "num_tokens"], do_not_specialize_on_alignment=["token_slots"])
def _shrink(
    x: Value,
    inner: Value,
    token_slots: Value,
    table: Value,
    scales: Value,
    memory: Value,
    site: Value,
    num_tokens: Value,
    num_inputs: Value,
    max_rank: Value,
) -> None:
    tokens, is_own, entry, rank = _own_piece(token_slots, table, site, num_tokens)
    if tl.program_id(2) * _RANKS < rank:
        ranks, stride = tl.program_id(2) * _RANKS + tl.arange(0, _RANKS), _padded(num_inputs)
        down = memory + tl.multiple_of(tl.load(table + entry * _WORDS + _DOWN), _UNIT)
        sums = tl.zeros((_TOKENS, _RANKS), tl.float32)
        for start in range(0, num_inputs, _WIDTH):
            at = start + tl.arange(0, _WIDTH)
            inside = is_own[:, None] & (at[None, :] < num_inputs)
            left = tl.load(x + tokens[:, None] * num_inputs + at[None, :], inside, 0)
            inside = (ranks[None, :] < rank) & (at[:, None] < stride)
            right = tl.load(down + ranks[None, :] * stride + at[:, None], inside, 0)
            sums = tl.dot(left, right, sums, input_precision="ieee")
        rows = (tokens * _PARTS + tl.program_id(1) % _PARTS) * max_rank
        sums *= tl.load(scales + entry)
        tl.store(inner + rows[:, None] + ranks[None, :], sums, is_own[:, None])


@jit(do_not_specialize=["site", "num_tokens"], do_not_specialize_on_alignment=["token_slots"])
def _expand(
    out: Value,
    inner: Value,
    token_slots: Value,
    table: Value,
    memory: Value,
    site: Value,
    num_tokens: Value,
    width: Value,
    max_rank: Value,
) -> None:
    tokens, is_own, entry, rank = _own_piece(token_slots, table, site, num_tokens)
    if rank > 0:
        place = table + entry * _WORDS
        up = memory + tl.multiple_of(tl.load(place + _UP), _UNIT)
        first = tl.load(place + _FIRST_OUTPUT)
        num_outputs = tl.load(place + _NUM_OUTPUTS).to(tl.int32)
        rows = (tokens * _PARTS + tl.program_id(1) % _PARTS) * max_rank
        stride = _padded(num_outputs)
        for start in range(tl.program_id(2) * _WIDTH, num_outputs, tl.num_programs(2) * _WIDTH):
            columns, sums = start + tl.arange(0, _WIDTH), tl.zeros((_TOKENS, _WIDTH), tl.float32)
            for first_rank in range(0, rank, _RANKS):
                ranks = first_rank + tl.arange(0, _RANKS)
                left = tl.load(inner + rows[:, None] + ranks[None, :], is_own[:, None], 0)
                inside = (ranks[:, None] < rank) & (columns[None, :] < stride)
                right = tl.load(up + ranks[:, None] * stride + columns[None, :], inside, 0)
                sums = tl.dot(left, right, sums, input_precision="ieee")
            at = out + tokens[:, None] * width + first + columns[None, :]
            exists = is_own[:, None] & (columns[None, :] < num_outputs)
            tl.store(at, tl.load(at, exists).to(tl.float32) + sums, exists)


@jit
def _padded(length: Value) -> Value:
    return (length + _UNIT - 1) // _UNIT * _UNIT


def add_low_rank(out: Tensor, x: Tensor, batch: LowRankBatch, site: int, chip: Chip) -> None:
    slots, (num_tokens, num_inputs), width = batch.slots, x.shape, out.shape[1]
    max_rank = padded_row(slots.max_rank)
    inner = x.new_empty(num_tokens, MAX_PARTS, max_rank)
    pieces = ceil_div(num_tokens, _TOKENS.value), slots.num_slots * MAX_PARTS
    shared, where = (inner, batch.token_slots, slots.table), (slots.memory, site, num_tokens)
    grid = (*pieces, max_rank // _RANKS.value)
    launch(_shrink, grid, x, *shared, slots.scales, *where, num_inputs, max_rank)
    num_runs = min(
        ceil_div(width, _WIDTH.value), ceil_div(chip.num_multiprocessors, pieces[0] or 1)
    )
    launch(_expand, (*pieces, num_runs), out, *shared, *where, width, max_rank)
