"""Under attention DP, a rank may have no tokens in a step."""

import pytest
import torch
from gpu import DEVICE, ints, randn, triton_kernels
from gpu_matrices import QUANTIZED, kernels_for, pack_both

from splitserve.kernels.interface import LatentRotary, PagedBatch, Routing, SamplingTable
from splitserve.kernels.paged_kv import CacheGroup, CacheSpec, PagedKv

each_mode = pytest.mark.parametrize("is_deterministic", [False, True])


def empty_batch(kernels, kv_factor):
    group = CacheGroup(CacheSpec(1, 16, 16, torch.float32, kernels.kv_layout, kv_factor=kv_factor))
    kv = PagedKv.allocate(group, 1, kernels.device)
    return PagedBatch(kv, ints([0])[None], ints([]), ints([]), query_starts=ints([0]))


@each_mode
def test_attention_takes_no_sequences(is_deterministic):
    kernels, angles = triton_kernels(is_deterministic), randn(1, 8)
    batch, qkv = empty_batch(kernels, 2), randn(0, 4 * 16)
    kernels.rotary_cache_write(qkv, angles, None, batch, 0)
    assert kernels.attention(qkv, batch, 0, 1.0).shape == (0, 2 * 16)

    batch, queries = empty_batch(kernels, 1), randn(0, 2 * 12)
    rotary = LatentRotary(2, angles, True, randn(8), 1e-6)
    kernels.latent_cache_write(queries, randn(0, 16), rotary, batch, 0)
    assert kernels.latent_attention(randn(0, 2 * 8), queries, 2, batch, 0, 1.0).shape == (0, 2 * 8)


@each_mode
@pytest.mark.parametrize("kind", ["plain", "int8", *QUANTIZED])
def test_products_take_no_rows(kind, is_deterministic):
    kernels, x = kernels_for(kind, is_deterministic), randn(0, 32)
    gate_up, down = (pack_both(kernels, kind, rows, 32, x.dtype)[0] for rows in (64, 32))
    assert kernels.linear(x, gate_up).shape == (0, 64)
    stacks = [kernels.stack([layer] * 2) for layer in (gate_up, down)]
    load = torch.zeros(2, dtype=torch.int64, device=DEVICE)
    ids, weights = kernels.route(randn(0, 2), Routing(2), load, ints([]))
    assert kernels.mix_experts(x, ids, weights, *stacks, 0).shape == x.shape
    if kind not in QUANTIZED:
        assert kernels.linear_by_head(randn(0, 2 * 32), stacks[0]).shape == (0, 2 * 64)


def test_the_other_ops_take_no_rows():
    kernels, x, none = triton_kernels(), randn(0, 32), ints([])
    kernels.add(x, x)
    kernels.rescale(x, 2, 30)
    kernels.mask(x, none, none[:, None])
    table = SamplingTable(randn(1), ints([0]), randn(1), ints([0]).long(), randn(1))
    assert kernels.sample(x, table, none, none).shape == kernels.log_probs(x, none).shape == (0,)
    assert [each.shape for each in kernels.rank(x, none, 2)] == [(0,), (0, 2)]
