"""Matrix products with each kind of weights, against the reference."""

from dataclasses import replace

import pytest
import torch
from coded import FORMS
from gpu import DEVICE, DTYPES, REFERENCE, assert_close, each_dtype, ints, randn, triton_kernels
from gpu_matrices import QUANTIZED, expected_product, kernels_for, pack_both, random_matrix
from hypothesis import example, given, settings
from hypothesis import strategies as st

from splitserve.kernels.quantization import QuantizedMatrix, quantize_weight
from splitserve.kernels.release import ReleasedMemory, TensorBackup

HALF = DTYPES[-1]


@each_dtype
@settings(max_examples=10)
@given(
    rows=st.sampled_from([1, 63, 64, 65]),
    columns=st.sampled_from([1, 100, 128, 300]),
    depth=st.sampled_from([1, 37, 64, 200]),
    has_bias=st.booleans(),
    seed=st.integers(0, 1000),
)
@example(rows=1100, columns=129, depth=3, has_bias=False, seed=0)  # more than one band
def test_the_invariant_product_is_right_and_the_same_in_any_batch(
    dtype, rows, columns, depth, has_bias, seed
):
    torch.manual_seed(seed)
    x, weight = randn(rows, depth, dtype=dtype), randn(columns, depth, dtype=dtype) / depth**0.5
    bias = randn(columns, dtype=dtype) if has_bias else None
    kernels = triton_kernels(is_deterministic=True)
    layer = kernels.pack(weight, bias)
    out = kernels.linear(x, layer)
    assert_close(out, x.float() @ weight.float().T + (bias.float() if has_bias else 0), dtype)
    for row in (0, rows // 2, rows - 1):
        assert torch.equal(kernels.linear(x[row, None].clone(), layer)[0], out[row])


def int8_layers(kernels, weight, bias=None):
    """Ours and the reference's."""
    values, scales = quantize_weight(weight)
    return kernels.pack(values, bias, scales), REFERENCE.pack(values, bias, scales)


@pytest.mark.parametrize(
    ("dtype", "is_deterministic", "rows", "columns", "depth", "has_bias"),
    [
        *((dtype, False, 1, 100, 1100, True) for dtype in DTYPES),
        *((dtype, True, 70, 65, 130, True) for dtype in DTYPES),
        (HALF, True, 20, 8, 1100, False),  # it would be split by default
        (HALF, False, 17, 64, 600, False),  # the other two tiles, split
        (HALF, False, 65, 130, 520, True),
        (HALF, False, 16, 1, 37, True),
        (HALF, False, 0, 8, 8, False),
        (HALF, False, 2100, 3, 1, False),  # more than one band
    ],
    ids=str,
)
def test_a_product_with_int8_weights_matches_the_reference(
    dtype, is_deterministic, rows, columns, depth, has_bias
):
    torch.manual_seed(rows)
    kernels, x = triton_kernels(is_deterministic), randn(rows, depth, dtype=dtype)
    weight = randn(columns, depth) * randn(columns, 1) / depth**0.5
    ours, theirs = int8_layers(kernels, weight, randn(columns, dtype=dtype) if has_bias else None)
    out = kernels.linear(x, ours)
    assert (ours.weight.dtype, out.dtype) == (torch.int8, dtype)
    assert_close(out, REFERENCE.linear(x, theirs), dtype)
    if is_deterministic:
        for part in (slice(2, 19), slice(-1, None)):
            assert torch.equal(kernels.linear(x[part].clone(), ours), out[part])


@pytest.mark.parametrize("depth", [64, 1024], ids=["whole", "split"])
def test_int8_sums_do_not_overflow_float16_before_they_are_scaled(depth):
    kernels, x = triton_kernels(), torch.full((1, depth), 60000.0).to(DEVICE, torch.float16)
    layer, _ = int8_layers(kernels, torch.full((3, depth), 1 / depth))
    assert torch.equal(kernels.linear(x, layer), x[:, :3])


def test_an_int8_table_embeds_as_the_reference_does():
    kernels, ids = triton_kernels(), ints([8, 0, 3, 8])
    ours, theirs = int8_layers(kernels, randn(9, 1025))
    assert torch.equal(kernels.embed(ids, ours), REFERENCE.embed(ids, theirs))


@pytest.mark.parametrize("kind", QUANTIZED)
@pytest.mark.parametrize(
    ("dtype", "is_deterministic", "rows", "columns", "depth", "group_size"),
    [
        *((dtype, False, 1, 70, 1100, 128) for dtype in DTYPES),  # split, with a short last group
        (HALF, False, 17, 5, 300, 96),
        (HALF, False, 65, 130, 70, 32),
        (HALF, False, 3, 9, 2101, 2101),  # one group, longer than a tile of activations
        (HALF, False, 2, 9, 37, 128),
        (HALF, True, 70, 7, 600, 256),
    ],
    ids=str,
)
def test_a_product_with_a_quantized_checkpoint_matches_the_reference(
    kind, dtype, is_deterministic, rows, columns, depth, group_size
):
    torch.manual_seed(rows)
    kernels, x = kernels_for(kind, is_deterministic), randn(rows, depth, dtype=dtype)
    x *= torch.logspace(-1, 0, rows, device=DEVICE)[:, None]
    bias = randn(columns, dtype=dtype) if rows % 2 else None
    ours, theirs = pack_both(kernels, kind, columns, depth, dtype, group_size, bias)
    out = kernels.linear(x, ours)
    assert out.dtype == dtype
    assert_close(out, expected_product(kind, x, theirs), dtype)
    if is_deterministic:
        assert torch.equal(kernels.linear(x[66:69].clone(), ours), out[66:69])


@pytest.mark.parametrize(
    ("form", "dtype", "is_deterministic", "rows", "columns", "depth"),
    [
        *((form, HALF, False, 3, 70, 300) for form in FORMS),
        ("Q4_K", torch.float32, False, 1, 9, 600),  # split
        ("Q6_K", HALF, False, 65, 130, 70),
        ("NVFP4", HALF, True, 70, 7, 48),
    ],
    ids=str,
)
def test_a_product_with_codes_matches_the_reference_and_their_rows_embed_exactly(
    form, dtype, is_deterministic, rows, columns, depth
):
    torch.manual_seed(rows)
    kernels, x = triton_kernels(is_deterministic), randn(rows, depth, dtype=dtype)
    ours, theirs = pack_both(kernels, form, columns, depth, dtype, bias=randn(columns, dtype=dtype))
    assert_close(out := kernels.linear(x, ours), REFERENCE.linear(x, theirs), dtype)
    if is_deterministic:
        assert torch.equal(kernels.linear(x[66:69].clone(), ours), out[66:69])
    ids = ints([columns - 1, 0, 3])
    assert torch.equal(kernels.embed(ids, ours), REFERENCE.embed(ids, theirs))


@each_dtype
def test_a_chip_without_fp8_decodes_every_byte_exactly(dtype):
    values = torch.tensor([b for b in range(256) if b & 127 != 127], dtype=torch.uint8)  # not NaN
    values = values.view(torch.float8_e4m3fn)[:, None]
    kernels = kernels_for("fp8 as bytes")
    layer = kernels.pack_quantized(QuantizedMatrix(values, torch.ones(254, 1), 1), dtype)
    out = kernels.linear(torch.ones(1, 1, dtype=dtype, device=DEVICE), layer)
    assert torch.equal(out.cpu().float(), values.float().T)


@pytest.mark.parametrize("kind", QUANTIZED)
def test_a_quantized_matrix_is_as_small_as_the_reference_keeps_it(kind):
    matrix = random_matrix(kind, 64, 512, 128)
    ours, theirs = (k.pack_quantized(matrix, HALF) for k in (kernels_for(kind), REFERENCE))
    assert sum(t.nbytes for t in tensors_of(ours)) == sum(t.nbytes for t in tensors_of(theirs))


def tensors_of(layer):
    return [part for part in vars(layer).values() if isinstance(part, torch.Tensor)]


@pytest.mark.parametrize(
    ("kind", "dtype", "is_deterministic", "rows", "depth"),
    [
        ("plain", torch.float32, False, 2, 20),
        ("plain", HALF, True, 70, 20),
        ("int8", HALF, False, 3, 1030),  # split
    ],
    ids=str,
)
def test_each_head_meets_its_own_matrix(kind, dtype, is_deterministic, rows, depth):
    torch.manual_seed(0)
    kernels, x = triton_kernels(is_deterministic), randn(rows, 3, depth + 4, dtype=dtype)
    x[..., depth:] = torch.nan  # no matrix takes these
    ours, theirs = zip(*(pack_both(kernels, kind, 9, depth, dtype) for _ in range(3)), strict=True)
    out = kernels.linear_by_head(x.flatten(1), kernels.stack(ours))
    assert_close(out, REFERENCE.linear_by_head(x.flatten(1), REFERENCE.stack(theirs)), dtype)


def test_a_stack_follows_writes_to_its_members_and_outlives_a_release(tmp_path):
    kernels, x = triton_kernels(), randn(2, 2 * 8)
    stack = kernels.stack([pack_both(kernels, "int8", 5, 8, torch.float32)[0] for _ in range(2)])
    expected = kernels.linear_by_head(x, stack)
    kernels.panels(stack.members[1]).neg_()
    expected[:, 5:] *= -1
    tensors = [tensor for member in stack.members for tensor in tensors_of(member)]
    backup, released = TensorBackup(tensors, lambda: tmp_path), ReleasedMemory(tensors)
    released.reacquire()
    backup.restore()
    assert torch.equal(kernels.linear_by_head(x, stack), expected)


def test_a_member_with_no_input_order_can_join_those_that_have_one():
    kernels, x = triton_kernels(), randn(2, 64)
    ordered = kernels.pack_quantized(random_matrix("four bits, reordered", 5, 64, 32), x.dtype)
    layers = [replace(ordered, input_order=None), ordered]
    for layer, member in zip(layers, kernels.stack(layers).members, strict=True):
        assert torch.equal(kernels.linear(x, member), kernels.linear(x, layer))
