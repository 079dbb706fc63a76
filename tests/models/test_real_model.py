"""SmolLM2-135M-Instruct against transformers."""

import os

import pytest
import torch
from engines import load, logits_after
from fleets import TRANSPORT, Router, concurrently, make_request
from prompts import varied_prompts
from transformers import AutoModelForCausalLM

from splitserve.core.config.settings import DEFAULT_MODEL

NUM_NEW_TOKENS = 16
# Beside other tests, two threads would spin waiting for each other.
NUM_THREADS = 1 if "PYTEST_XDIST_WORKER" in os.environ else 2


@pytest.fixture(scope="module")
def prompts(real_tokenizer):
    return varied_prompts(real_tokenizer.encode)


@pytest.fixture(scope="module")
def results(prompts):
    """Greedy, in float32, through the hand-off."""
    requests = [make_request(prompt, NUM_NEW_TOKENS, ignore_eos=False) for prompt in prompts]
    with Router("up", "--dtype", "float32", "--set", "kv_cache_config.max_tokens=8192") as fleet:
        return concurrently(fleet.ready().generate, requests)


@pytest.fixture(scope="module")
def texts(prompts, results):
    """What each answer's last token follows, and the answer's length."""
    answers = [list(result.output_token_ids) for result in results]
    return [(p + answer[:-1], len(answer)) for p, answer in zip(prompts, answers, strict=True)]


@pytest.fixture(scope="module")
def exact(texts):
    return their_log_probs(texts, torch.float32)


class WideProducts(torch.overrides.TorchFunctionMode):
    """A bfloat16 product sums in float32 and rounds once. Spelt out, that is faster on AVX2."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is not torch.nn.functional.linear:
            return function(*arguments, **options or {})
        x, weight, *_ = arguments  # the model has no biases
        return function(x.float(), weight.float()).to(x.dtype)


@torch.inference_mode()
def their_log_probs(texts, dtype):
    """At each step of each answer. One pass gives them all, and costs far less than generating."""
    torch.set_num_threads(NUM_THREADS)
    model = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=dtype)
    outputs = (model(torch.tensor([text]), logits_to_keep=count) for text, count in texts)
    with WideProducts():
        return [output.logits[0].float().log_softmax(-1) for output in outputs]


def test_float32_greedy_tokens_through_the_hand_off_equal_transformers(
    results, exact, real_tokenizer
):
    eos = real_tokenizer.eos_token_id
    for result, log_probs in zip(results, exact, strict=True):
        *earlier, last = token_ids = list(result.output_token_ids)
        assert token_ids == log_probs.argmax(-1).tolist()
        assert eos not in earlier
        assert len(token_ids) == NUM_NEW_TOKENS or last == eos
        assert list(result.log_probs) == pytest.approx(log_probs.amax(-1).tolist(), abs=1e-3)
        assert result.perf_metrics.transport == (TRANSPORT if earlier else "")


@pytest.mark.release
def test_bfloat16_log_probs_err_no_more_than_those_of_transformers(texts, exact):
    model = load(DEFAULT_MODEL, dtype="bfloat16", num_threads=NUM_THREADS)
    ours = [torch.stack(logits_after(model, *text)).log_softmax(-1) for text in texts]
    theirs = their_log_probs(texts, torch.bfloat16)
    our_error, their_error = ((torch.cat(each) - torch.cat(exact)).abs() for each in (ours, theirs))
    print(f"mean error {our_error.mean():.4f}, and {their_error.mean():.4f} in transformers")
    print(f"largest error {our_error.max():.3f}, and {their_error.max():.3f} in transformers")
    assert our_error.mean() <= their_error.mean()
    assert our_error.max() <= their_error.max()
