"""Products of int4 and int8 weights with inputs in eight bits."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from native_ops import assert_close, each_path, in_eight_bits, row_by_row, seeds

from splitserve.kernels.quantization import quantize_int4
from splitserve.kernels.selection import select_kernels
from splitserve.models.weights.parameters import Matrix, Value


def packed_int4(kernels, weight, bias=None):
    layer = kernels.blank_int4(*weight.shape, bias)
    Matrix(layer, range(len(weight))).write(kernels, Value(weight, None, b""))
    return layer


@each_path
@given(
    rows=st.sampled_from([1, 2, 3, 5, 6, 7, 13, 194]),
    columns=st.integers(1, 600),
    depth=st.sampled_from([1, 2, 32, 37, 64, 513, 2051]),
    has_bias=st.booleans(),
    seed=seeds,
)
def test_int4_is_right_and_the_same_in_any_batch(name, rows, columns, depth, has_bias, seed):
    torch.manual_seed(seed)
    x, weight = torch.randn(rows, depth), torch.randn(columns, depth) / depth**0.5
    bias, kernels = torch.randn(columns) if has_bias else None, select_kernels(name, 3)
    out = kernels.linear(x, layer := packed_int4(kernels, weight, bias))
    expected = in_eight_bits(x, 32) @ quantize_int4(weight).dequantize().T
    assert_close(out, expected + (bias if has_bias else 0))

    one_thread = select_kernels(name, 1)
    assert torch.equal(out, row_by_row(lambda row: one_thread.linear(row, layer), x))


@each_path
def test_the_largest_products_do_not_overflow_and_zeros_stay_zeros(name):
    kernels = select_kernels(name, 1)
    layer = packed_int4(kernels, torch.tensor([[15.0], [-15.0], [0.0]]).repeat(1, 96))
    out = kernels.linear(torch.tensor([[2.0], [-2.0], [0.0]]).repeat(1, 96), layer)
    assert_close(out, 2880 * torch.tensor([[1.0, -1, 0], [-1, 1, 0], [0, 0, 0]]))


@each_path
def test_a_huge_input_coarsens_only_its_own_group(name):
    torch.manual_seed(0)
    kernels, x, weight = select_kernels(name, 1), torch.randn(3, 128), torch.randn(9, 128)
    weight[:, :32] = 0
    layer, with_outlier = packed_int4(kernels, weight), x.clone()
    with_outlier[:, 5] = 1e4
    assert torch.equal(kernels.linear(with_outlier, layer), kernels.linear(x, layer))


@pytest.mark.parametrize("power", [-20, 0, 20])
def test_int4_loses_less_than_rounding_between_a_groups_extremes(power):
    torch.manual_seed(0)
    weight = torch.randn(64, 256) * 2.0**power
    groups = weight.view(-1, 32)
    low, high = groups.aminmax(dim=1, keepdim=True)
    step = (high - low) / 15
    plain = (groups / step).round() * step
    error = (quantize_int4(weight).dequantize() - weight).square().mean()
    assert error < (plain - groups).square().mean()  # though that has 17 levels at times


def test_int4_keeps_zero_and_each_groups_largest_weight():
    torch.manual_seed(0)
    weight = torch.randn(256, 32) ** 3
    weight[:, 5], weight[0], weight[1] = 0, 0, weight[1].abs()
    restored, largest = quantize_int4(weight).dequantize(), weight.abs().argmax(1, keepdim=True)
    assert not restored[weight == 0].any()
    assert torch.allclose(restored.gather(1, largest), weight.gather(1, largest), rtol=2**-8)
