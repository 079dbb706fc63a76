"""The shapes of a matrix product's tiles, and which one to take."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...interface import Linear, QuantizedLinear
from ..common.chip import Chip
from ..common.launch import ceil_div
from .codes import form_of
from .packing import CODES_STEP, four_bit_run, is_widened

_MAX_STAGES = 4
_SPARE_BYTES = 18 << 10  # of shared memory, for scales and widened weights


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    depth_bytes: int  # of a row of activations
    num_warps: int
    programs_per_multiprocessor: int  # that splitting aims for

    def options(self, x: Tensor, layer: Linear, chip: Chip) -> dict[str, Any]:
        """For a kernel that calls `multiply`. No step crosses from one group into the next."""
        depth, group_size = self.depth_bytes // x.element_size(), layer.in_features
        is_grouped, weight_bytes = False, layer.weight.element_size()
        if form := form_of(layer):  # a stage has room for its weights once they are widened
            depth, weight_bytes = CODES_STEP, x.element_size()
        elif isinstance(layer, QuantizedLinear) and layer.zeros is not None:
            is_grouped, weight_bytes, group_size = True, 0.5, layer.group_size
            depth = four_bit_run(layer.in_features, group_size, layer.dtype)
        elif isinstance(layer, QuantizedLinear) and layer.group_size < layer.in_features:
            is_grouped, group_size = True, layer.group_size
            depth = math.gcd(depth, group_size)
        # Where room is short, on chips before Hopper and on desktop ones, a stage needs none.
        stage_bytes = depth * (self.rows * x.element_size() + self.columns * weight_bytes)
        room = 1 + int((chip.shared_bytes - _SPARE_BYTES) // stage_bytes)
        # With two warps it compiles to the older tensor-core instructions, which take a weight
        # from registers in about half as many steps at so few rows.
        num_warps = 2 if self.rows == 16 and is_widened(layer) else self.num_warps
        return {
            "steps_per_group": ceil_div(group_size, depth) if is_grouped else None,
            "ROWS": self.rows,
            "COLUMNS": self.columns,
            "DEPTH": depth,
            "STAGES": min(room, _MAX_STAGES),
            "FORM": form,
            "num_warps": num_warps,
        }


_SHORT = Tile(16, 64, 256, 4, 4)
_MIDDLE = Tile(64, 64, 128, 4, 2)
_TALL = Tile(128, 128, 128, 8, 1)
_WIDE = Tile(64, 128, 128, 4, 1)


def tiles_for(layer: Linear, is_batch_invariant: bool) -> Sequence[Tile]:
    """The shortest first. In a batch-invariant kernel, each matrix has one tile."""
    if not is_batch_invariant:
        return _SHORT, _MIDDLE, _TALL
    if layer.weight.dtype == torch.float32:  # without tensor cores, a spare row is costly
        return (_SHORT,)
    return (_WIDE,) if layer.scales is None else (_MIDDLE,)


class TileChooser:
    """Chooses the tiles of one kernel."""

    def __init__(self, is_batch_invariant: bool) -> None:
        self._is_batch_invariant = is_batch_invariant
        self._compiled: set[tuple[object, ...]] = set()

    def choose(self, num_rows: int, layer: Linear) -> Tile:
        tiles = tiles_for(layer, self._is_batch_invariant)
        return next((tile for tile in tiles if num_rows <= tile.rows), tiles[-1])

    def not_yet_compiled(self, x: Tensor, layer: Linear) -> Sequence[Tile]:
        """The caller runs each of these now, since the warm-up's batches may skip a tile."""
        parts = (getattr(part, "shape", part) for part in vars(layer).values())
        kind = (x.dtype, x.shape[1], layer.weight.dtype, form_of(layer), *parts)
        if x.is_cpu or kind in self._compiled:
            return ()
        self._compiled.add(kind)
        return tiles_for(layer, self._is_batch_invariant)
