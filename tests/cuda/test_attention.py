"""Rotary + cache write and paged attention, against the reference."""

import itertools
import mmap

import pytest
import torch
from gpu import DEVICE, DTYPES, ON_GPU, assert_close, ints, randn, triton_kernels
from hypothesis import example, given, settings
from hypothesis import strategies as st

from splitserve.kernels.interface import PADDING, HeadNorm, PagedBatch
from splitserve.kernels.memory import allocate_staging
from splitserve.kernels.paged_kv import CacheGroup, PagedKv
from splitserve.kernels.reference import ReferenceKernels
from splitserve.v1.kv_transfer_pb2 import KV_LAYOUT_TOKEN_MAJOR

REFERENCE = ReferenceKernels(torch.device(DEVICE))
LAYER = 1
PAD = (PADDING, 1)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
few = settings(max_examples=5 if ON_GPU else 12)  # a GPU compiles each new shape
heads = st.tuples(
    st.sampled_from([(1, 1), (6, 2), (7, 1), (8, 2), (20, 1)]),
    st.sampled_from([8, 64, 80, 128, 256]),
)
starts = st.sampled_from([0, 15, 16, 63, 64, 127, 128, 129, 520])


class Scene:
    """Chunks, each a (first position, length), over earlier KV in a shuffled pool of NaNs."""

    def __init__(self, chunks, heads, block_size, dtype, has_norm=False, seed=0):
        torch.manual_seed(seed)
        (num_heads, num_kv_heads), size = heads
        self.chunks, self.dtype = chunks, dtype
        self.group = CacheGroup(2, num_kv_heads, size, block_size, dtype, KV_LAYOUT_TOKEN_MAJOR)
        longest = max(start + length for start, length in chunks) + 1
        width = longest // block_size + 1
        self.tables = torch.randperm(width * len(chunks)).int().view(-1, width).to(DEVICE)
        self.past = [randn(2, max(start, 0), num_kv_heads, size) for start, _ in chunks]
        self.qkv = [randn(n, (num_heads + 2 * num_kv_heads) * size, dtype=dtype) for _, n in chunks]
        turns = randn(longest, size // 2)
        self.angles = torch.cat([turns.cos(), turns.sin()], dim=1)
        self.norm = [1 + randn(size, dtype=dtype) / 4 for _ in "qk"] if has_norm else None

    def pool(self):
        kv = PagedKv.allocate(self.group, self.tables.numel(), torch.device(DEVICE))
        kv.blocks.view(self.dtype).fill_(torch.nan)
        return self.with_past(kv)

    def with_past(self, kv):
        for table, (keys, values) in zip(self.tables, self.past, strict=True):
            positions, length = torch.arange(len(keys), device=DEVICE), self.group.tokens_per_block
            kv.write(LAYER, table[positions // length], positions % length, keys, values)
        return kv

    def run(self, kernels, kv, parts=None):
        """`parts` are (row, slice of its chunk). By default, all of every chunk."""
        parts = parts or [(row, slice(None)) for row in range(len(self.chunks))]
        runs = [range(self.chunks[row][0], sum(self.chunks[row]))[part] for row, part in parts]
        batch = PagedBatch(
            kv,
            self.tables,
            positions=ints(itertools.chain(*runs)),
            token_rows=ints(row for (row, _), run in zip(parts, runs, strict=True) for _ in run),
            query_starts=ints(itertools.accumulate(map(len, runs), initial=0)),
            num_decodes=len(list(itertools.takewhile(lambda run: len(run) == 1, runs))),
        )
        qkv = torch.cat([self.qkv[row][part] for row, part in parts])
        qkv = qkv.float() if kernels is REFERENCE else qkv
        norm = self.norm and HeadNorm(*map(kernels.pack_norm, self.norm), 1e-6)
        kernels.rotary_cache_write(qkv, self.angles, norm, batch, LAYER)
        return kernels.attention(qkv, batch, LAYER, self.group.head_size**-0.5)


@each_dtype
@few
@given(
    decodes=st.lists(st.one_of(st.tuples(starts, st.just(1)), st.just(PAD)), max_size=3),
    prompts=st.lists(st.tuples(starts, st.sampled_from([1, 2, 17, 33, 65])), max_size=2),
    heads=heads,
    block_size=st.sampled_from([16, 32, 128]),
    has_norm=st.booleans(),
    seed=st.integers(0, 1000),
)
@example([(1100, 1), PAD], [(64, 22), (0, 1), (127, 43)], ((6, 2), 64), 16, True, 0)
@example([(600, 1), *[(3, 1)] * 4], [], ((8, 8), 8), 32, False, 0)  # more runs than fill the chip
@example([(256, 1)], [(0, 130)], ((2, 2), 256), 32, False, 0)
def test_a_ragged_batch_matches_the_reference(
    dtype, decodes, prompts, heads, block_size, has_norm, seed
):
    scene = Scene([*decodes, *prompts] or [PAD], heads, block_size, dtype, has_norm, seed)
    ours, theirs = scene.pool(), scene.pool()
    assert_close(scene.run(triton_kernels(), ours), scene.run(REFERENCE, theirs), dtype)
    stored = [kv.blocks.view(dtype) for kv in (ours, theirs)]
    assert torch.equal(*(x.isnan() for x in stored))  # nothing else is written, by padding either
    assert_close(*(x.nan_to_num() for x in stored), dtype)


@each_dtype
@settings(max_examples=3)
@given(start=starts, heads=heads, cut=st.integers(1, 38))
@example(start=110, heads=((6, 2), 64), cut=18)
def test_deterministic_attention_is_the_same_in_any_chunks_and_company(dtype, start, heads, cut):
    kernels, scene = triton_kernels(True), Scene([(start, 40), (9, 3), PAD], heads, 16, dtype, True)
    whole = scene.run(kernels, scene.pool())
    assert_close(whole, scene.run(REFERENCE, scene.pool()), dtype)
    kv = scene.pool()
    first = scene.run(kernels, kv, [(1, slice(1)), (0, slice(cut))])[1:]
    middle = scene.run(kernels, kv, [(0, slice(cut, 39))])
    decoded = scene.run(kernels, kv, [(0, slice(39, 40)), (2, slice(1))])[:1]
    assert torch.equal(torch.cat([first, middle, decoded]), whole[:40])


def test_a_pool_beyond_32_bits_of_elements_is_addressed_right():
    """Its first 2^32 elements are never touched, so on the CPU they take no memory."""
    dtype, kernels = torch.float16, triton_kernels()
    scene = Scene([(200, 1), (40, 20)], ((4, 2), 64), 16, dtype)
    expected = scene.run(kernels, scene.pool())
    block_size_bytes = scene.group.block_size_bytes
    scene.tables += 2**33 // block_size_bytes
    size_bytes = (int(scene.tables.max()) + 1) * block_size_bytes
    if ON_GPU:
        memory = torch.empty(size_bytes, dtype=torch.uint8, device=DEVICE)
    else:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000  # MAP_NORESERVE
        memory = torch.frombuffer(mmap.mmap(-1, size_bytes, flags=flags), dtype=torch.uint8)
    kv = scene.with_past(PagedKv(scene.group, memory.view(-1, block_size_bytes)))
    assert torch.equal(scene.run(kernels, kv), expected)

    staging = allocate_staging(block_size_bytes, torch.device(DEVICE))[None]
    kernels.gather_blocks(kv, scene.tables[0, :1].clone(), staging)
    assert torch.equal(kv.blocks[scene.tables[0, :1]].cpu(), staging)
    assert staging.any()
