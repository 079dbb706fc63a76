"""Which rank has which part of a block, and who reads what between two parallel layouts.

A *cell* is one KV head of one layer. A rank's block is its cells, end to end.
"""

from collections import defaultdict
from typing import NamedTuple

from splitserve.v1.kv_transfer_pb2 import CacheGroupState, CacheState

from ...core.config.parallel import Shard
from ...core.protocol.cache_state import layout_of


class Cell(NamedTuple):
    layer: int
    head: int


class Run(NamedTuple):
    """Cells that are contiguous in both a source block and a destination block."""

    source_rank: int
    source_cell: int
    destination_cell: int
    num_cells: int


def cells_of(group: CacheGroupState, shard: Shard) -> list[Cell]:
    """A rank's cells in block order: its first head of each layer, then its second."""
    layers = shard.layers(sum(shard.layout.layers_per_stage))
    places = [
        (index, Cell(layer, head))
        for layer, num_heads in zip(group.layers, group.num_kv_heads_per_layer, strict=True)
        if layer in layers or group.is_draft  # which has no stages
        for index, head in enumerate(shard.heads.of(num_heads))
    ]
    return [cell for _, cell in sorted(places)]


def plan_reshape(source: CacheState, destination: CacheState) -> dict[int, list[list[Run]]]:
    """For each destination rank that takes part, and each cache group, the runs to read.

    Each cell is read once. Source ranks that have the same cell share the load evenly: by
    destination rank if several want it, and otherwise by layer.
    """
    plan: dict[int, list[list[Run]]] = {shard.rank: [] for shard in _taking_part(destination)}
    for theirs, ours in zip(source.groups, destination.groups, strict=True):
        sources, destinations = _find_cells(theirs, source), _find_cells(ours, destination)
        turns = {layer: turn for turn, layer in enumerate(ours.layers)}
        found = defaultdict[int, list[tuple[int, int, int]]](list)
        for cell, places in destinations.items():
            for index, (rank, place) in enumerate(places):
                turn, num_turns = index * len(turns) + turns[cell.layer], len(places) * len(turns)
                found[rank].append((place, *sources[cell][turn * len(sources[cell]) // num_turns]))
        for rank, runs in plan.items():
            runs.append(_join(sorted(found[rank])))
    return plan


def _taking_part(state: CacheState) -> list[Shard]:
    return [s for s in layout_of(state).shards() if s.dp_rank == state.attention_dp_rank]


def _find_cells(group: CacheGroupState, state: CacheState) -> dict[Cell, list[tuple[int, int]]]:
    """Each rank that has a cell, and where in its block."""
    places = defaultdict[Cell, list[tuple[int, int]]](list)
    for shard in _taking_part(state):
        for place, cell in enumerate(cells_of(group, shard)):
            places[cell].append((shard.rank, place))
    return places


def _join(cells: list[tuple[int, int, int]]) -> list[Run]:
    runs: list[Run] = []
    for destination, rank, source in cells:
        last = runs[-1] if runs else None
        if last and (rank, source) == (last.source_rank, last.source_cell + last.num_cells):
            runs[-1] = last._replace(num_cells=last.num_cells + 1)
        else:
            runs.append(Run(rank, source, destination, 1))
    return runs
