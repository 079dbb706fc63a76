"""What the tests of the native CPU kernels share."""

import itertools

import pytest
import torch
from engines import NATIVE_KERNELS
from hypothesis import strategies as st

from splitserve.kernels.interface import PagedBatch
from splitserve.kernels.paged_kv import PagedKv
from splitserve.kernels.quantization import QuantizedMatrix
from splitserve.kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels()
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2, torch.int8: 5e-4}
each_path = pytest.mark.parametrize("name", NATIVE_KERNELS)
seeds = st.integers(0, 1000)


def ints(values):
    return torch.tensor(list(values), dtype=torch.int32)


def assert_close(actual, expected, dtype=torch.float32):
    torch.testing.assert_close(actual, expected, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


def random_angles(num_positions, width):
    turns = torch.randn(num_positions, width // 2)
    return torch.cat([turns.cos(), turns.sin()], dim=1)


def random_quantized(kind, num_outputs, depth, group_size, is_reordered=False):
    """An "fp8" or a "four-bit" matrix whose products are of about the size of their inputs."""
    shape, groups = (num_outputs, depth), (num_outputs, -(-depth // group_size))
    order = torch.randperm(depth).int() if is_reordered else None
    scales = (0.5 + torch.rand(groups)) / depth**0.5
    if kind == "fp8":
        values = (torch.randn(shape) * 64).clamp(-448, 448).to(torch.float8_e4m3fn)
        return QuantizedMatrix(values, scales / 64, group_size, None, order)
    values, zeros = torch.randint(16, shape).byte(), torch.randint(17, groups).byte()
    return QuantizedMatrix(values, scales / 8, group_size, zeros, order)


def in_eight_bits(x, group_size):
    """Inputs as the integer products round them."""
    groups = torch.nn.functional.pad(x, (0, -x.shape[1] % group_size)).unflatten(
        1, (-1, group_size)
    )
    scales = (groups.abs().amax(2, keepdim=True) * (1 / 127)).clamp(min=2.0**-100)
    return ((groups * (1 / scales)).round() * scales).flatten(1)[:, : x.shape[1]]


def as_read(name, dtype, x):
    """Only AVX-512 multiplies int8 weights by inputs of eight bits."""
    return in_eight_bits(x, 128) if (name, dtype) == ("cpu-avx512bf16", torch.int8) else x


def row_by_row(op, *inputs):
    return torch.cat([op(*rows) for rows in zip(*(x.split(1) for x in inputs), strict=True)])


def in_chunks(step, group, sequences, chunk_size):
    """Feeds all sequences together, `chunk_size` tokens of each at a time, into a pool of NaNs."""
    width = max(map(len, sequences)) // group.tokens_per_block + 1
    kv = PagedKv.allocate(group, width * len(sequences))
    kv.blocks.fill_(0xFF)  # NaN in every float type, and so in the scales of int8
    tables = torch.randperm(len(kv.blocks)).int().view(len(sequences), width)
    outputs = [[] for _ in sequences]
    for start in range(0, max(map(len, sequences)), chunk_size):
        chunks = {
            r: s[start : start + chunk_size] for r, s in enumerate(sequences) if len(s) > start
        }
        lengths = [len(chunk) for chunk in chunks.values()]
        batch = PagedBatch(
            kv,
            tables,
            positions=ints(start + i for length in lengths for i in range(length)),
            token_rows=ints(row for row, chunk in chunks.items() for _ in chunk),
            query_starts=ints(itertools.accumulate(lengths, initial=0)),
        )
        out = step(torch.cat(list(chunks.values())), batch)
        for row, part in zip(chunks, out.split(lengths), strict=True):
            outputs[row].append(part)
    return torch.cat([part for parts in outputs for part in parts])
