"""Windows and sinks on every native path, with NaN in all that they hide."""

import itertools
import random
from dataclasses import replace

import pytest
import torch
from engines import NATIVE_KERNELS
from native_ops import TOLERANCES, ints

from splitserve.core.config.window import NO_WINDOW, Window
from splitserve.kernels.interface import PADDING, PagedBatch
from splitserve.kernels.paged_kv import CacheGroup, CacheSpec, PagedKv
from splitserve.kernels.reference import ReferenceKernels
from splitserve.kernels.selection import select_kernels

LENGTH = 800
# Each window, with its (query heads for each KV head, head size). Segments have 256 keys.
CASES = {
    Window(1): (1, 4),
    Window(2, 1): (3, 20),
    Window(37, 3): (1, 64),
    Window(64, 32): (2, 16),
    Window(256): (7, 8),
    Window(301, 4): (3, 80),
    Window(272, 256): (1, 16),
    Window(300, 263): (4, 20),
    Window(37, is_chunked=True): (3, 16),
    Window(256, is_chunked=True): (1, 8),
}
each_dtype = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


def random_qkv(queries_per_kv, head_size):
    torch.manual_seed(0)
    return torch.randn(LENGTH, queries_per_kv + 2, head_size)


def attend(
    kernels, qkv, window, dtype, block_size=32, ends=(LENGTH,), soft_cap=0.0, sinks=None, images=()
):
    """In chunks with these ends, each beside padding, and after what it cannot see is spoiled."""
    size, width = qkv.shape[2], LENGTH // block_size + 1
    kv = PagedKv.allocate(
        CacheGroup(CacheSpec(1, size, block_size, dtype, window=window)), width + 1
    )
    kv.blocks.fill_(0xFF)  # NaN in every float type. Block 0 stays so.
    table = 1 + torch.randperm(width).int()
    no_turn = torch.cat([torch.ones(LENGTH, size // 2), torch.zeros(LENGTH, size // 2)], dim=1)
    outputs, num_spoiled = [], 0
    for start, end in itertools.pairwise([0, *ends]):
        if hidden := window.hidden(start)[num_spoiled:]:
            num_spoiled += len(hidden)
            positions, nans = ints(hidden), torch.full((len(hidden), 1, size), torch.nan)
            kv.write(0, table[positions // block_size], positions % block_size, nans, nans)
            table[list(window.hidden_blocks(start, block_size))] = 0
        positions, count = ints([PADDING, *range(start, end)]), end - start + 1
        batch = PagedBatch(kv, table[None], positions, ints([0] * count), ints([0, 1, count]))
        if images:
            lasts = (
                next((run[-1] for run in images if at in run), at) for at in positions.tolist()
            )
            batch = replace(batch, last_keys=ints(list(lasts)))
        chunk = torch.cat([qkv[:1], qkv[start:end]]).flatten(1)
        kernels.rotary_cache_write(chunk, no_turn, None, batch, 0)
        outputs.append(kernels.attention(chunk, batch, 0, size**-0.5, soft_cap, sinks)[1:].clone())
    return torch.cat(outputs)


def ragged_ends(window, seed):
    """Random cuts, and single tokens where the window's edge enters the sequence or a segment."""
    edges = [window.size, *(start + window.size - window.num_sinks for start in (256, 512))]
    cuts = {edge + step for edge in edges for step in range(-2, 3)}
    cuts |= set(random.Random(seed).sample(range(LENGTH), 12))
    return [*sorted(cut for cut in cuts if 0 < cut < LENGTH), LENGTH]


@each_dtype
@pytest.mark.parametrize("window", CASES, ids=str)
def test_windowed_attention_is_right_and_the_same_in_any_chunks(window, dtype):
    qkv, tolerance = random_qkv(*CASES[window]), TOLERANCES[dtype]
    expected = attend(ReferenceKernels(), qkv, window, dtype, 16, (401, 777, LENGTH))
    for name in NATIVE_KERNELS:
        whole = attend(select_kernels(name, 2), qkv, window, dtype)
        torch.testing.assert_close(whole, expected, atol=tolerance, rtol=tolerance)
        for block_size in (16, 512):
            ends = ragged_ends(window, seed=block_size)
            in_chunks = attend(select_kernels(name, 1), qkv, window, dtype, block_size, ends)
            assert torch.equal(in_chunks, whole), (name, block_size)


@each_dtype
@pytest.mark.parametrize("window", [NO_WINDOW, Window(37, 3), Window(301, 4)], ids=str)
def test_an_images_tokens_see_each_other_and_their_own_window_in_any_chunks(window, dtype):
    options, tolerance = (random_qkv(3, 16), window, dtype), TOLERANCES[dtype]
    images = range(2, 9), range(240, 530), range(530, 600)  # one spans a whole segment
    expected = attend(ReferenceKernels(), *options, images=images)
    assert not torch.allclose(expected[240], attend(ReferenceKernels(), *options)[240], atol=0.01)
    for kernels in (select_kernels(name, 2) for name in NATIVE_KERNELS):
        whole = attend(kernels, *options, images=images)
        torch.testing.assert_close(whole, expected, atol=tolerance, rtol=tolerance)
        assert torch.equal(
            attend(kernels, *options, 16, (1, 9, 240, 530, LENGTH), images=images), whole
        )


@each_dtype
@pytest.mark.parametrize("name", NATIVE_KERNELS)
def test_a_window_changes_no_bit_until_it_hides_a_key(name, dtype):
    kernels, qkv = select_kernels(name, 1), random_qkv(3, 16)
    plain, windowed = (attend(kernels, qkv, w, dtype) for w in (NO_WINDOW, Window(301, 5)))
    assert torch.equal(windowed[:301], plain[:301])
    assert not torch.equal(windowed[301], plain[301])


@pytest.mark.parametrize("name", NATIVE_KERNELS)
def test_a_soft_cap_brings_no_hidden_key_back(name):
    qkv, options = random_qkv(2, 16), (Window(37, 3), torch.float32, 16, (401, LENGTH), 1.5)
    expected = attend(ReferenceKernels(), qkv, *options)
    torch.testing.assert_close(attend(select_kernels(name, 2), qkv, *options), expected)


@pytest.mark.parametrize("name", NATIVE_KERNELS)
def test_sink_logits_are_right_and_the_same_in_any_chunks(name):
    kernels, options = select_kernels(name, 2), (random_qkv(3, 16), Window(301), torch.float32)
    sinks = torch.tensor([-200.0, 6, 200])  # which takes none of the weight, about half, and all
    whole = attend(kernels, *options, sinks=sinks)
    torch.testing.assert_close(whole, attend(ReferenceKernels(), *options, sinks=sinks))
    ends = ragged_ends(Window(301), seed=0)
    assert torch.equal(attend(kernels, *options, ends=ends, sinks=sinks), whole)
