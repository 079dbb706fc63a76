"""How a pool describes itself, and which other pools that description matches."""

from dataclasses import replace

import torch

from splitserve.core.config.parallel import ParallelConfig, Shard
from splitserve.core.config.window import NO_WINDOW, Window
from splitserve.core.protocol.cache_state import find_mismatch
from splitserve.kernels.paged_kv import CacheSpec, PagedKv, group_layers, locate_layers
from splitserve.kernels.reference import ReferenceKernels
from splitserve.kvtransfer.layout.state import LocalPool
from splitserve.v1.kv_transfer_pb2 import CACHE_KIND_FULL_ATTENTION, CACHE_KIND_SLIDING_WINDOW

SPEC = CacheSpec(2, 8, 16, torch.float32, total_num_kv_heads=4)
SPECS = [replace(SPEC, window=window) for window in (Window(32), NO_WINDOW, Window(32), Window(32))]


def describe(groups, **options):
    kv = [PagedKv.allocate(group, 1) for group in groups]
    return LocalPool("worker", kv, ReferenceKernels(), b"", 64, **options).cache_state


def test_layers_with_equal_specs_form_a_group():
    groups = group_layers([SPEC, replace(SPEC, head_size=16), SPEC])
    assert [(group.spec.head_size, group.layers) for group in groups] == [(8, (0, 2)), (16, (1,))]
    assert locate_layers(groups) == [(0, 0), (1, 0), (0, 1)]


def test_a_rank_describes_the_kv_of_the_whole_worker():
    shard = Shard(ParallelConfig(tensor_size=2, pipeline_size=2), rank=0)
    groups = group_layers(SPECS, shard.layers(len(SPECS)))
    assert [(group.local_layers, group.num_layers) for group in groups] == [([], 1), ([2, 3], 2)]
    state = describe(groups, shard=shard)
    assert state.layers_per_stage == [2, 2]
    assert [(g.kind, g.layers, g.num_kv_heads_per_layer) for g in state.groups] == [
        (CACHE_KIND_FULL_ATTENTION, [1], [4]),
        (CACHE_KIND_SLIDING_WINDOW, [0, 2, 3], [4, 4, 4]),
    ]


def test_layers_that_store_nothing_still_count_toward_the_stages():
    shard = Shard(ParallelConfig(pipeline_size=2), rank=1)
    groups = group_layers([None, SPEC, None, SPEC, None, None], shard.layers(6))
    state = describe(groups, shard=shard, num_layers=6)
    assert (state.layers_per_stage, state.groups[0].layers) == ([3, 3], [1, 3])


def test_a_state_without_kinds_matches_and_one_with_other_kinds_does_not():
    ours, theirs = (describe(group_layers(SPECS)) for _ in range(2))
    for group in theirs.groups:
        group.ClearField("kind")
    assert find_mismatch(ours, theirs) is None
    assert find_mismatch(theirs, ours) is None
    for kind in (CACHE_KIND_SLIDING_WINDOW, 99):  # and one that this version does not know
        theirs.groups[0].kind = kind
        assert find_mismatch(ours, theirs) == "different kinds of KV cache"
