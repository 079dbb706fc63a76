"""Random convolutions and scans, and a way to run them that any backend can take."""

import itertools
from dataclasses import replace

import torch

from splitserve.kernels.interface import NO_STATE, Conv, PagedBatch, Scan, StateBlocks
from splitserve.kernels.paged_kv import CacheGroup, CacheSpec, PagedKv

NUM_HEADS, NUM_BLOCKS, LAYER = 2, 6, 1
KINDS = ["conv of 2", "conv of 3", "conv of 4", "gated delta", "kda", "mamba"]


class Recurrence:
    """One op, on a pool whose blocks hold NaNs. No size fills a vector or a tile."""

    def __init__(self, kind, kernels, dtype=torch.float32, key_size=20, value_size=70):
        self._kernels, self._dtype, device = kernels, dtype, kernels.device
        generator = torch.Generator().manual_seed(0)

        def randn(*shape):
            return torch.randn(shape, generator=generator).to(device)

        if kind.startswith("conv"):
            width, channels = int(kind[-1]), NUM_HEADS * value_size
            bias = randn(channels) if width > 2 else None
            self._op = Conv(randn(channels, width), bias, "silu", offset=3)
            self._sizes, size = [value_size], (width - 1) * value_size
            self._used = slice(3, 3 + size)
        else:
            count = 1 if kind == "kda" else 3
            num_values, num_steps = NUM_HEADS * count, key_size if kind == "kda" else count
            skips = randn(num_values) if kind == "mamba" else None
            vectors = randn(num_values) - 2, randn(NUM_HEADS * num_steps), skips
            self._op = Scan(key_size, value_size, *vectors)
            self._sizes = [key_size, key_size, count * value_size, num_steps, count]
            self._used = slice(0, count * key_size * value_size)
        spec = CacheSpec.of_state(NUM_HEADS, NUM_HEADS, self._used.stop + 5)
        self.kv = PagedKv.allocate(CacheGroup(spec, (0, 1)), NUM_BLOCKS, device)
        self.kv.blocks.fill_(0xFF)
        self.tokens = (randn(40, NUM_HEADS, sum(self._sizes)) / 2).half()

    @property
    def states(self):
        return self.kv.states(LAYER)[..., self._used]

    def run(self, *chunks):
        """A chunk is a range of `tokens`, its source, and its destinations by token."""
        device, lengths = self._kernels.device, [len(tokens) for tokens, _, _ in chunks]
        starts, sources, destinations, rows = (
            torch.tensor(list(each), dtype=torch.int32, device=device)
            for each in (
                itertools.accumulate(lengths, initial=0),
                (source for _, source, _ in chunks),
                (kept.get(token, NO_STATE) for tokens, _, kept in chunks for token in tokens),
                (token for tokens, _, _ in chunks for token in tokens),
            )
        )
        batch = PagedBatch(self.kv, rows, rows, rows, starts)
        cache = replace(batch, states=StateBlocks(sources, destinations)), LAYER
        parts = self.tokens[rows].to(self._dtype).split(self._sizes, dim=2)
        if isinstance(self._op, Conv):
            return self._kernels.causal_conv(*parts, self._op, *cache).clone()
        *qkv, steps, betas = parts
        qkv = [part.flatten(1).contiguous() for part in qkv]
        betas = betas if self._op.skips is None else None
        return self._kernels.scan(*qkv, steps, betas, self._op, *cache).clone()


def check_against(ours, theirs, assert_close):
    for chunks in (
        [(range(5), NO_STATE, {1: 0, 4: 1}), (range(9, 10), NO_STATE, {9: 2})],
        [(range(5, 7), 1, {5: 1, 6: 4}), (range(1), NO_STATE, {}), (range(10, 13), 2, {12: 3})],
    ):
        assert_close(ours.run(*chunks), theirs.run(*chunks))
    assert_close(ours.states[:5], theirs.states[:5])
    floats = (each.kv.blocks.view(torch.float32) for each in (ours, theirs))
    assert torch.equal(*(each.isnan() for each in floats))  # so nothing else was written


def check_that_chunks_change_no_bit(op):
    whole = op.run((range(8), NO_STATE, {1: 0, 2: 1, 3: 2, 7: 3}))
    states = op.states.clone()
    op.states[1:] = torch.nan
    # The first token writes over the source, whose window the second one still needs.
    assert torch.equal(op.run((range(2, 4), 0, {2: 0, 3: 4})), whole[2:4])
    beside = op.run((range(20, 23), NO_STATE, {}), (range(4, 8), 4, {7: 5}), (range(3, 4), 0, {}))
    assert torch.equal(beside[3:], whole[[4, 5, 6, 7, 3]])
    assert torch.equal(op.states[[0, 4, 5]], states[1:4])
