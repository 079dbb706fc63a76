"""A mixture of experts, as two grouped products.

A *choice* is one of a token's experts. Choices are sorted by expert on the device, and each expert
then has as many tiles of rows as its choices need, which may be none. The grid is the most that
there could be for so many tokens, so the host never needs the counts.
"""

from dataclasses import dataclass

import triton.language as tl
from torch import Tensor

from ...interface import Activation, ClampedSwiglu, LinearStack, are_gated
from ..common.chip import Chip
from ..common.elementwise import activate, own_tile, tiles_of
from ..common.launch import Value, ceil_div, jit, launch, padded
from .codes import weights_of
from .inputs import as_operand, in_column_order
from .tile_shapes import Tile, TileChooser
from .tiles import multiply, tile_of_program

_SORT_TILE = 2048


@jit(do_not_specialize=["num_choices", "first_expert"])
def _sort_choices(
    expert_ids: Value,
    order: Value,
    counts: Value,
    num_choices: Value,
    first_expert: Value,
    TILE: tl.constexpr,
) -> None:
    """A program lists one expert's choices, after those of the stack's earlier experts."""
    own, num_earlier = first_expert + tl.program_id(0), tl.zeros([TILE], tl.int32)
    for first in range(0, num_choices, TILE):
        choices = first + tl.arange(0, TILE)
        ids = tl.load(expert_ids + choices, choices < num_choices, -1)
        num_earlier += ((ids >= first_expert) & (ids < own)).to(tl.int32)
    order += tl.sum(num_earlier)
    count = 0
    for first in range(0, num_choices, TILE):
        choices = first + tl.arange(0, TILE)
        is_own = tl.load(expert_ids + choices, choices < num_choices, -1) == own
        tl.store(order + count + tl.cumsum(is_own.to(tl.int32), 0) - 1, choices, is_own)
        count += tl.sum(is_own.to(tl.int32))
    tl.store(counts + tl.program_id(0), count)


