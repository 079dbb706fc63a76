"""The latent cache write and latent attention, against the reference."""

import itertools

import pytest
import torch
from gpu import DEVICE, DTYPES, REFERENCE, assert_close, each_dtype, ints, randn, triton_kernels

from splitserve.core.utils.errors import SetupError
from splitserve.kernels.interface import PADDING, LatentRotary, PagedBatch
from splitserve.kernels.paged_kv import CacheGroup, CacheSpec, PagedKv
from splitserve.v1.kv_transfer_pb2 import KV_LAYOUT_TOKEN_MAJOR

LAYER, BLOCK, UNTURNED = 1, 16, 12
PAD = range(PADDING, 0)


def latent_group(size, dtype):
    return CacheGroup(
        CacheSpec(1, size, BLOCK, dtype, KV_LAYOUT_TOKEN_MAJOR, kv_factor=1), range(3)
    )


class Scene:
    """Runs of positions, one for each row, over earlier latents in a shuffled pool of NaNs."""

    def __init__(self, runs, num_heads, rank, tail, dtype, is_interleaved=True):
        torch.manual_seed(0)
        self.runs, self.group = runs, latent_group(rank + tail, dtype)
        longest = max(run.stop for run in runs)
        width = longest // BLOCK + 1
        self.tables = torch.randperm(width * len(runs)).int().view(-1, width).to(DEVICE)
        self.past = [randn(max(run.start, 0), 1, rank + tail) for run in runs]
        widths = (num_heads * rank, num_heads * (UNTURNED + tail), rank + tail)
        self.inputs = [[randn(len(run), n, dtype=dtype) for run in runs] for n in widths]
        turns, weight = randn(longest + 3, tail // 2), 1 + randn(rank, dtype=dtype).float() / 4
        angles = torch.cat([turns.cos(), turns.sin()], dim=1)
        self.rotary = LatentRotary(num_heads, angles, is_interleaved, weight, 1e-6)

    def pool(self):
        kv = PagedKv.allocate(self.group, self.tables.numel(), torch.device(DEVICE))
        kv.blocks.fill_(0xFF)
        for table, latents in zip(self.tables, self.past, strict=True):
            positions = torch.arange(len(latents), device=DEVICE)
            kv.write(LAYER, table[positions // BLOCK], positions % BLOCK, latents, latents)
        return kv

    def run(self, kernels, kv, parts=None):
        """`parts` are (row, slice of its run). By default, all of every run."""
        parts = parts or [(row, slice(None)) for row in range(len(self.runs))]
        runs = [self.runs[row][part] for row, part in parts]
        positions = ints(itertools.chain(*runs))
        batch = PagedBatch(
            kv,
            self.tables,
            positions,
            token_rows=ints(row for (row, _), run in zip(parts, runs, strict=True) for _ in run),
            query_starts=ints(itertools.accumulate(map(len, runs), initial=0)),
            num_decodes=len(list(itertools.takewhile(lambda run: len(run) == 1, runs))),
            position_ids=positions + 3,
        )
        inputs = [torch.cat([each[row][part] for row, part in parts]) for each in self.inputs]
        absorbed, queries, latents = (x.float() if kernels is REFERENCE else x for x in inputs)
        kernels.latent_cache_write(queries, latents, self.rotary, batch, LAYER)
        scale = self.group.spec.head_size**-0.5
        return kernels.latent_attention(
            absorbed, queries, self.rotary.num_heads, batch, LAYER, scale
        )


@each_dtype
@pytest.mark.parametrize(
    ("runs", "num_heads", "rank", "tail", "is_interleaved"),
    [
        ([range(150, 151), PAD, range(1), range(30, 36), range(1)], 16, 512, 64, True),
        ([range(64, 65), range(31, 33)], 70, 32, 16, True),  # several tiles for one token
        ([range(33, 34), range(3, 40), PAD], 2, 24, 6, False),
        ([range(300, 301), *[range(2, 3)] * 16], 1, 16, 8, False),  # more than fill the chip
    ],
    ids=["full size", "many heads", "few heads", "many decodes"],
)
def test_a_ragged_batch_matches_the_reference(dtype, runs, num_heads, rank, tail, is_interleaved):
    scene = Scene(runs, num_heads, rank, tail, dtype, is_interleaved)
    ours, theirs = scene.pool(), scene.pool()
    assert_close(scene.run(triton_kernels(), ours), scene.run(REFERENCE, theirs), dtype)
    stored = [kv.blocks.view(dtype) for kv in (ours, theirs)]
    assert torch.equal(*(x.isnan() for x in stored))  # nothing else is written, by padding either
    assert_close(*(x.nan_to_num() for x in stored), dtype)


@each_dtype
def test_deterministic_attention_is_the_same_in_any_chunks_and_company(dtype):
    kernels, scene = (
        triton_kernels(True),
        Scene([range(55, 70), range(9, 10), PAD], 6, 32, 8, dtype),
    )
    whole, kv = scene.run(kernels, scene.pool()), scene.pool()
    assert_close(whole, scene.run(REFERENCE, scene.pool()), dtype)
    first = scene.run(kernels, kv, [(1, slice(1)), (0, slice(4))])[1:]
    middle = scene.run(kernels, kv, [(0, slice(4, 14))])
    decoded = scene.run(kernels, kv, [(0, slice(14, 15)), (2, slice(1))])[:1]
    assert torch.equal(torch.cat([first, middle, decoded]), whole[:15])


def test_a_latent_too_large_for_the_tiles_is_refused():
    triton_kernels().check_cache(latent_group(512 + 64, DTYPES[-1]))
    with pytest.raises(SetupError, match="latents have 1088 elements; a GPU takes 576"):
        triton_kernels().check_cache(latent_group(1024 + 64, DTYPES[-1]))
