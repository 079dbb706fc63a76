"""The plan between two layouts, carried out on blocks whose every element says what it is."""

import asyncio
import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.kvtransfer.backends.composite import ReshapedTransport
from splitserve.kvtransfer.layout.plan import BlockTable, plan_pull
from splitserve.kvtransfer.layout.reshape import Run, plan_reshape
from splitserve.v1.kv_transfer_pb2 import CacheState


def state_of(heads, groups, tp=1, stages=None, dp_rank=None):
    state = CacheState(
        tensor_parallel_size=tp,
        pipeline_parallel_size=len(stages or [0]),
        layers_per_stage=stages or [len(heads)],
        attention_dp_size=1 if dp_rank is None else tp,
        attention_dp_rank=dp_rank or 0,
    )
    for group in sorted(set(groups)):
        layers = [layer for layer, each in enumerate(groups) if each == group]
        state.groups.add(layers=layers, num_kv_heads_per_layer=[heads[i] for i in layers])
    return state


def held(state, group, rank):
    """The (layer, head) pairs of a rank's block, as kv_transfer.proto describes them."""
    tp, stages = state.tensor_parallel_size, state.layers_per_stage
    stage, index = len(stages) - 1 - rank // tp, rank % tp
    if state.attention_dp_size > 1:
        if index != state.attention_dp_rank:
            return None
        tp, index = 1, 0
    first, by_layer = sum(stages[:stage]), []
    for layer, count in zip(group.layers, group.num_kv_heads_per_layer, strict=True):
        if first <= layer < first + stages[stage]:
            own = np.arange(count).repeat(max(1, tp // count)).reshape(tp, -1)[index]
            by_layer.append([(layer, head) for head in own.tolist()])
    return [cell for cells in itertools.zip_longest(*by_layer) for cell in cells if cell]


def ranks_of(state):
    return range(state.tensor_parallel_size * state.pipeline_parallel_size)


@st.composite
def pairs_of_layouts(draw):
    sizes = draw(st.tuples(*[st.sampled_from([1, 2, 3, 4, 6, 8])] * 2))
    fitting = [n for n in (1, 2, 3, 4, 6, 8, 24) if all(n % tp == 0 or tp % n == 0 for tp in sizes)]
    heads = draw(st.lists(st.sampled_from(fitting), min_size=1, max_size=6))
    groups = [draw(st.integers(0, 1)) for _ in heads]

    def layout(tp):
        ends = [end for end in range(1, len(heads)) if draw(st.booleans())]
        stages = np.diff([0, *ends, len(heads)]).tolist()
        return state_of(heads, groups, tp, stages, draw(st.none() | st.integers(0, tp - 1)))

    return layout(sizes[0]), layout(sizes[1])


def label(cell, token):
    return (cell[0] * 100 + cell[1]) * 1000 + token


class Copier:
    """A transport to a rank whose pool is integers, which counts how often it writes each."""

    name = "grpc"

    def __init__(self, source, staging, num_writes):
        self.source, self.staging, self.num_writes = source, staging, num_writes

    async def read(self, lease_id, pieces):
        for _, block, offset, to_block, to_offset, size in pieces:
            assert 0 <= offset < offset + size <= self.source.shape[1]
            self.staging[to_block, to_offset:][:size] = self.source[block, offset:][:size]
            self.num_writes[to_block, to_offset:][:size] += 1


@settings(max_examples=150)
@given(
    pairs_of_layouts(),
    st.sampled_from([1, 2, 4]),
    st.sampled_from([1, 2, 4]),
    st.integers(1, 2),
    st.randoms(use_true_random=False),
)
def test_every_element_is_written_once_from_the_right_source(pair, theirs, ours, length, rng):
    (source, destination), num_tokens = pair, 4 * length
    tables = [rng.sample(range(num_tokens // size), num_tokens // size) for size in (theirs, ours)]

    def pool(cells, table, size):
        blocks = np.zeros((len(table), len(cells), size), np.int64)
        for token, (index, cell) in itertools.product(range(num_tokens), enumerate(cells)):
            blocks[table[token // size], index, token % size] = label(cell, token)
        return blocks

    plan = plan_reshape(source, destination)
    for index, group in enumerate(destination.groups):
        sources = {
            rank: pool(cells, tables[0], theirs).reshape(len(tables[0]), -1)
            for rank in ranks_of(source)
            if (cells := held(source, group, rank))
        }
        for rank in ranks_of(destination):
            if not (cells := held(destination, group, rank)):
                assert rank not in plan if cells is None else plan[rank][index] == []
                continue
            # The source's blocks arrive with the destination's cells, and are then cut to its size.
            width = len(cells) * theirs
            staging, num_writes = np.zeros((2, len(tables[0]), width), np.int64)
            by_rank = {r: Copier(each, staging, num_writes) for r, each in sources.items()}
            transport = ReshapedTransport(by_rank, [plan[rank][index]], [theirs])
            region = torch.empty(0, len(cells) * ours)
            ends = [BlockTable(tables[0], theirs)], [BlockTable(tables[1], ours)]
            pieces = plan_pull(*ends, range(num_tokens), [region])
            staged = [
                p._replace(destination_block=p.source_block, destination_offset=p.source_offset)
                for p in pieces
            ]
            asyncio.run(transport.read(b"", staged))
            assert (num_writes == 1).all()

            written = np.zeros((len(tables[1]), len(cells), ours), np.int64)
            for _, block, offset, to_block, to_offset, size in pieces:
                first, to, count = (x // len(cells) for x in (offset, to_offset, size))
                tokens = staging[block].reshape(len(cells), theirs)[:, first : first + count]
                written[to_block, :, to : to + count] += tokens
            assert (written == pool(cells, tables[1], ours)).all()


@pytest.mark.parametrize(
    ("sources", "destinations"), [(4, 1), (4, 2), (2, 4), (4, 4), (3, 2), (2, 3)]
)
def test_reads_are_spread_evenly_over_replicas(sources, destinations):
    source, destination = (state_of([1] * 12, [0] * 12, tp) for tp in (sources, destinations))
    num_read = Counter()
    for (runs,) in plan_reshape(source, destination).values():
        assert len(runs) <= -(-sources // destinations) + 1
        for run in runs:
            num_read[run.source_rank] += run.num_cells
    assert num_read == dict.fromkeys(range(sources), 12 * destinations // sources)


def test_each_group_is_planned_with_its_own_block_sizes():
    source = [BlockTable([5, 6], 16), BlockTable([7], 32)]
    destination = [BlockTable([1], 32), BlockTable([2, 3, -1, 4], 8)]
    pieces = plan_pull(source, destination, range(32), [torch.empty(0, 32), torch.empty(0, 16)])
    assert pieces[:2] == [(0, 5, 0, 1, 0, 16), (0, 6, 0, 1, 16, 16)]
    assert pieces[2:] == [(1, 7, 0, 2, 0, 16), (1, 7, 16, 3, 0, 16), (1, 7, 48, 4, 0, 16)]


def test_between_tensor_sizes_a_block_is_one_run_from_each_rank():
    small, large = (state_of([8] * 80, [0] * 80, tp) for tp in (2, 4))
    assert plan_reshape(small, large)[3] == [[Run(1, 160, 0, 160)]]
    assert plan_reshape(large, small)[1] == [[Run(2, 0, 0, 160), Run(3, 0, 160, 160)]]
