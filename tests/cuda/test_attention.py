"""Rotary + cache write and paged attention, against the reference."""

import itertools
import mmap
from dataclasses import replace

import pytest
import torch
from gpu import (
    DEVICE,
    DTYPES,
    KV_DTYPES,
    ON_GPU,
    REFERENCE,
    assert_close,
    each_dtype,
    ints,
    randn,
    triton_kernels,
)
from hypothesis import example, given, settings
from hypothesis import strategies as st

from splitserve.core.config.window import NO_WINDOW, Window
from splitserve.kernels.interface import PADDING, HeadNorm, PagedBatch
from splitserve.kernels.memory import allocate_staging
from splitserve.kernels.paged_kv import CacheGroup, CacheSpec, PagedKv
from splitserve.kernels.quantization import KV_SCALE_DTYPE, LARGEST, dequantize, quantize
from splitserve.kernels.selection import describe_arithmetic
from splitserve.v1.kv_transfer_pb2 import KV_LAYOUT_TOKEN_MAJOR

LAYER = 1
PAD = (PADDING, 1)
each_kv_dtype = pytest.mark.parametrize("kv_dtype", KV_DTYPES, ids=str)
# The interpreter is slow, so there each type has one partner.
each_pair = pytest.mark.parametrize(
    ("dtype", "kv_dtype"),
    list(
        itertools.product(DTYPES, KV_DTYPES)
        if ON_GPU
        else zip(DTYPES[::-1], KV_DTYPES, strict=True)
    ),
    ids=str,
)
few = settings(max_examples=5 if ON_GPU else 12)  # a GPU compiles each new shape
heads = st.tuples(
    st.sampled_from([(1, 1), (6, 2), (7, 1), (8, 2), (20, 1)]),
    st.sampled_from([8, 64, 80, 128, 256]),
)
starts = st.sampled_from([0, 15, 16, 63, 64, 127, 128, 129, 520])