@jit(do_not_specialize=["num_experts", "choices_per_row", "steps_per_group"])
def _grouped_matmul(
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
    order: Value,
    counts: Value,
    num_experts: Value,
    choices_per_row: Value,
    num_columns: Value,
    depth: Value,
    steps_per_group: Value,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    STAGES: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    max_tiles = tl.num_programs(0) // tl.cdiv(num_columns, COLUMNS)
    tile, columns = tile_of_program(max_tiles, num_columns, COLUMNS)
    experts = tl.arange(0, EXPERTS)
    num_rows = tl.load(counts + experts, experts < num_experts, 0)
    num_tiles = tl.cdiv(num_rows, ROWS)
    is_earlier = tl.cumsum(num_tiles, 0) <= tile
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert >= num_experts:
        return
    places = (tile - tl.sum(tl.where(is_earlier, num_tiles, 0))) * ROWS + tl.arange(0, ROWS)
    has_row = places < tl.load(counts + expert)
    choices = tl.load(order + tl.sum(tl.where(is_earlier, num_rows, 0)) + places, has_row, 0)
    sums = multiply(
        x, x_scales, depth, choices // choices_per_row, has_row, weight, scales, zeros, mins,
        factors, min_factors, expert, columns, num_columns, depth, 0, tl.cdiv(depth, DEPTH),
        steps_per_group, DEPTH, STAGES, FORM,
    )  # fmt: skip
    if bias is not None:
        own = tl.load(bias + expert * num_columns + columns, columns < num_columns, 0)
        sums += own.to(tl.float32)[:, None]
    at = out + choices.to(tl.int64)[None, :] * num_columns + columns[:, None]
    tl.store(at, sums, has_row[None, :] & (columns < num_columns)[:, None])


@jit(do_not_specialize=["first_expert", "num_experts"])
def _add_choices(
    outputs: Value,
    expert_ids: Value,
    weights: Value,
    out: Value,
    width: Value,
    first_expert: Value,
    num_experts: Value,
    TOP_K: tl.constexpr,
) -> None:
    token, columns, inside = own_tile(width)
    sums = tl.zeros(columns.shape, tl.float32)
    for slot in tl.static_range(TOP_K):
        choice = token * TOP_K + slot
        expert = tl.load(expert_ids + choice) - first_expert
        is_here = inside & (expert >= 0) & (expert < num_experts)
        output = tl.load(outputs + choice * width + columns, is_here, 0).to(tl.float32)
        sums += output if weights is None else output * tl.load(weights + choice)
    tl.store(out + token * width + columns, sums, inside)


@dataclass(frozen=True)
class _Choices:
    expert_ids: Tensor  # [token, top_k]
    first_expert: int
    order: Tensor  # those of the stack's experts, by expert
    counts: Tensor  # [expert]


class ExpertMixer:
    def __init__(self, chip: Chip, is_batch_invariant: bool) -> None:
        self._chip = chip
        self._chooser = TileChooser(is_batch_invariant)

    def __call__(
        self,
        x: Tensor,
        expert_ids: Tensor,
        weights: Tensor,
        gate_up: LinearStack,
        down: LinearStack,
        first_expert: int,
        activation: Activation | ClampedSwiglu,
        weighs_inputs: bool,
    ) -> Tensor:
        out, num_experts = x.new_empty(x.shape), len(down.members)
        if not len(x):
            return out
        order, counts = expert_ids.new_empty(expert_ids.numel()), expert_ids.new_empty(num_experts)
        sizes = (len(order), first_expert, _SORT_TILE)
        launch(_sort_choices, (num_experts,), expert_ids, order, counts, *sizes, num_warps=8)
        choices = _Choices(expert_ids, first_expert, order, counts)
        before, after = (weights, None) if weighs_inputs else (None, weights)
        is_gated = are_gated(gate_up, down)
        inner = activate(self._product(x, gate_up, choices), activation, is_gated, before)
        outputs = self._product(inner, down, choices)
        sizes = (x.shape[1], first_expert, num_experts, expert_ids.shape[1])
        launch(_add_choices, tiles_of(out), outputs, expert_ids, after, out, *sizes)
        return out

    def _product(self, x: Tensor, stack: LinearStack, choices: _Choices) -> Tensor:
        """From a row for each token or each choice, a row for each choice.

        That of an expert outside the stack is left unwritten.
        """
        layer, ids, num_experts = stack.members[0], choices.expert_ids, len(stack.members)
        out = x.new_empty(ids.numel(), layer.out_features)
        x = in_column_order(x, layer, ids, choices.first_expert, num_experts)
        operand = as_operand(x, layer)
        # Loads are uneven, and a second tile would read an expert's weights again.
        num_rows = min(len(ids), 2 * ids.numel() // num_experts)
        tiles = (*self._chooser.not_yet_compiled(x, layer), self._chooser.choose(num_rows, layer))
        for tile in tiles:
            self._multiply(*operand, stack, choices, out, tile)
        return out

    def _multiply(
        self,
        x: Tensor,
        x_scales: Tensor | None,
        stack: LinearStack,
        choices: _Choices,
        out: Tensor,
        tile: Tile,
    ) -> None:
        layer, num_experts = stack.members[0], len(stack.members)
        num_chosen = min(num_experts, len(out))  # at most, and each may start a tile
        max_tiles = num_chosen + (len(out) - num_chosen) // tile.rows
        launch(
            _grouped_matmul,
            (max_tiles * ceil_div(layer.out_features, tile.columns),),
            x,
            x_scales,
            *weights_of(layer),
            layer.bias,
            out,
            choices.order,
            choices.counts,
            num_experts,
            len(out) // len(x),
            layer.out_features,
            layer.in_features,
            EXPERTS=padded(num_experts, 256),
            **tile.options(x, layer, self._chip),
        )
