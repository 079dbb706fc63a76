"""The kernels that treat each token alone, and those that move blocks, against the reference."""

import pytest
import torch
from gpu import (
    DEVICE,
    KV_DTYPES,
    REFERENCE,
    assert_close,
    each_dtype,
    ints,
    randn,
    triton_kernels,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.kernels.memory import allocate_staging
from splitserve.kernels.paged_kv import CacheGroup, CacheSpec, PagedKv, scatter_blocks
from splitserve.v1.kv_transfer_pb2 import KV_LAYOUT_PACKED, KV_LAYOUT_TOKEN_MAJOR

few = settings(max_examples=10)
seeds = st.integers(0, 1000)


@each_dtype
@few
@given(rows=st.integers(0, 4), width=st.sampled_from([1, 40, 576, 1024, 1025, 2500]), seed=seeds)
def test_lookups_norm_and_activation_match_the_reference(dtype, rows, width, seed):
    torch.manual_seed(seed)
    kernels, table, ids = triton_kernels(), randn(9, width, dtype=dtype), ints([8, 0, 3, 8][:rows])
    residual = kernels.embed(ids, kernels.pack(table))
    assert torch.equal(residual, table[ids].float())
    assert torch.equal(kernels.take_rows(table, ids), table[ids])

    weight = randn(width, dtype=dtype)
    for x in (randn(rows, width, dtype=dtype), None):
        ours, theirs = residual.clone(), residual.clone()
        normed = kernels.add_norm(x, ours, kernels.pack_norm(weight), 1e-5)
        assert_close(normed, REFERENCE.add_norm(x, theirs, weight.float(), 1e-5), dtype)
        assert torch.equal(ours, theirs)
        assert normed.dtype == dtype
    gate_up = randn(rows, 2 * width, dtype=dtype) * 40  # far enough out to overflow an exponential
    assert_close(
        kernels.activate(gate_up, "silu", True),
        REFERENCE.activate(gate_up.float(), "silu", True),
        dtype,
    )


@each_dtype
@pytest.mark.parametrize("width", [40, 1025])
def test_layer_norms_and_offset_weights_match_the_reference(dtype, width):
    torch.manual_seed(0)
    kernels, x = triton_kernels(), randn(3, width, dtype=dtype)
    weight, bias = randn(2, width, dtype=dtype)
    for offset, own_bias in ((1.0, None), (0.0, bias)):
        theirs = (weight.float(), 1e-5, offset, None if own_bias is None else bias.float())
        for addend, residual in ((x, randn(3, width) + 5), (None, x + 5)):
            expected = REFERENCE.add_norm(addend, residual.float().clone(), *theirs)
            normed = kernels.add_norm(addend, residual, weight, 1e-5, offset, own_bias)
            assert_close(normed, expected, dtype)


@each_dtype
def test_sums_scales_and_caps_are_made_in_place(dtype):
    torch.manual_seed(0)
    kernels, x = triton_kernels(), randn(2, 1030, dtype=dtype)
    for total in (randn(2, 1030), randn(2, 1030, dtype=dtype)):
        expected = total + x
        kernels.add(total, x)
        assert torch.equal(total, expected)
    for factor, soft_cap in ((3, 0), (1, 30), (200, 5)):
        ours, theirs = x.clone(), x.float().clone()
        kernels.rescale(ours, factor, soft_cap)
        REFERENCE.rescale(theirs, factor, soft_cap)
        assert_close(ours, theirs, dtype)


@each_dtype
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("is_gated", [True, False])
def test_each_activation_matches_the_reference(dtype, activation, is_gated):
    torch.manual_seed(0)
    x = randn(2, 2060, dtype=dtype)
    x[1] *= 40
    expected = REFERENCE.activate(x.float(), activation, is_gated)
    assert_close(triton_kernels().activate(x, activation, is_gated), expected, dtype)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16, *KV_DTYPES], ids=str
)
@pytest.mark.parametrize("layout", [KV_LAYOUT_PACKED, KV_LAYOUT_TOKEN_MAJOR])
@few
@given(
    head_size=st.sampled_from([4, 80, 128]),
    tokens_per_block=st.sampled_from([16, 64]),
    block_ids=st.lists(st.integers(0, 5), unique=True, min_size=1, max_size=4),
)
def test_blocks_scatter_from_either_layout_and_gather_back(
    dtype, layout, head_size, tokens_per_block, block_ids
):
    kernels, device = triton_kernels(), torch.device(DEVICE)
    group = CacheGroup(
        CacheSpec(3, head_size, tokens_per_block, dtype, KV_LAYOUT_TOKEN_MAJOR), range(2)
    )
    kv, count = PagedKv.allocate(group, 6, device), len(block_ids)
    staging = allocate_staging(count * group.block_size_bytes, device).view(count, -1)
    generator = torch.Generator().manual_seed(count)
    if group.spec.is_quantized:
        staging.random_(0, 0x70, generator=generator)  # finite, as elements and as scales
    else:
        staging.view(dtype).normal_(generator=generator)
    sent = PagedKv(group.with_spec(layout=layout), staging.clone())
    kernels.scatter_blocks(kv, ints(block_ids), staging, layout)
    for layer in range(2):
        for ours, theirs in zip(
            kv.read(layer, ints(block_ids)), sent.read(layer, torch.arange(count)), strict=True
        ):
            assert torch.equal(ours.cpu(), theirs)
    assert not kv.blocks[[block for block in range(6) if block not in block_ids]].any()

    kernels.gather_blocks(kv, ints(reversed(block_ids)), staging)
    expected = kv.blocks[block_ids[::-1]].cpu()  # on a GPU, this waits for the gather too
    assert torch.equal(staging, expected)
    on_cpu = PagedKv.allocate(group.with_spec(layout=layout), count)
    scatter_blocks(on_cpu, torch.arange(count).flip(0), staging, KV_LAYOUT_TOKEN_MAJOR)
    assert torch.equal(on_cpu.blocks, sent.blocks)


def test_latents_are_staged_as_they_are_whatever_the_senders_layout():
    kernels, device = triton_kernels(), torch.device(DEVICE)
    group = CacheGroup(
        CacheSpec(1, 24, 16, torch.bfloat16, KV_LAYOUT_TOKEN_MAJOR, kv_factor=1), range(3)
    )
    kv = PagedKv.allocate(group, 3, device)
    staging = allocate_staging(2 * group.block_size_bytes, device).view(2, -1)
    sent = staging.random_(0, 0x70).clone()
    kernels.scatter_blocks(kv, ints([2, 0]), staging, KV_LAYOUT_PACKED)
    assert torch.equal(kv.blocks[[2, 0]].cpu(), sent)
    kernels.gather_blocks(kv, ints([0, 2]), staging)
    assert not kv.blocks[1].any()  # on a GPU, this waits for the gather too
    assert torch.equal(staging, sent.flip(0))