class Scene:
    """Chunks, each a (first position, length), over earlier KV in a shuffled pool of NaNs."""

    def __init__(
        self,
        chunks,
        heads,
        block_size,
        dtype,
        has_norm=False,
        seed=0,
        kv_dtype=None,
        window=NO_WINDOW,
        num_turned=None,
        norm_offset=0.0,
        soft_cap=0.0,
        sink_logits=None,
        image=range(0),
    ):
        torch.manual_seed(seed)
        (num_heads, num_kv_heads), size = heads
        self.chunks, self.norm_offset, self.soft_cap = chunks, norm_offset, soft_cap
        self.image = image  # the positions that see each other
        self.sink_logits = sink_logits and torch.tensor(sink_logits, device=DEVICE)
        self.group = CacheGroup(
            CacheSpec(
                num_kv_heads, size, block_size, kv_dtype or dtype, KV_LAYOUT_TOKEN_MAJOR, window
            ),
            range(2),
        )
        longest = max(start + length for start, length in chunks) + 1
        width = longest // block_size + 1
        self.tables = torch.randperm(width * len(chunks)).int().view(-1, width).to(DEVICE)
        self.past = [randn(2, max(start, 0), num_kv_heads, size) for start, _ in chunks]
        self.qkv = [randn(n, (num_heads + 2 * num_kv_heads) * size, dtype=dtype) for _, n in chunks]
        turns = randn(longest, (size if num_turned is None else num_turned) // 2)
        self.angles = torch.cat([turns.cos(), turns.sin()], dim=1)
        self.norm = [1 + randn(size, dtype=dtype) / 4 for _ in "qk"] if has_norm else None

    def pool(self):
        kv = PagedKv.allocate(self.group, self.tables.numel(), torch.device(DEVICE))
        kv.blocks.fill_(0xFF)  # NaN in every float type
        return self.with_past(kv)

    def with_past(self, kv):
        for table, (keys, values) in zip(self.tables, self.past, strict=True):
            positions, length = torch.arange(len(keys), device=DEVICE), self.group.tokens_per_block
            kv.write(LAYER, table[positions // length], positions % length, keys, values)
        return kv

    def spoil_hidden(self, kv, row, position):
        """Puts NaN in all that is hidden from here on. Returns the row's table, with stale ids."""
        window, length = self.group.window, self.group.tokens_per_block
        table = self.tables[row].clone()
        if hidden := window.hidden(position):
            shape = (len(hidden), self.group.spec.num_kv_heads, self.group.spec.head_size)
            positions, nans = ints(hidden), torch.full(shape, torch.nan, device=DEVICE)
            kv.write(LAYER, table[positions // length], positions % length, nans, nans)
            table[list(window.hidden_blocks(position, length))] = 0
        return table

    def run(self, kernels, kv, parts=None, stored=None):
        """`parts` are (row, slice of its chunk). By default, all of every chunk.

        Attention reads the pool `stored`, if there is one, and not the one that was written.
        """
        parts = parts or [(row, slice(None)) for row in range(len(self.chunks))]
        runs = [range(self.chunks[row][0], sum(self.chunks[row]))[part] for row, part in parts]
        tables = self.tables.clone()
        for (row, _), run in zip(parts, runs, strict=True):
            tables[row] = self.spoil_hidden(kv, row, run[0])
        batch = PagedBatch(
            kv,
            tables,
            positions=ints(itertools.chain(*runs)),
            token_rows=ints(row for (row, _), run in zip(parts, runs, strict=True) for _ in run),
            query_starts=ints(itertools.accumulate(map(len, runs), initial=0)),
            num_decodes=len(list(itertools.takewhile(lambda run: len(run) == 1, runs))),
        )
        if self.image:
            lasts = (self.image[-1] if at in self.image else at for at in itertools.chain(*runs))
            batch = replace(batch, last_keys=ints(lasts))
        qkv = torch.cat([self.qkv[row][part] for row, part in parts])
        qkv = qkv.float() if kernels is REFERENCE else qkv
        norm = self.norm and HeadNorm(*map(kernels.pack_norm, self.norm), 1e-6, self.norm_offset)
        # Writes take most of the interpreter's time. No window or other token changes one.
        is_skipped = (self.group.window.size or len(qkv) > 30) and not ON_GPU
        writer = REFERENCE if is_skipped else kernels
        writer.rotary_cache_write(qkv, self.angles, norm, batch, LAYER)
        batch, scale = replace(batch, kv=stored or kv), self.group.spec.head_size**-0.5
        return kernels.attention(qkv, batch, LAYER, scale, self.soft_cap, self.sink_logits)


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
    assert_writes_and_attends_as_the_reference(scene, dtype)


@each_dtype
@pytest.mark.parametrize(
    ("size", "options"),
    [
        (96, {"num_turned": 72, "has_norm": True}),
        (80, {"num_turned": 2, "soft_cap": 0.5}),
        (64, {"num_turned": 0}),
        (16, {"num_turned": 0, "has_norm": True}),
        (256, {"has_norm": True, "norm_offset": 1.0, "soft_cap": 5.0}),
        (512, {"has_norm": True}),
        (64, {"sink_logits": [-200.0, 0, 3, 4, 5, 200]}),
    ],
    ids=str,
)
def test_partial_rotations_offset_norms_soft_caps_and_sinks_match_the_reference(
    dtype, size, options
):
    scene = Scene([(70, 1), PAD, (62, 5)], ((6, 3), size), 16, dtype, **options)
    assert_writes_and_attends_as_the_reference(scene, dtype)


def assert_writes_and_attends_as_the_reference(scene, dtype):
    ours, theirs = scene.pool(), scene.pool()
    assert_close(scene.run(triton_kernels(), ours), scene.run(REFERENCE, theirs), dtype)
    stored = [kv.blocks.view(dtype) for kv in (ours, theirs)]
    assert torch.equal(*(x.isnan() for x in stored))  # nothing else is written, by padding either
    assert_close(*(x.nan_to_num() for x in stored), dtype)


@each_dtype
@settings(max_examples=3)
@given(start=starts, heads=heads, cut=st.integers(1, 22))
@example(start=110, heads=((6, 2), 64), cut=18)
def test_deterministic_attention_is_the_same_in_any_chunks_and_company(dtype, start, heads, cut):
    kernels, scene = triton_kernels(True), Scene([(start, 24), (9, 3), PAD], heads, 16, dtype, True)
    whole = scene.run(kernels, scene.pool())
    assert_close(whole, scene.run(REFERENCE, scene.pool()), dtype)
    assert_same_in_chunks(scene, whole, cut)


def assert_same_in_chunks(scene, whole, cut):
    kernels, kv, length = triton_kernels(True), scene.pool(), scene.chunks[0][1]
    first = scene.run(kernels, kv, [(1, slice(1)), (0, slice(cut))])[1:]
    middle = scene.run(kernels, kv, [(0, slice(cut, length - 1))])
    decoded = scene.run(kernels, kv, [(0, slice(length - 1, length)), (2, slice(1))])[:1]
    assert torch.equal(torch.cat([first, middle, decoded]), whole[:length])


@each_pair
@pytest.mark.parametrize(
    ("heads", "block_size", "options"),
    [
        (((6, 2), 64), 16, {"has_norm": True}),
        (((1, 1), 20), 32, {"num_turned": 8, "soft_cap": 2.0}),
    ],
)
def test_a_ragged_batch_over_eight_bits_matches_the_reference(
    dtype, kv_dtype, heads, block_size, options
):
    """Most chunks end on an even position, whose scale shares a word with an unwritten one."""
    chunks = [(140, 1), PAD, (0, 1), (63, 4)]
    scene = Scene(chunks, heads, block_size, dtype, kv_dtype=kv_dtype, **options)
    ours, theirs = scene.pool(), scene.pool()
    out = scene.run(triton_kernels(), ours)
    assert_close(out, scene.run(REFERENCE, theirs, stored=ours), dtype)
    # A key's last bit of float32 can differ, and now and then that moves it by a step.
    assert (ours.blocks != theirs.blocks).sum() <= 2


@each_kv_dtype
def test_values_are_quantized_to_the_bit_as_the_reference_does(kv_dtype):
    levels = torch.arange(256, dtype=torch.uint8).view(kv_dtype).float().nan_to_num().sort().values
    levels = levels.clamp(min=-LARGEST[kv_dtype])
    ties = torch.cat([(levels[1:] + levels[:-1]) / 2, levels[-1:]])
    scene = Scene([(0, 8)], ((1, 1), 256), 16, torch.float32, kv_dtype=kv_dtype)
    scale_ties = [levels * (1 + odd / 256) for odd in (1, 3)]
    others = [torch.zeros(256), *torch.randn(3, 256) * torch.tensor([[1e-35], [1], [1e30]])]
    values = torch.stack([levels, ties, *scale_ties, *others])
    scene.qkv[0][:, -256:] = values
    kv = scene.pool()
    assert scene.run(triton_kernels(), kv).isfinite().all()
    stored = kv.read(LAYER, scene.tables[0])[1][0, :8].cpu()
    assert torch.equal(stored, dequantize(*quantize(values, kv_dtype, KV_SCALE_DTYPE)))


@each_kv_dtype
@pytest.mark.parametrize("size", [0, 2**-12, 2**12])
def test_float16_loses_no_weight_to_the_scale_of_its_value(kv_dtype, size):
    dtype = torch.float16
    scene = Scene([(100, 1)], ((2, 1), 64), 16, dtype, kv_dtype=kv_dtype)
    for values in (*(past[1] for past in scene.past), *(qkv[:, -64:] for qkv in scene.qkv)):
        values *= size
    kv = scene.pool()
    out, expected = scene.run(triton_kernels(), kv), scene.run(REFERENCE, scene.pool(), stored=kv)
    assert_close(out.float() / (size or 1), expected / (size or 1), dtype)


@each_pair
def test_deterministic_attention_over_eight_bits_is_the_same_in_any_chunks(dtype, kv_dtype):
    scene = Scene([(61, 6), (9, 1), PAD], ((3, 1), 32), 16, dtype, kv_dtype=kv_dtype)
    for qkv in scene.qkv:
        qkv[4:, -32:] *= 1000  # no earlier token may notice these values' scales
    assert_same_in_chunks(scene, scene.run(triton_kernels(True), scene.pool()), cut=2)


# Tiles have 32 or 64 keys. The sinks end within one, on its edge, or after several.
each_window = pytest.mark.parametrize(
    ("window", "dtype", "kv_dtype"),
    [
        (Window(1), torch.float32, None),
        (Window(37, 3), DTYPES[-1], torch.int8),
        (Window(128, 64), DTYPES[-1], None),
        (Window(171), torch.float32, None),
        (Window(90, 71), torch.float16, KV_DTYPES[-1]),
        (Window(90, is_chunked=True), DTYPES[-1], torch.int8),
    ],
    ids=str,
)


@each_window
def test_a_ragged_batch_in_a_window_matches_the_reference(window, dtype, kv_dtype):
    chunks = [
        (700, 1),
        PAD,
        (2, 1),
        (window.size + 63, 1),
        (345, 45),
        (max(window.size - 9, 0), 20),
    ]
    scene = Scene(chunks, ((2, 1), 16), 16, dtype, kv_dtype=kv_dtype, window=window)
    kv = scene.pool()
    out = scene.run(triton_kernels(), kv)
    assert_close(out, scene.run(REFERENCE, scene.pool(), stored=kv), dtype)


@each_window
def test_deterministic_attention_in_a_window_is_the_same_in_any_chunks(window, dtype, kv_dtype):
    chunks = [(245 + window.size - window.num_sinks, 24), (9, 1), PAD]  # its edge passes key 256
    scene, other = (
        Scene(chunks, ((2, 1), 16), block_size, dtype, kv_dtype=kv_dtype, window=window)
        for block_size in (16, 128)
    )
    other.past, other.qkv, other.angles = scene.past, scene.qkv, scene.angles
    kv = scene.pool()
    whole = scene.run(triton_kernels(True), kv)
    assert_close(whole, scene.run(REFERENCE, scene.pool(), stored=kv), dtype)
    assert_same_in_chunks(other, whole, cut=13)


@pytest.mark.parametrize("window", [NO_WINDOW, Window(40)], ids=str)
def test_an_images_tokens_see_each_other_and_their_own_window(window):
    """The image is longer than a tile of queries or of keys."""
    chunks, image = [(20, 1), (100, 90)], range(105, 185)
    scene = Scene(chunks, ((2, 1), 16), 16, torch.float32, window=window, image=image)
    out = scene.run(triton_kernels(), kv := scene.pool())
    assert_close(out, scene.run(REFERENCE, scene.pool(), stored=kv), torch.float32)


def test_deterministic_kernels_describe_another_arithmetic():
    assert describe_arithmetic(triton_kernels(True)) != describe_arithmetic(triton_kernels(False))


@pytest.mark.parametrize(("kv_dtype", "length"), [(None, 20), (torch.int8, 2)], ids=str)
def test_a_pool_beyond_32_bits_of_elements_is_addressed_right(kv_dtype, length):
    """Its first 2^32 elements are never touched, so on the CPU they take no memory."""
    dtype, kernels = torch.float16, triton_kernels()
    scene = Scene([(200, 1), (40, length)], ((4, 2), 64), 16, dtype, kv_dtype=kv_dtype)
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
