"""Which rank has which part of a block, and who reads what between two layouts.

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
    """Cells that lie side by side in a block of the owner's, and in a block of the reader's."""

    source_rank: int
    source_cell: int
    destination_cell: int
    num_cells: int


def cells_of(group: CacheGroupState, shard: Shard) -> list[Cell]:
    """In the order of a block: the rank's first head of each layer, then its second."""
    layers = shard.layers(sum(shard.layout.layers_per_stage))
    places = [
        (index, Cell(layer, head))
        for layer, num_heads in zip(group.layers, group.num_kv_heads_per_layer, strict=True)
        if layer in layers or group.is_draft  # which has no stages
        for index, head in enumerate(shard.heads.of(num_heads))
    ]
    return [cell for _, cell in sorted(places)]


def plan_reshape(source: CacheState, destination: CacheState) -> dict[int, list[list[Run]]]:
    """For each of the reader's ranks that take part, and each cache group, where its cells are.

    Each cell is read once. Where several of the owner's ranks have it, they get equal shares of
    the reading: of the readers if those are many, and otherwise of the layers.
    """
    plan: dict[int, list[list[Run]]] = {shard.rank: [] for shard in _taking_part(destination)}
    for theirs, ours in zip(source.groups, destination.groups, strict=True):
        holders, readers = _find_cells(theirs, source), _find_cells(ours, destination)
        turns = {layer: turn for turn, layer in enumerate(ours.layers)}
        found = defaultdict[int, list[tuple[int, int, int]]](list)
        for cell, places in readers.items():
            for index, (rank, place) in enumerate(places):
                turn, num_turns = index * len(turns) + turns[cell.layer], len(places) * len(turns)
                found[rank].append((place, *holders[cell][turn * len(holders[cell]) // num_turns]))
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
