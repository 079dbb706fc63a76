"""Latent attention on every native path."""

import pytest
import torch
from engines import NATIVE_KERNELS
from native_ops import REFERENCE, assert_close, each_path, in_chunks, ints, random_angles

from splitserve.core.config.window import Window
from splitserve.core.utils.errors import SetupError
from splitserve.kernels.interface import PADDING, LatentRotary, PagedBatch
from splitserve.kernels.paged_kv import CacheGroup, CacheSpec, PagedKv
from splitserve.kernels.selection import select_kernels
from splitserve.v1.kv_transfer_pb2 import KV_LAYOUT_TOKEN_MAJOR

UNROTATED = 6  # the elements of a query head before its tail


def latent_group(size, block_size, dtype, **options):
    return CacheGroup(
        CacheSpec(1, size, block_size, dtype, KV_LAYOUT_TOKEN_MAJOR, kv_factor=1, **options),
        range(2),
    )


class Layer:
    """A token is its absorbed queries, its queries and its latent, side by side."""

    def __init__(self, num_heads, rank, tail, is_interleaved=False):
        torch.manual_seed(0)
        angles = random_angles(2400, tail)
        self.rotary = LatentRotary(num_heads, angles, is_interleaved, torch.rand(rank), 1e-6)
        self.widths = [num_heads * rank, num_heads * (UNROTATED + tail), rank + tail]

    def tokens(self, count):
        return torch.randn(count, sum(self.widths))

    def split(self, tokens):
        return [
            part.clone(memory_format=torch.contiguous_format)
            for part in tokens.split(self.widths, dim=1)
        ]

    def __call__(self, kernels, absorbed, queries, latents, batch):
        kernels.latent_cache_write(queries, latents, self.rotary, batch, 1)
        scale = self.widths[2] ** -0.5
        return kernels.latent_attention(absorbed, queries, self.rotary.num_heads, batch, 1, scale)

    def attend(self, kernels, dtype, sequences, block_size, chunk_size):
        group = latent_group(self.widths[2], block_size, dtype)
        return in_chunks(
            lambda x, batch: self(kernels, *self.split(x), batch), group, sequences, chunk_size
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("shape", "lengths", "chunk_size"),
    [
        ((16, 512, 64, True), [35, 2], 1),
        ((128, 32, 8, False), [17], 5),
        ((3, 22, 4, True), [257, 1, 530], 1),
        ((1, 70, 6, False), [2400], 77),  # threads share its segments, in more than one round
    ],
)
def test_it_is_right_and_the_same_in_any_chunks(dtype, shape, lengths, chunk_size):
    layer = Layer(*shape)
    sequences = [layer.tokens(length) for length in lengths]
    expected = layer.attend(REFERENCE, dtype, sequences, 16, 600)
    for name in NATIVE_KERNELS:
        whole = layer.attend(select_kernels(name, 1), dtype, sequences, 16, 2400)
        assert_close(whole, expected, dtype)
        chunked = layer.attend(select_kernels(name, 2), dtype, sequences, 512, chunk_size)
        assert torch.equal(chunked, whole), name


@each_path
@pytest.mark.parametrize(("positions", "starts"), [([], [0]), ([PADDING, 0, 1], [0, 1, 3])])
def test_a_graph_stores_what_the_reference_does_and_no_padding(name, positions, starts):
    layer = Layer(2, 16, 4)
    tokens, rows = layer.tokens(len(positions)), ints([0] * len(positions))

    def run(kernels):
        kv, inputs = PagedKv.allocate(latent_group(20, 16, torch.float32), 2), layer.split(tokens)
        batch = PagedBatch(kv, ints([1])[None], ints(positions), rows, ints(starts))
        out = kernels.capture(lambda: layer(kernels, *inputs, batch))()
        return out, kv.blocks.view(torch.float32)

    assert_close(run(select_kernels(name, 2)), run(REFERENCE))


@pytest.mark.parametrize(
    "group",
    [latent_group(20, 16, torch.int8), latent_group(20, 16, torch.float32, window=Window(8))],
)
def test_eight_bits_and_windows_are_refused(group):
    with pytest.raises(SetupError, match="Latent attention"):
        select_kernels("auto", 1).check_cache(group)
