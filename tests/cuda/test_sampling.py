"""The Triton sampler draws the reference's very tokens."""

import pytest
import torch
from gpu import DEVICE, REFERENCE, ints, randn, triton_kernels
from hypothesis import example, given, settings
from hypothesis import strategies as st

from splitserve.engine.sampling.sampler import noise_key
from splitserve.kernels.interface import SamplingTable

row_settings = st.tuples(
    st.sampled_from([0.0, 1e-30, 0.3, 1.0, 50.0]),
    st.sampled_from([0, 1, 3, 40, 50_000]),
    st.sampled_from([1.0, 0.93, 0.41, 1e-30]),
    st.sampled_from([0.0, 0.0, 0.07, 1.0]),
)


def draw(kernels, logits, rows_settings, seed=0):
    """Line i of the logits has the settings of the table's last row but i."""
    temperature, top_k, top_p, min_p = zip(*((*row, 0.0)[:4] for row in rows_settings), strict=True)
    keys = [noise_key(seed, index) for index in range(len(logits))]
    floats = [torch.tensor(values, device=DEVICE) for values in (temperature, top_p, min_p)]
    table = SamplingTable(
        floats[0], ints(top_k), floats[1], torch.tensor(keys, device=DEVICE), floats[2]
    )
    rows = ints(reversed(range(len(logits))))
    return kernels.sample(logits, table, rows, 1000 * rows + seed).tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@settings(max_examples=12)
@given(
    vocab_size=st.sampled_from([1, 5, 1001, 8200]),
    rows_settings=st.lists(row_settings, min_size=2, max_size=4),
    kind=st.sampled_from(["plain", "ties", "negative", "mostly forbidden"]),
    seed=st.integers(0, 1000),
)
@example(60, [(2.0, 12, 0.7)] * 12, "ties", 0)
@example(60, [(2.0, 12, 0.6)] * 12, "negative", 0)
@example(60, [(2.0, 40, 0.8)] * 6, "mostly forbidden", 0)
def test_it_draws_the_tokens_that_the_reference_does(dtype, vocab_size, rows_settings, kind, seed):
    torch.manual_seed(seed)
    logits = 3 * randn(len(rows_settings), vocab_size)
    if kind == "mostly forbidden":
        logits[:, 7:] = -torch.inf
    logits = {"ties": logits.round(), "negative": logits - 30}.get(kind, logits).to(dtype)
    expected = draw(REFERENCE, logits, rows_settings, seed)
    assert draw(triton_kernels(), logits, rows_settings, seed) == expected


def test_ties_go_to_the_lowest_id_across_tiles():
    logits = torch.zeros(12, 9000, device=DEVICE)
    logits[:, [17, 40, 8192, 8192 + 17]] = 50
    kernels = triton_kernels()
    assert set(draw(kernels, logits, [(0.0, 0, 1.0)] * 12)) == {17}
    assert set(draw(kernels, logits, [(1.0, 2, 1.0)] * 12)) == {17, 40}
    assert set(draw(kernels, logits, [(1.0, 0, 0.7)] * 12)) == {17, 40, 8192}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_broken_logits_still_give_a_token_of_the_vocabulary():
    logits = randn(8, 70)
    for line, value in enumerate([torch.nan, torch.inf, -torch.inf]):
        logits[line], logits[3 + line, ::3] = value, value
    for row in ((0.0, 0, 1.0), (1.0, 0, 1.0), (1.0, 3, 0.5), (1e-45, 3, 0.5)):
        assert set(draw(triton_kernels(), logits, [row] * 8)) <= set(range(70))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_log_probs_are_the_log_softmax(dtype):
    torch.manual_seed(0)
    logits, tokens = 20 * randn(3, 8300, dtype=dtype), ints([0, 8299, 77])
    expected = REFERENCE.log_probs(logits.double(), tokens).float()
    torch.testing.assert_close(triton_kernels().log_probs(logits, tokens), expected)
    several = torch.stack([tokens, tokens.flip(0), tokens * 0], dim=1)
    expected = REFERENCE.log_probs(logits.double(), several).float()
    torch.testing.assert_close(triton_kernels().log_probs(logits, several), expected)
