"""The products that cuBLAS does not do: with small weights, by head, or batch-invariant.

cuBLAS picks its tiles, and whether to split the sum, by the number of rows. So do these, unless
they are batch-invariant. Then there is one tile shape, and no sum is split.
"""

from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from ...interface import Linear
from ..common.chip import Chip
from ..common.launch import Value, ceil_div, jit, launch
from .codes import weights_of
from .inputs import as_operand, in_column_order
from .tile_shapes import Tile, TileChooser
from .tiles import multiply, tile_of_program

_MIN_STEPS = 4  # in a split, or its pipeline would never fill
_MAX_SPLITS = 8
_MERGE_TILE = 256


@jit(do_not_specialize=["num_rows", "steps_per_split", "steps_per_group"])
def _matmul(
    x: Value,
    x_scales: Value,
    weight: Value,
    scales: Value,
    zeros: Value,
    mins: Value,
    factors: Value,
    min_factors: Value,
    bias: Value,
    out: Value,
    parts: Value,
    num_rows: Value,
    head_size: Value,
    num_columns: Value,
    depth: Value,
    steps_per_split: Value,
    steps_per_group: Value,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    split, head, num_heads = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    row_tile, columns = tile_of_program(tl.cdiv(num_rows, ROWS), num_columns, COLUMNS)
    tokens = row_tile * ROWS + tl.arange(0, ROWS)
    rows, first_step = tokens.to(tl.int64) * num_heads + head, split * steps_per_split
    last_step = tl.minimum(first_step + steps_per_split, tl.cdiv(depth, DEPTH))
    sums = multiply(
        x, x_scales, head_size, rows, tokens < num_rows, weight, scales, zeros, mins, factors,
        min_factors, head, columns, num_columns, depth, first_step, last_step, steps_per_group,
        DEPTH, STAGES, FORM,
    )  # fmt: skip
    columns = columns[:, None]
    if bias is not None:
        sums += tl.load(bias + columns, (columns < num_columns) & (split == 0), 0).to(tl.float32)
    # From the tile's first row, since offsets of 64 bits would not fit in the registers.
    first = (row_tile.to(tl.int64) * ROWS * num_heads + head) * num_columns
    at = tl.arange(0, ROWS)[None, :] * num_heads * num_columns + columns
    exists = (tokens < num_rows)[None, :] & (columns < num_columns)
    if tl.num_programs(1) == 1:
        tl.store(out + first + at, sums, exists)
    else:
        tl.store(parts + split * num_rows * num_heads * num_columns + first + at, sums, exists)


@jit(do_not_specialize=["size", "num_splits"])
def _add_splits(
    parts: Value,
    out: Value,
    size: Value,
    num_splits: Value,
    SPLITS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    at, splits = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.arange(0, SPLITS)[:, None]
    inside = (splits < num_splits) & (at[None, :] < size)
    sums = tl.sum(tl.load(parts + splits * size + at[None, :], inside, 0), 0)
    tl.store(out + at, sums, at < size)


class Matmul:
    """Chooses a tile by the number of rows, and splits each sum if tiles cannot fill the chip."""

    def __init__(self, chip: Chip, is_batch_invariant: bool) -> None:
        self._chip = chip
        self._chooser = TileChooser(is_batch_invariant)
        self._max_splits = 1 if is_batch_invariant else _MAX_SPLITS

    def __call__(self, x: Tensor, members: Sequence[Linear]) -> Tensor:
        """`x` has a head for each member of a stack. A single matrix needs no stack."""
        layer = members[0]
        for tile in self._chooser.not_yet_compiled(x, layer):  # one row is split as far as any
            self._multiply(x.new_zeros(1, x.shape[1]), layer, len(members), tile)
        return self._multiply(x, layer, len(members), self._chooser.choose(len(x), layer))

    def _multiply(self, x: Tensor, layer: Linear, num_heads: int, tile: Tile) -> Tensor:
        out = x.new_empty(len(x), num_heads * layer.out_features)
        x, x_scales = as_operand(in_column_order(x, layer), layer)
        options = tile.options(x, layer, self._chip)
        num_tiles = ceil_div(len(x), tile.rows) * ceil_div(layer.out_features, tile.columns)
        num_steps = ceil_div(layer.in_features, options["DEPTH"])
        room = tile.programs_per_multiprocessor * self._chip.num_multiprocessors
        room //= max(1, num_tiles * num_heads)
        num_splits = max(1, min(room, num_steps // _MIN_STEPS, self._max_splits))
        # Never empty, so that its address is aligned, and one compiled kernel serves both cases.
        parts = x.new_empty(num_splits * out.numel() if num_splits > 1 else 1, dtype=torch.float32)
        launch(
            _matmul,
            (num_tiles, num_splits, num_heads),
            x,
            x_scales,
            *weights_of(layer),
            layer.bias,
            out,
            parts,
            len(x),
            x.shape[1] // num_heads,
            layer.out_features,
            layer.in_features,
            ceil_div(num_steps, num_splits),
            **options,
        )
        if num_splits > 1:
            grid = (ceil_div(out.numel(), _MERGE_TILE),)
            launch(_add_splits, grid, parts, out, out.numel(), num_splits, _MAX_SPLITS, _MERGE_TILE)
        return out
