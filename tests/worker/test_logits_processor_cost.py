"""A request's settings, at their limits, are built once and not for each of its sequences."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from splitserve.client.options import make_request
from splitserve.core.config.limits import MAX_SEQUENCES, MAX_WORD_TOKENS, MAX_WORDS
from splitserve.core.utils.stop_words import StopWords
from splitserve.engine.sampling.logits_processors.apply import apply_update, collect_update
from splitserve.engine.types.heartbeat import Heartbeat
from splitserve.engine.types.logits_update import BANNED
from splitserve.engine.types.runner import RunnerRequest, RunnerSequence
from splitserve.v1.inference_pb2 import ModelInfo
from splitserve.worker.requests.engine_request import make_engine_request

VOCAB_SIZE = 16_384
LONGEST_WORDS = [[1000 + i] * MAX_WORD_TOKENS for i in range(MAX_WORDS)]
PROMPT = list(range(1000, 5000))

tokens = st.lists(st.integers(0, 2), max_size=12)
words = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=4), min_size=1, max_size=6)


def request_of(prompt, vocab_size=VOCAB_SIZE, **options):
    return make_engine_request(
        make_request(prompt, options), 0, ModelInfo(vocab_size=vocab_size), {}
    )


def sequences_of(request, texts):
    state = RunnerRequest(request)
    return state, {i: RunnerSequence(state, request, i, i, text) for i, text in enumerate(texts)}


def processed(request, outputs, vocab_size):
    """Logits that were all 1, after each output."""
    state, sequences = sequences_of(request, [request.prompt + output for output in outputs])
    logits = torch.ones(len(outputs), vocab_size)
    apply_update(
        None, logits, collect_update(sequences, vocab_size, Heartbeat()), sequences, Heartbeat()
    )
    assert state.failure is None
    return logits


@pytest.mark.parametrize(
    ("options", "most_mib"),
    [
        ({"stop_words": LONGEST_WORDS}, 0.3),
        ({"bad_words": LONGEST_WORDS}, 0.3),
        ({"no_repeat_ngram_size": 64}, 4),
        ({"no_repeat_ngram_size": 1}, 10),  # whose bans are 8 bytes each, and copied once
        ({"repetition_penalty": 1.2}, 8),  # 12 bytes for each token of each sequence
        ({"logit_bias": dict.fromkeys(range(VOCAB_SIZE), 1)}, 0.3),
    ],
    ids=["stop words", "bad words", "long n-grams", "short n-grams", "penalties", "biases"],
)
def test_a_step_of_the_most_sequences_takes_little_memory(options, most_mib):
    request, logits = make_request(PROMPT, options), torch.zeros(MAX_SEQUENCES, VOCAB_SIZE)
    token_ids = [*PROMPT, 7]
    tracemalloc.start()
    try:
        request = make_engine_request(request, 0, ModelInfo(vocab_size=VOCAB_SIZE), {})
        request = replace(request, prompt=PROMPT)  # it is not the settings' cost
        state, sequences = sequences_of(request, [token_ids] * MAX_SEQUENCES)
        update = collect_update(sequences, VOCAB_SIZE, Heartbeat())
        if not update.penalties:
            apply_update(None, logits, update, sequences, Heartbeat())
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert state.failure is None
    assert peak_bytes < most_mib * 2**20


@given(words, tokens.filter(len), st.integers(1, 12))
def test_stop_words_match_and_hold_back_as_they_are_defined_to(words, token_ids, count):
    stop_words, output = StopWords(words), token_ids[-count:]
    ended = [word for word in words if output[-len(word) :] == word]
    assert list(stop_words.match(token_ids, len(output))) == max(ended, key=len, default=[])
    openings = [word[:length] for word in words for length in range(len(word))]
    starts = range(len(token_ids) + 1)
    assert stop_words.num_settled(token_ids) == min(i for i in starts if token_ids[i:] in openings)


@given(words, st.integers(1, 4), tokens.filter(len), st.lists(tokens, min_size=1, max_size=3))
def test_bans_are_those_of_their_definition_in_each_sequence(words, size, prompt, outputs):
    bad = processed(request_of(prompt, 3, bad_words=words), outputs, 3) == BANNED
    repeated = processed(request_of(prompt, 3, no_repeat_ngram_size=size), outputs, 3) == BANNED
    for line, output in enumerate(outputs):
        known = prompt + output
        ngrams = [known[start : start + size] for start in range(len(known) - size + 1)]
        for token_id in range(3):
            whole = [*known, token_id]
            assert bad[line, token_id] == any(whole[-len(word) :] == word for word in words)
            assert repeated[line, token_id] == (whole[-size:] in ngrams)


@given(tokens.filter(len), st.lists(st.lists(st.integers(0, 99)), min_size=1, max_size=3))
def test_each_sequence_is_penalized_for_the_prompt_and_its_own_output(prompt, outputs):
    options = {"repetition_penalty": 2, "presence_penalty": 1, "frequency_penalty": 0.5}
    logits = processed(request_of(prompt, 100, prompt_ignore_length=0, **options), outputs, 100)
    for line, output in enumerate(outputs):
        counts = np.bincount(prompt + output, minlength=100)
        assert logits[line].tolist() == np.where(counts, 0.5 - 1 - counts / 2, 1).tolist()


@pytest.mark.parametrize("count", [10, 2000])
def test_a_bias_is_the_same_for_a_few_tokens_and_for_most(count):
    biases = np.zeros(3000, np.float32)
    biases[:count] = np.linspace(-5, 5, count)
    biases[3] = -np.inf
    logits = processed(request_of([1], 3000, embedding_bias=biases), [[], [2]], 3000)
    assert logits.tolist() == [np.maximum(biases + 1, np.float32(BANNED)).tolist()] * 2
