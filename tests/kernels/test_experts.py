"""Routing, and the products that choose among stacked matrices, on every native path."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from native_ops import (
    REFERENCE,
    as_read,
    assert_close,
    each_path,
    ints,
    random_quantized,
    row_by_row,
    seeds,
)

from splitserve.kernels.interface import PADDING, Routing
from splitserve.kernels.quantization import quantize_weight
from splitserve.kernels.selection import select_kernels

KINDS = [torch.float32, torch.bfloat16, torch.float16, torch.int8, "fp8", "four-bit"]


def random_stack(kernels, kind, count, num_outputs, depth):
    """The same one for the same sizes, on any backend."""
    torch.manual_seed(num_outputs)

    def member():
        if isinstance(kind, str):
            matrix = random_quantized(kind, num_outputs, depth, 32, kind == "four-bit")
            return kernels.pack_quantized(matrix, torch.float32)
        weight = torch.randn(num_outputs, depth) / depth**0.5
        stored, scales = quantize_weight(weight) if kind == torch.int8 else (weight.to(kind), None)
        return kernels.pack(stored, None, scales)

    return kernels.stack([member() for _ in range(count)])


def random_experts(kernels, kind, count, width, inner):
    shapes = (2 * inner, width), (width, inner)
    return [random_stack(kernels, kind, count, *shape) for shape in shapes]


@each_path
@given(
    group_size=st.sampled_from([3, 8, 70]),
    num_groups=st.sampled_from([1, 4]),
    top_groups=st.integers(1, 4),
    per_score=st.integers(1, 2),
    top_k=st.integers(1, 3),
    scoring=st.sampled_from(["softmax", "sigmoid"]),
    has_bias=st.booleans(),
    normalizes=st.booleans(),
    seed=seeds,
)
def test_routing_is_right_and_the_same_in_any_batch(
    name, group_size, num_groups, top_groups, per_score, top_k, scoring, has_bias, normalizes, seed
):
    torch.manual_seed(seed)
    kernels, count = select_kernels(name, 2), group_size * num_groups
    bias = torch.randn(count) - 1 if has_bias else None
    groups = num_groups, min(top_groups, num_groups), per_score
    routing = Routing(top_k, scoring, bias, *groups, normalizes, 2.5)
    logits, positions = torch.randn(20, count), ints([PADDING, 0, 7, 3] * 5)
    logits[1] = 0  # all ties
    load, expected_load = torch.ones(2, count, dtype=torch.int64)

    ids, weights = kernels.route(logits, routing, load, positions)
    expected_ids, expected_weights = REFERENCE.route(logits, routing, expected_load, positions)
    assert torch.equal(ids, expected_ids)
    assert torch.equal(load, expected_load)
    assert_close(weights, expected_weights)
    alone = row_by_row(lambda row: kernels.route(row, routing, load, None)[1], logits)
    assert torch.equal(weights, alone)
    assert (load - expected_load).sum() == 20 * top_k


@each_path
def test_logits_that_are_not_numbers_still_choose_distinct_experts(name):
    routing, load = Routing(3, num_groups=4, top_groups=2), torch.zeros(8, dtype=torch.int64)
    select_kernels(name, 1).route(torch.full((1, 8), torch.nan), routing, load, None)
    assert load.sum() == 3
    assert load.max() == 1


@each_path
@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize(("num_tokens", "width", "inner"), [(5, 131, 70), (400, 40, 33)])
def test_a_mixture_is_right_and_the_same_in_any_batch(
    name, kind, num_tokens, width, inner, monkeypatch
):
    """The stacks have experts 1 to 3 of 5. With 400 tokens, each has more than a block of rows."""
    kernels = select_kernels(name, 3)
    ours, theirs = (random_experts(each, kind, 3, width, inner) for each in (kernels, REFERENCE))
    weights, ids = torch.rand(num_tokens, 5).topk(3)
    inputs = torch.randn(num_tokens, width), ids.int(), weights / 2
    out = kernels.mix_experts(*inputs, *ours, 1)
    tolerance, linear = torch.float32 if isinstance(kind, str) else kind, REFERENCE.linear
    monkeypatch.setattr(REFERENCE, "linear", lambda x, layer: linear(as_read(name, kind, x), layer))
    assert_close(out, REFERENCE.mix_experts(*inputs, *theirs, 1), tolerance)

    one_thread = select_kernels(name, 1)
    assert torch.equal(
        out, row_by_row(lambda *row: one_thread.mix_experts(*row, *ours, 1), *inputs)
    )


@each_path
def test_an_expert_that_nobody_chose_has_no_effect(name):
    kernels = select_kernels(name, 2)
    stacks = random_experts(kernels, torch.bfloat16, 3, 64, 32)
    inputs = torch.randn(9, 64), ints([2, 0] * 9).view(9, 2), torch.rand(9, 2)
    expected = kernels.mix_experts(*inputs, *stacks, 0)
    for stack in stacks:
        kernels.panels(stack.members[1]).fill_(torch.nan)
    assert torch.equal(kernels.mix_experts(*inputs, *stacks, 0), expected)
    assert not kernels.mix_experts(*inputs, *stacks, 3).any()

    kernels.panels(stacks[1].members[2]).fill_(torch.nan)  # a member is the stack's own memory
    assert kernels.mix_experts(*inputs, *stacks, 0).isnan().all()


@each_path
@settings(max_examples=20)
@given(
    kind=st.sampled_from(KINDS[:4]),
    rows=st.sampled_from([0, 1, 7, 194]),
    columns=st.integers(1, 140),
    depth=st.sampled_from([5, 128, 513]),
    unread=st.sampled_from([0, 3]),
)
def test_each_head_gets_the_bits_of_its_own_product(name, kind, rows, columns, depth, unread):
    kernels = select_kernels(name, 2)
    stack, x = random_stack(kernels, kind, 3, columns, depth), torch.randn(rows, 3, depth + unread)
    x[..., depth:] = torch.nan
    heads = zip(x[..., :depth].unbind(1), stack.members, strict=True)
    expected = torch.cat([kernels.linear(head.contiguous(), each) for head, each in heads], dim=1)
    assert torch.equal(kernels.linear_by_head(x.flatten(1), stack), expected)


@each_path
@pytest.mark.parametrize("num_tokens", [0, 3])
def test_a_graph_chooses_its_experts_anew(name, num_tokens):
    kernels, load = select_kernels(name, 2), torch.zeros(6, dtype=torch.int64)
    stacks = random_experts(kernels, "four-bit", 6, 40, 24)
    router, x = kernels.pack(torch.randn(6, 40)), torch.empty(num_tokens, 40)

    def compute():
        choices = kernels.route(kernels.linear(x, router), Routing(2), load, None)
        return kernels.mix_experts(x, *choices, *stacks, 0)

    replay = kernels.capture(compute)
    for _ in range(2):
        x.normal_()
        assert torch.equal(replay(), compute())
    assert load.sum() == 4 * 2 * num_tokens
