"""Matrices of codes on every native path, and in the reference."""

from dataclasses import replace

import pytest
import torch
from coded import FORMS, random_codes
from native_ops import REFERENCE, assert_close, each_path, in_eight_bits, ints, row_by_row

from splitserve.kernels.interface import JoinedLinear
from splitserve.kernels.quantization import Coding, QuantizedMatrix
from splitserve.kernels.selection import select_kernels

each_form = pytest.mark.parametrize("form", FORMS)
# Rows that unpack in registers, one tile, several, and two blocks. Depths end anywhere in a run.
SHAPES = [(1, 130, 1100), (2, 70, 48), (5, 3, 512), (13, 65, 545), (194, 9, 7)]


@each_path
@each_form
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_it_matches_the_dequantized_matrix_and_is_the_same_in_any_batch(name, form, dtype):
    """Only float32 leaves the inputs as they are."""
    torch.manual_seed(0)
    for rows, columns, depth in SHAPES:
        matrix, x = random_codes(form, columns, depth), torch.randn(rows, depth)
        kernels, bias = select_kernels(name, 2), torch.randn(columns)
        out = kernels.linear(x, layer := kernels.pack_quantized(matrix, dtype, bias))
        is_halved = matrix.group_size == 16 and (depth > 16 or not matrix.coding.levels)
        as_read = x if dtype == torch.float32 else in_eight_bits(x, 16 if is_halved else 32)
        assert_close(out, as_read @ matrix.dequantize().T + bias)

        kernels = select_kernels(name, 1)
        alone = row_by_row(lambda row: kernels.linear(row, layer), x[-7:])  # noqa: B023
        assert torch.equal(out[-7:], alone)


@each_path
@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize("rows", [1, 6])
def test_the_largest_products_do_not_overflow(name, bits, rows):
    kernels, top = select_kernels(name, 1), (1 << bits) - 1
    values = torch.tensor([[top], [0]], dtype=torch.uint8).repeat(1, 64)
    matrix = QuantizedMatrix(values, torch.ones(2, 2), 32, coding=Coding(bits, top // 2))
    layer = kernels.pack_quantized(matrix, torch.bfloat16)
    for x in (torch.full((rows, 64), 127.0), torch.full((rows, 64), -127.0)):
        assert_close(kernels.linear(x, layer), x @ matrix.dequantize().T)


@each_path
@each_form
def test_its_rows_are_embedded_exactly(name, form):
    torch.manual_seed(0)
    matrix, ids = random_codes(form, 70, 550), ints([69, 0, 17, 69])
    for kernels in (select_kernels(name, 1), REFERENCE):
        table = kernels.pack_quantized(matrix, torch.bfloat16)
        assert torch.equal(kernels.embed(ids, table), matrix.dequantize()[ids])


@each_path
def test_joined_matrices_write_side_by_side_even_in_a_graph(name):
    torch.manual_seed(0)
    kernels, x = select_kernels(name, 2), torch.randn(7, 64)
    matrices = random_codes("Q4_K", 70, 64), random_codes("Q6_K", 5, 64)
    parts = [kernels.pack_quantized(each, torch.bfloat16) for each in matrices]
    parts.append(kernels.pack(torch.randn(3, 64)))
    joined = JoinedLinear(parts[0].weight, None, 78, 64, parts=tuple(parts))
    expected = torch.cat([kernels.linear(x, part) for part in parts], dim=1)
    assert torch.equal(kernels.capture(lambda: kernels.linear(x, joined))(), expected)


@each_path
def test_experts_of_codes_get_the_bits_of_single_products(name):
    torch.manual_seed(0)
    kernels, x = select_kernels(name, 2), torch.randn(9, 64)
    gate_up, down = (
        [kernels.pack_quantized(random_codes("MXFP4", *shape), torch.bfloat16) for _ in range(3)]
        for shape in ((192, 64), (64, 96))
    )
    ids, stacks = torch.randint(3, (9, 1)).int(), map(kernels.stack, (gate_up, down))
    out = kernels.mix_experts(x, ids, torch.ones(9, 1), *stacks, 0, "silu")
    for row, (expert,) in enumerate(ids.tolist()):
        inner = kernels.activate(kernels.linear(x[row, None], gate_up[expert]), "silu", True)
        assert torch.equal(out[row], kernels.linear(inner, down[expert])[0])


@each_path
def test_reordered_inputs_are_rounded_in_the_groups_that_they_meet(name):
    torch.manual_seed(0)
    kernels, x, order = select_kernels(name, 2), torch.randn(7, 96), torch.randperm(96).int()
    plain = random_codes("Q4_0", 5, 96)
    layers = (
        kernels.pack_quantized(replace(plain, input_order=o), torch.half) for o in (order, None)
    )
    assert torch.equal(*map(kernels.linear, (x, x[:, order].contiguous()), layers))
