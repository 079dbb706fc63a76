"""Routing and the grouped products, against the reference."""

import pytest
import torch
from gpu import DEVICE, DTYPES, REFERENCE, assert_close, ints, randn, triton_kernels
from gpu_matrices import QUANTIZED, expected_product, kernels_for, pack_both

from splitserve.kernels.cuda.gemm import experts
from splitserve.kernels.interface import PADDING, Routing

HALF = DTYPES[-1]
WIDTH, INNER = 72, 40


def routings():
    """Each with its number of experts."""
    bias = torch.linspace(-2, 0, 24, device=DEVICE).roll(7)  # some standings are below zero
    yield 8, Routing(2)
    yield 60, Routing(5, normalizes=False)
    yield 15, Routing(3, num_groups=3, top_groups=2, normalizes=False, scale=16)
    yield 24, Routing(6, "sigmoid", bias, 4, 2, experts_per_group_score=2, scale=2.5)
    yield 24, Routing(1, "sigmoid", None, 8, 3, experts_per_group_score=2)


@pytest.mark.parametrize(("num_experts", "routing"), list(routings()))
def test_tokens_choose_the_experts_that_the_reference_does(num_experts, routing):
    torch.manual_seed(0)
    logits = 2 * randn(8, num_experts, dtype=HALF)
    logits[4:], logits[7] = logits[4:].sign(), 0  # ties, between groups too
    ours, theirs = torch.ones(2, num_experts, dtype=torch.int64, device=DEVICE)
    for positions in (None, ints([3, PADDING, 0, 9, 1, 1, PADDING, 4])):
        ids, weights = triton_kernels().route(logits, routing, ours, positions)
        expected = REFERENCE.route(logits, routing, theirs, positions)
        torch.testing.assert_close((ids, weights, ours), (*expected, theirs))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("num_experts", "routing"), list(routings()))
def test_broken_logits_still_choose_different_experts_that_exist(num_experts, routing):
    logits = torch.tensor([[torch.nan], [torch.inf], [-torch.inf]]).repeat(1, num_experts)
    load = torch.zeros(num_experts, dtype=torch.int64, device=DEVICE)
    for ids in triton_kernels().route(logits.to(DEVICE), routing, load, None)[0].tolist():
        assert len(set(ids) & set(range(num_experts))) == routing.top_k


class Mixture:
    """Experts 2 to 5 of 7. No token chooses 3."""

    def __init__(self, kind, dtype, num_tokens, is_deterministic=False, top_k=3):
        torch.manual_seed(num_tokens)
        self.kind, self.kernels = kind, kernels_for(kind, is_deterministic)
        self.x, self.weights = randn(num_tokens, WIDTH, dtype=dtype), randn(num_tokens, top_k) / 2
        odds = torch.tensor([1, 1, 90, 0, 1, 3, 1.0]).expand(num_tokens, -1)
        self.ids = odds.multinomial(top_k).to(DEVICE, torch.int32)
        self.stacks, self.theirs = [], []
        for shape in ((2 * INNER, WIDTH), (WIDTH, INNER)):
            pairs = [pack_both(self.kernels, kind, *shape, dtype) for _ in range(4)]
            self.stacks.append(self.kernels.stack([ours for ours, _ in pairs]))
            self.theirs.append(REFERENCE.stack([theirs for _, theirs in pairs]))

    def mix(self, tokens=slice(None)):
        inputs = (each[tokens].clone() for each in (self.x, self.ids, self.weights))
        return self.kernels.mix_experts(*inputs, *self.stacks, 2)

    def expected(self):
        if self.kind != "fp8":
            return REFERENCE.mix_experts(self.x.float(), self.ids, self.weights, *self.theirs, 2)
        out = torch.zeros_like(self.x)
        members = zip(*(stack.members for stack in self.theirs), strict=True)
        for expert, (gate_up, down) in enumerate(members, start=2):
            inner = REFERENCE.activate(expected_product("fp8", self.x, gate_up), "silu", True)
            shares = (self.weights * (self.ids == expert)).sum(dim=1, keepdim=True)
            out += shares * expected_product("fp8", inner, down)
        return out


# The rows of experts that are elsewhere are never written, and may hold anything.
with_unwritten_rows = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@with_unwritten_rows
@pytest.mark.parametrize(
    ("kind", "dtype", "num_tokens"),
    [
        *(("plain", dtype, 1) for dtype in DTYPES),
        ("plain", HALF, 20),
        ("plain", HALF, 140),  # two tall tiles for one expert
        *((kind, HALF, 9) for kind in ("int8", "MXFP4", "Q4_K")),
        # In half precision, a last bit could move an activation by a whole step of FP8.
        *((kind, torch.float32 if kind == "fp8" else HALF, 9) for kind in QUANTIZED),
    ],
    ids=str,
)
def test_a_mixture_matches_the_reference(kind, dtype, num_tokens, monkeypatch):
    monkeypatch.setattr(experts, "_SORT_TILE", 256)  # so that the sort may take several turns
    mixture = Mixture(kind, dtype, num_tokens)
    assert_close(mixture.mix(), mixture.expected(), dtype)


@with_unwritten_rows
@pytest.mark.parametrize("kind", ["plain", QUANTIZED[0]])
def test_a_deterministic_mixture_is_the_same_in_any_batch(kind):
    mixture = Mixture(kind, HALF, 68, is_deterministic=True, top_k=2)
    whole = mixture.mix()
    assert whole[65:].any()
    for tokens in (slice(65, 68), slice(0, 1)):
        assert torch.equal(mixture.mix(tokens), whole[tokens])


@with_unwritten_rows
@pytest.mark.platform("interpreter")  # it watches the interpreter's loads
def test_the_weights_of_an_expert_that_no_token_chose_are_not_read(monkeypatch):
    from triton.runtime.interpreter import interpreter_builder as builder

    mixture, load, addresses = Mixture("int8", HALF, 6), builder.create_masked_load, set()

    def watched(pointers, mask, *others):
        addresses.update(pointers.data[mask.data].tolist())
        return load(pointers, mask, *others)

    monkeypatch.setattr(builder, "create_masked_load", watched)
    mixture.mix()
    for stack in mixture.stacks:
        for expert, member in enumerate(stack.members, start=2):
            own = range(start := member.weight.data_ptr(), start + member.weight.nbytes)
            assert addresses.isdisjoint(own) == (expert not in mixture.ids)
