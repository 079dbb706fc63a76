import pytest
import torch
from engines import NATIVE_KERNELS
from hypothesis import given
from hypothesis import strategies as st
from transformers import (
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from splitserve.engine.sampling.sampler import noise_key, sampling_table
from splitserve.engine.types.scheduler_output import SamplingParams
from splitserve.kernels.interface import SamplingTable
from splitserve.kernels.selection import select_kernels

each_backend = pytest.mark.parametrize("name", [*NATIVE_KERNELS, "reference"])


def draw(name, logits, count, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, varies="position"):
    """`count` tokens from one line of logits."""
    steps = torch.arange(count, dtype=torch.int32)
    table = SamplingTable(
        torch.full((count,), temperature),
        torch.full((count,), top_k, dtype=torch.int32),
        torch.full((count,), top_p),
        torch.tensor([noise_key(seed if varies == "seed" else 7, 0) for seed in range(count)]),
        torch.full((count,), min_p),
    )
    positions = steps if varies == "position" else torch.zeros_like(steps)
    return select_kernels(name, 2).sample(logits.repeat(count, 1), table, steps, positions)


@pytest.mark.parametrize("name", NATIVE_KERNELS)
@given(temperature=st.sampled_from([0.0, 0.3, 1.5]), seed=st.integers(0, 1000))
def test_a_margin_is_how_far_the_winners_logit_can_fall(name, temperature, seed):
    torch.manual_seed(seed)
    kernels, logits, margin = select_kernels(name, 1), 3 * torch.randn(1, 300), torch.empty(1)
    table = sampling_table([(SamplingParams(temperature, seed=seed), 0)], kernels.device)
    where = torch.zeros(2, 1, dtype=torch.int32)
    winner = kernels.sample(logits, table, *where, margin).item()
    for fall, still_wins in ((margin.item() - 1e-3, True), (2e-3, False)):
        logits[0, winner] -= fall
        assert (kernels.sample(logits, table, *where).item() == winner) == still_wins


@pytest.mark.parametrize("name", NATIVE_KERNELS)
@given(
    vocab_size=st.sampled_from([1, 5, 64, 1001]),
    temperature=st.sampled_from([0.0, 1e-30, 0.3, 1.0, 50.0]),
    top_k=st.sampled_from([0, 1, 3, 40, 5000]),
    top_p=st.sampled_from([1.0, 0.93, 0.41, 1e-30]),
    min_p=st.sampled_from([0.0, 0.0, 0.07, 1.0]),
    has_ties=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_native_sampling_draws_the_tokens_that_the_reference_does(
    name, vocab_size, temperature, top_k, top_p, min_p, has_ties, seed
):
    torch.manual_seed(seed)
    logits = 3 * torch.randn(vocab_size)
    arguments = (logits.round() if has_ties else logits, 50, temperature, top_k, top_p, min_p)
    assert torch.equal(draw(name, *arguments), draw("reference", *arguments))


@each_backend
@pytest.mark.parametrize("varies", ["position", "seed"])
@pytest.mark.parametrize(
    "settings", [(1.0, 0, 1.0, 0.0), (0.7, 12, 1.0, 0.0), (1.5, 20, 0.8, 0.0), (1.2, 0, 0.9, 0.25)]
)
def test_frequencies_follow_the_distribution_of_transformers(name, varies, settings):
    torch.manual_seed(0)
    logits, count = torch.randn(30), 20_000
    temperature, top_k, top_p, min_p = settings
    scores = TemperatureLogitsWarper(temperature)(None, logits[None])
    scores = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 30)(None, scores))
    expected = count * MinPLogitsWarper(min_p)(None, scores)[0].softmax(-1)
    seen = draw(name, logits, count, *settings, varies).bincount(minlength=30)
    kept = expected > 0
    assert seen[~kept].sum() == 0
    chi_square = ((seen - expected)[kept] ** 2 / expected[kept]).sum()
    degrees = kept.sum() - 1
    assert torch.special.gammaincc(degrees / 2, chi_square / 2) > 1e-3


@each_backend
def test_ties_go_to_the_lowest_id(name):
    logits = torch.zeros(100)
    logits[[17, 40, 41, 99]] = 50
    assert set(draw(name, logits, 200, temperature=0.0).tolist()) == {17}
    assert set(draw(name, logits, 200, top_k=2).tolist()) == {17, 40}
    assert set(draw(name, logits, 200, top_p=0.7).tolist()) == {17, 40, 41}


@each_backend
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_broken_logits_still_give_a_token_of_the_vocabulary(name, value):
    for temperature in (0.0, 1.0):
        tokens = draw(name, torch.full((70,), value), 5, temperature, top_k=3, top_p=0.5)
        assert 0 <= tokens.min() <= tokens.max() < 70


@each_backend
def test_log_probs_are_the_log_softmax(name):
    torch.manual_seed(0)
    logits, tokens = 20 * torch.randn(9, 1001), torch.randint(1001, (9,), dtype=torch.int32)
    expected = logits.double().log_softmax(-1)[range(9), tokens].float()
    torch.testing.assert_close(select_kernels(name, 1).log_probs(logits, tokens), expected)
    several = torch.randint(1001, (9, 4), dtype=torch.int32)
    expected = logits.double().log_softmax(-1).gather(1, several.long()).float()
    torch.testing.assert_close(select_kernels(name, 1).log_probs(logits, several), expected)


@each_backend
@given(size=st.sampled_from([1, 31, 64, 1001]), num_top=st.integers(0, 40), seed=st.integers(0, 99))
def test_ranks_are_those_of_a_stable_sort(name, size, num_top, seed):
    torch.manual_seed(seed)
    logits, tokens = (3 * torch.randn(4, size)).round(), torch.randint(size, (4,)).int()
    logits[0, 1::2] = -torch.inf
    order = logits.sort(descending=True, stable=True).indices
    ranks, top = select_kernels(name, 2).rank(logits, tokens, min(num_top, size))
    assert top.tolist() == order[:, :num_top].tolist()
    assert order[range(4), ranks - 1].tolist() == tokens.tolist()


@each_backend
@pytest.mark.parametrize("size", [5, 64, 1001])
def test_a_mask_bans_the_tokens_whose_bits_are_clear(name, size):
    torch.manual_seed(0)
    logits = torch.randn(3, size)
    masks = torch.randint(-(2**31), 2**31, (2, -(-size // 32)), dtype=torch.int32)
    expected = logits.clone()
    for line, words in zip((2, 0), masks.tolist(), strict=True):
        expected[line, [i for i in range(size) if not words[i // 32] >> i % 32 & 1]] = -torch.inf
    select_kernels(name, 2).mask(logits, torch.tensor([2, 0], dtype=torch.int32), masks)
    assert torch.equal(logits, expected)
