"""Every native path against the reference, and against itself in other batches."""

import gc
import sys
import weakref
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from native_ops import (
    REFERENCE,
    TOLERANCES,
    as_read,
    assert_close,
    each_path,
    in_chunks,
    ints,
    random_angles,
    seeds,
)

from splitserve.core.utils.errors import SetupError
from splitserve.kernels.cpu import native
from splitserve.kernels.interface import HeadNorm, PagedBatch
from splitserve.kernels.memory import Activations
from splitserve.kernels.paged_kv import CacheGroup, CacheSpec, PagedKv
from splitserve.kernels.quantization import dequantize, quantize_weight
from splitserve.kernels.selection import select_kernels

each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


def test_auto_takes_the_best_path_that_the_processor_has():
    flags = Path("/proc/cpuinfo").read_text().split() if sys.platform == "linux" else None
    best = select_kernels("auto", 1).name
    assert best.startswith("cpu-")
    if flags is not None:
        avx2 = "cpu-avx2" if "avx2" in flags else "cpu-portable"
        assert best == ("cpu-avx512bf16" if "avx512_bf16" in flags else avx2)


def test_a_library_from_other_sources_is_refused(monkeypatch):
    monkeypatch.setattr(native, "INTERFACE_VERSION", native.INTERFACE_VERSION + 1)
    with pytest.raises(SetupError, match="built from other sources"):
        native.load_library.__wrapped__("portable")


@each_path
@each_dtype
@given(
    rows=st.sampled_from([1, 2, 3, 5, 6, 7, 13, 194]),
    columns=st.integers(1, 600),
    depth=st.sampled_from([1, 2, 37, 64, 513, 2048, 2051]),
    has_bias=st.booleans(),
    seed=seeds,
)
def test_linear_is_right_and_the_same_in_any_batch(
    name, dtype, rows, columns, depth, has_bias, seed
):
    torch.manual_seed(seed)
    x, weight = torch.randn(rows, depth), torch.randn(columns, depth) / depth**0.5
    stored, scales = quantize_weight(weight) if dtype == torch.int8 else (weight.to(dtype), None)
    weight, bias = dequantize(stored, scales), torch.randn(columns) if has_bias else None
    kernels = select_kernels(name, 3)
    layer = kernels.pack(stored, bias, scales)
    out = kernels.linear(x, layer)
    assert_close(out, as_read(name, dtype, x) @ weight.T + (bias if has_bias else 0), dtype)

    one_thread = select_kernels(name, 1)
    assert torch.equal(out, torch.cat([one_thread.linear(row[None], layer) for row in x]))
    assert torch.equal(kernels.embed(ints([columns - 1, 0]), layer), weight[[-1, 0]])


@each_path
@pytest.mark.parametrize("depth", [512, 1500])
def test_int8_sums_do_not_overflow_and_zeros_stay_zeros(name, depth):
    kernels = select_kernels(name, 1)
    values, scales = quantize_weight(torch.tensor([[1.0], [-1.0], [0.0]]).expand(3, depth))
    x = torch.tensor([[3.0], [0.0]]).repeat(1, depth)
    out = kernels.linear(x, kernels.pack(values, None, scales))
    assert_close(out, torch.tensor([[3.0 * depth, -3.0 * depth, 0], [0, 0, 0]]))


def attend(kernels, group, sequences, chunk_size, angles, norm, soft_cap):
    def step(qkv, batch):
        kernels.rotary_cache_write(qkv, angles, norm, batch, layer=1)
        return kernels.attention(qkv, batch, 1, group.spec.head_size**-0.5, soft_cap)

    return in_chunks(step, group, sequences, chunk_size)


@each_path
@each_dtype
@given(
    lengths=st.lists(
        st.sampled_from([1, 2, 15, 16, 33, 255, 256, 257, 530]), min_size=1, max_size=3
    ),
    head_size=st.sampled_from([4, 16, 64, 80, 96, 100, 128, 256]),
    num_kv_heads=st.integers(1, 2),
    queries_per_kv=st.sampled_from([1, 3, 7]),
    block_sizes=st.permutations([16, 32, 512]),
    chunk_size=st.sampled_from([1, 7, 100]),
    norm_offset=st.sampled_from([None, 0.0, 1.0]),
    turned_share=st.sampled_from([1, 0.5, 0]),
    soft_cap=st.sampled_from([0.0, 2.0]),
    seed=seeds,
)
def test_attention_is_right_and_the_same_in_any_chunks(
    name,
    dtype,
    lengths,
    head_size,
    num_kv_heads,
    queries_per_kv,
    block_sizes,
    chunk_size,
    norm_offset,
    turned_share,
    soft_cap,
    seed,
):
    torch.manual_seed(seed)
    width = (queries_per_kv + 2) * num_kv_heads * head_size
    sequences = [torch.randn(length, width) for length in lengths]
    angles, norm = random_angles(max(lengths), int(head_size * turned_share)), None
    if norm_offset is not None:
        norm = HeadNorm(*(torch.rand(2, head_size) - norm_offset), 1e-6, norm_offset)
    options = angles, norm, soft_cap
    groups = [
        CacheGroup(CacheSpec(num_kv_heads, head_size, size, dtype), range(2))
        for size in block_sizes
    ]

    whole = attend(select_kernels(name, 3), groups[0], sequences, 1000, *options)
    expected = attend(REFERENCE, groups[0], sequences, 1000, *options)
    # A key that the two rotate a bit apart can round to the next integer, as to the next bfloat16.
    assert_close(whole, expected, torch.bfloat16 if dtype == torch.int8 else dtype)
    chunked = attend(select_kernels(name, 1), groups[1], sequences, chunk_size, *options)
    assert torch.equal(whole, chunked)


