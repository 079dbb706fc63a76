import itertools
import math
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.core.utils.errors import SetupError
from splitserve.loadtest.load.prompts import UserPrompt
from splitserve.loadtest.load.workload import arrival_times, fit_to_context, synthetic_workload


def prompts(workload, as_text=False):
    return [spec.prompt.render(workload.content_seed, as_text) for spec in workload.requests]


def test_a_seed_decides_the_workload():
    def make(seed):
        return synthetic_workload(50, (10, 90), (1, 9), seed=seed)

    assert make(1) == make(1) != make(2)
    assert {spec.max_tokens for spec in make(1).requests} == set(range(1, 10))
    assert all(10 <= len(prompt) <= 90 for prompt in prompts(make(1)))


def test_synthetic_prompts_suit_the_smallest_vocabulary_and_have_a_word_for_each_token():
    workload = synthetic_workload(20, 200, 1)
    assert max(itertools.chain(*prompts(workload))) < 256
    assert {len(text.split()) for text in prompts(workload, as_text=True)} == {200}


def test_new_content_keeps_lengths_times_and_sharing_but_no_prefix():
    old = synthetic_workload(30, (64, 80), 4, prefix_length=40, num_prefixes=3)
    new = old.with_new_content()

    def groups(workload):
        starts = [prompt[:40] for prompt in prompts(workload)]
        return [starts.index(start) for start in starts]

    assert new.requests == old.requests
    assert groups(new) == groups(old) and len(set(groups(old))) == 3
    assert len({tuple(prompt[40:56]) for prompt in prompts(old)}) == 30
    assert all(a[:16] != b[:16] for a in prompts(old) for b in prompts(new))


@pytest.mark.parametrize("content", ["Hello", [1, 2, 3], [{"role": "user", "content": "Hello"}]])
def test_a_users_prompt_is_sent_whole_behind_a_tag_that_changes(content):
    first, second, repeated = (
        UserPrompt(content, lap).render(seed, False) for seed, lap in ((1, 0), (2, 0), (1, 1))
    )
    assert first != second and first != repeated
    if isinstance(content[0], dict):
        first, content = first[0]["content"], content[0]["content"]
    assert first[-len(content) :] == content


@pytest.mark.parametrize(("burstiness", "variation"), [(1, 1), (0.25, 2), (4, 0.5), (math.inf, 0)])
def test_burstiness_is_the_gamma_shape(burstiness, variation):
    intervals = [b - a for a, b in itertools.pairwise(arrival_times(5000, burstiness, seed=0))]
    assert statistics.pstdev(intervals) == pytest.approx(variation, rel=0.1)


@given(st.integers(2, 50), st.floats(0.01, 1000), st.floats(0.001, 100), st.integers())
def test_even_a_short_workload_has_exactly_its_rate(count, rate, burstiness, seed):
    workload = synthetic_workload(count, 1, 1, burstiness=burstiness, seed=seed).at_rate(rate)
    times = [spec.time_s for spec in workload.requests]
    assert times == sorted(times) and times[0] == 0
    assert times[-1] == pytest.approx((count - 1) / rate)


@given(st.integers(2, 300), st.integers(0, 99))
def test_clipping_fits_every_request_and_keeps_its_start(max_len, seed):
    workload = synthetic_workload(12, (1, 200), (1, 200), seed=seed)
    fitted, notes = fit_to_context(workload, max_len, "clip")
    assert bool(notes) == (fitted != workload)
    pairs = zip(workload.requests, fitted.requests, prompts(workload), prompts(fitted), strict=True)
    for old, new, old_prompt, new_prompt in pairs:
        assert new_prompt and new.max_tokens
        assert old_prompt[: len(new_prompt)] == new_prompt
        assert len(new_prompt) + new.max_tokens == min(max_len, len(old_prompt) + old.max_tokens)


def test_requests_that_are_too_long_can_be_skipped_or_sent_and_both_are_reported():
    workload = synthetic_workload(20, (10, 100), 10)
    short = [spec.prompt for spec in workload.requests if spec.prompt.num_tokens <= 50]
    skipped, (note,) = fit_to_context(workload, 60, "skip")
    assert [spec.prompt for spec in skipped.requests] == short
    assert note.startswith(f"{20 - len(short)} of 20 requests") and "left out" in note
    sent, (note,) = fit_to_context(workload, 60, "send")
    assert sent == workload and "sent as they are" in note
    with pytest.raises(SetupError, match="No request fits in 15 tokens"):
        fit_to_context(workload, 15, "skip")
