"""FP8 and four-bit matrices on every native path."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from native_ops import assert_close, each_path, in_eight_bits, random_quantized, row_by_row, seeds

from splitserve.core.utils.errors import SetupError
from splitserve.kernels.quantization import QuantizedMatrix
from splitserve.kernels.selection import select_kernels

each_kind = pytest.mark.parametrize("kind", ["fp8", "four-bit"])


@each_path
@each_kind
@settings(max_examples=25)
@given(
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    rows=st.sampled_from([2, 3, 4, 5, 6, 7, 11, 194]),
    columns=st.integers(1, 140),
    depth=st.sampled_from([1, 37, 128, 2048, 2211]),
    group_size=st.sampled_from([32, 96, 128, None]),
    is_reordered=st.booleans(),
    has_bias=st.booleans(),
    seed=seeds,
)
def test_it_matches_the_dequantized_matrix_and_is_the_same_in_any_batch(
    name, kind, dtype, rows, columns, depth, group_size, is_reordered, has_bias, seed
):
    torch.manual_seed(seed)
    matrix = random_quantized(kind, columns, depth, group_size or depth, is_reordered)
    x, bias = torch.randn(rows, depth), torch.randn(columns) if has_bias else None
    kernels = select_kernels(name, 2)
    layer = kernels.pack_quantized(matrix, dtype, bias)
    out = kernels.linear(x, layer)
    as_read, precision = x, dtype
    if kind == "four-bit" and dtype != torch.float32:  # it rounds the inputs, and nothing else
        order = torch.arange(depth) if matrix.input_order is None else matrix.input_order
        as_read, precision = in_eight_bits(x[:, order], 32)[:, order.argsort()], torch.float32
    assert_close(out, as_read @ matrix.dequantize().T + (bias if has_bias else 0), precision)

    one_thread = select_kernels(name, 1)
    assert torch.equal(out[-7:], row_by_row(lambda row: one_thread.linear(row, layer), x[-7:]))


@each_path
@each_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_every_value_is_expanded_exactly(name, kind, dtype):
    """FP8's subnormals among them, and each four-bit value with each zero."""
    if kind == "fp8":
        codes = torch.tensor([code for code in range(256) if code & 127 != 127]).byte()  # no NaN
        values = codes.view(torch.float8_e4m3fn).expand(17, -1)
        matrix = QuantizedMatrix(values, torch.rand(17, 1), len(codes))
    else:
        values, zeros = torch.arange(16).byte().expand(17, -1), torch.arange(17).byte()[:, None]
        matrix = QuantizedMatrix(values, torch.rand(17, 1).half(), 16, zeros)
    kernels = select_kernels(name, 1)
    unit = 127 if kind == "four-bit" else 1  # which is the same in eight bits
    out = kernels.linear(unit * torch.eye(values.shape[1]), kernels.pack_quantized(matrix, dtype))
    assert torch.equal(out.T, unit * matrix.dequantize())


@each_kind
def test_it_stays_as_small(kind):
    matrix = random_quantized(kind, 128, 256, 128)
    layer = select_kernels("auto", 1).pack_quantized(matrix, torch.bfloat16)
    assert layer.weight.nbytes == 128 * 256 // (1 if kind == "fp8" else 2)
    assert layer.scales.nbytes == matrix.scales.nbytes


def test_groups_that_would_split_a_pair_are_refused():
    matrix = replace(random_quantized("fp8", 4, 64, 32), group_size=33)
    with pytest.raises(SetupError, match="multiple of 32, not of 33"):
        select_kernels("auto", 1).pack_quantized(matrix, torch.float32)