@each_path
@each_dtype
def test_the_cache_is_rounded_and_laid_out_as_the_reference_does(name, dtype):
    torch.manual_seed(0)
    qkv = torch.randn(32, 3 * 16) * 10.0 ** torch.randint(-9, 6, (32, 3 * 16))
    no_turn = torch.cat([torch.ones(32, 8), torch.zeros(32, 8)], dim=1)
    pools = []
    for kernels in (select_kernels(name, 1), REFERENCE):
        kv = PagedKv.allocate(CacheGroup(CacheSpec(1, 16, 16, dtype)), 2)
        batch = PagedBatch(kv, ints([1, 0])[None], ints(range(32)), ints([0] * 32), ints([0, 32]))
        kernels.rotary_cache_write(qkv.clone(), no_turn, None, batch, 0)
        pools.append(kv.blocks)
    assert torch.equal(*pools)


@each_path
def test_a_graph_follows_its_inputs_and_reuses_only_dead_memory(name):
    torch.manual_seed(0)
    kernels = select_kernels(name, 2)
    table, norm = kernels.pack(torch.randn(40, 40), torch.randn(40)), torch.randn(40)
    token_ids, rows, addresses = ints([1, 2, 3]), ints([2, 0]), set()

    def compute():
        residual, x = kernels.embed(token_ids, table), None
        for _ in range(20):
            x = kernels.linear(kernels.add_norm(x, residual, norm, 1e-5), table)
            addresses.add(x.data_ptr())
        return kernels.activate(kernels.take_rows(x, rows), "silu", True)

    replay = kernels.capture(compute)
    assert len(addresses) <= 3
    for values in ([1, 2, 3], [39, 0, 7]):
        token_ids.copy_(ints(values))
        assert torch.equal(replay(), compute())


@each_path
def test_a_graph_keeps_a_batch_that_it_was_the_last_to_see(name):
    kernels, qkv, batches = select_kernels(name, 1), torch.randn(1, 48), weakref.WeakSet()

    def compute():
        kv = PagedKv.allocate(CacheGroup(CacheSpec(1, 16, 16, torch.float32)), 1)
        batches.add(batch := PagedBatch(kv, ints([0])[None], ints([0]), ints([0]), ints([0, 1])))
        kernels.rotary_cache_write(qkv, angles, None, batch, 0)
        return kernels.attention(qkv, batch, 0, 1.0)

    angles = random_angles(1, 0)
    replay = kernels.capture(compute)
    assert len(batches) == 1
    assert torch.equal(replay(), qkv[:, 32:])


@each_path
def test_a_step_may_have_no_tokens(name):
    kernels, none = select_kernels(name, 2), ints([])
    kv = PagedKv.allocate(CacheGroup(CacheSpec(1, 16, 16, torch.float32)), 1)
    batch = PagedBatch(kv, ints([0])[None], none, none, ints([0]))
    table, norm, angles = kernels.pack(torch.ones(48, 48)), torch.ones(48), random_angles(1, 16)

    def compute():
        residual = kernels.embed(none, table)
        qkv = kernels.linear(kernels.add_norm(None, residual, norm, 1e-5, 1.0, norm), table)
        kernels.add(residual, qkv)
        kernels.rescale(qkv, 2.0, 3.0)
        kernels.rotary_cache_write(qkv, angles, None, batch, 0)
        mixed = kernels.take_rows(kernels.attention(qkv, batch, 0, 1.0), none)
        return kernels.activate(mixed, "gelu_tanh", True)

    assert compute().shape == kernels.capture(compute)().shape == (0, 8)
    assert not kv.blocks.any()


def test_an_activation_is_not_reused_while_a_view_of_it_lives():
    memory = Activations()
    view = memory.empty(4, 8)[0]
    address = view.data_ptr()
    other = memory.empty(4, 8)
    assert other.data_ptr() != address
    del view
    assert memory.empty(3, 8).data_ptr() == address


@each_path
def test_graphs_of_different_sizes_keep_their_memory(name):
    torch.manual_seed(0)
    kernels = select_kernels(name, 1)
    table = kernels.pack(torch.randn(40, 40))

    def computation(token_ids):
        return lambda: kernels.linear(kernels.linear(kernels.embed(token_ids, table), table), table)

    computations = [computation(ints(range(size))) for size in (2, 40, 3)]
    graphs = [kernels.capture(compute) for compute in computations]
    bystanders = [torch.zeros(96) for _ in range(100)]  # they would get memory that was freed
    for replay, compute in zip(graphs * 2, computations * 2, strict=True):
        expected = compute()
        assert torch.equal(replay(), expected)
    assert not torch.cat(bystanders).any()


def test_a_pool_takes_memory_only_as_it_fills():
    def resident_bytes():
        return psutil.Process().memory_info().rss

    gc.collect()
    before = resident_bytes()
    kv = PagedKv.allocate(CacheGroup(CacheSpec(8, 128, 256, torch.bfloat16)), 256)  # of 1 MiB
    assert not kv.blocks[-1].any()
    kv.blocks[:32] = 1
    assert 24 << 20 < resident_bytes() - before < 64 << 20
