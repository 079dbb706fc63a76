"""Drafts change no bit of any answer, and a draft model's KV is right wherever it came from."""

import random
from dataclasses import replace

import adapters
import numpy as np
import pytest
import tiny
from engines import load, make_engine, new_request, run_requests
from fake_model import FakeEngine
from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.client.options import make_request
from splitserve.engine.spec_decode.costs import Curve, StepCosts
from splitserve.engine.spec_decode.drafter import Drafter
from splitserve.engine.spec_decode.lengths import AdaptiveLengths, FixedLengths
from splitserve.engine.spec_decode.ngram import NgramDrafter, longest_match
from splitserve.engine.spec_decode.speculator import Speculator
from splitserve.engine.types.request import AdapterInput, EngineRequest
from splitserve.engine.types.runner import RunnerRequest, RunnerSequence
from splitserve.engine.types.runner_output import Draft
from splitserve.engine.types.scheduler_output import SamplingParams
from splitserve.engine.types.sequence import RequestState
from splitserve.v1.inference_pb2 import ModelInfo
from splitserve.worker.requests.engine_request import make_engine_request

VOCAB_SIZE = 12  # so that every token has been seen before
BLOCKS = "kv_cache_config.tokens_per_block=16"
FEATURES = [
    {},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 1, "n": 3, "top_k": 5},
    {"repetition_penalty": 1.2, "frequency_penalty": 0.1, "logprobs": 2},
    {"temperature": 0.5, "top_p": 0.9, "top_p_decay": 0.8, "top_p_reset_ids": [2]},
    {"no_repeat_ngram_size": 4, "bad_words": [[3, 4]], "return_generation_logits": True},
    {"end_id": 5, "min_tokens": 11, "temperature": 1},
    {"stop_words": [[1, 2], [7, 7]], "temperature": 1, "return_hidden_states": True},
    {"beam_width": 2},
    {"position_ids": range(9, 49), "prompt_logprobs": 1},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    config = {"vocab_size": VOCAB_SIZE, "eos_token_id": None}
    return tiny.write_model(tmp_path_factory.mktemp("target"), **config)


@pytest.fixture(scope="module")
def model(folder):
    return load(folder)


@pytest.fixture(scope="module")
def near_copy(folder, tmp_path_factory):
    return load(adapters.write_near_copy(folder, tmp_path_factory.mktemp("draft")))


def speculating(model, draft, *sets, length=4):
    kind = "NGram" if draft is None else "DraftTarget, speculative_model: draft"
    kind = "SelfDraft" if model.self_draft else kind
    config = f"decoding_type: {kind}, max_draft_len: {length}, adaptive_draft_len: false"
    model = model if draft is None else model.with_draft(draft)
    return make_engine(model, f"speculative_config={{{config}}}", *sets)


def prompt(length, seed):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=length)


def request_of(token_ids, **options):
    request = make_request(token_ids, {"return_log_probs": True, "seed": 1} | options)
    return RequestState(make_engine_request(request, 0, ModelInfo(vocab_size=VOCAB_SIZE), {}))


def drain(engine):
    outputs = []
    while engine.step():
        outputs += engine.scheduler.take_outputs()
    blocks = engine.scheduler.load().blocks
    assert blocks.in_use == 0
    return outputs


def answers(engine, states):
    """For each request, all outputs of each sequence. Also the tokens drafted and accepted."""
    for state in states:
        engine.add_request(state)
    answer, outputs = [{} for _ in states], drain(engine)
    for output in outputs:
        own = answer[states.index(output.state)].setdefault(output.sequence_index, [[], [], [], []])
        ends = [(output.finish_reason, output.stop_word)] * output.is_last
        parts = output.token_ids, output.log_probs, output.details, ends
        for column, values in zip(own, parts, strict=True):
            column += values
    return answer, sum(o.num_drafted for o in outputs), sum(o.num_accepted for o in outputs)


def feature_requests():
    return [request_of(prompt(40, i), max_tokens=50, **each) for i, each in enumerate(FEATURES)]


@pytest.mark.parametrize("drafter", ["ngram", "model", "self"])
@pytest.mark.parametrize(
    "sets",
    [
        [],
        ["kv_cache_config.max_tokens=320", "max_num_tokens=24", BLOCKS],
        ["kv_cache_config.max_attention_window=[20, 4096]", "kv_cache_config.dtype=int8", BLOCKS],
        ["scheduler_config.capacity_scheduler_policy=GUARANTEED_NO_EVICT", "max_batch_size=3"],
    ],
    ids=["plain", "preempted", "windows", "reserved"],
)
def test_every_feature_gives_the_same_bits_with_drafts(folder, model, near_copy, drafter, sets):
    expected, *_ = answers(make_engine(model, *sets), feature_requests())
    if drafter == "self":
        model = replace(model, self_draft=load(folder, quantization="int4"))
    engine = speculating(model, near_copy if drafter == "model" else None, *sets)
    for _ in ("cold", "warm"):
        answer, num_drafted, num_accepted = answers(engine, feature_requests())
        assert answer == expected
        assert 10 < num_accepted < num_drafted
    assert bool(engine.scheduler.totals.num_preemptions) == ("max_num_tokens=24" in sets)


def test_lookup_works_where_every_layer_has_a_window(model):
    sets = ["kv_cache_config.max_attention_window=20", "kv_cache_config.max_tokens=256", BLOCKS]
    answer, _, num_accepted = answers(
        speculating(model, None, *sets, length=30), feature_requests()
    )
    assert answer == answers(make_engine(model, *sets), feature_requests())[0]
    assert num_accepted


class NowAndThen(FixedLengths):
    def __init__(self, rng):
        self._rng = rng

    def choose(self, drafter, sequences, num_tokens, most):
        return [s for s in sequences if self._rng.random() < 0.3], self._rng.randint(0, most)

    def trim(self, drafts, num_tokens, spent_s):
        return [draft.token_ids[: self._rng.randint(0, 6)] for draft in drafts]


@settings(max_examples=25)
@given(seed=st.integers(0, 10_000), pool=st.sampled_from([160, 256, 2048]), host=st.booleans())
def test_a_model_that_drafts_for_itself_is_never_wrong_however_its_kv_lags(model, seed, pool, host):
    """So it shares the noise, and no gap in its KV is ever taken for filled."""
    sets = [f"kv_cache_config.max_tokens={pool}", "max_num_tokens=20", BLOCKS]
    sets.append(f"kv_cache_config.host_cache_size={host << 20}")
    rng, engine, texts, outputs = random.Random(seed), speculating(model, model, *sets), [[]], []
    lengths = engine.scheduler._drafts.lengths = NowAndThen(rng)
    engine.runner.speculator = replace(engine.runner.speculator, lengths=lengths)
    for _ in range(8):
        for _ in range(2):  # each goes on from part of an earlier one, answer included
            tokens = rng.choice(texts)[: rng.randint(0, 70)] + prompt(rng.randint(1, 20), seed)
            max_tokens, sampling = rng.randint(2, 40), SamplingParams(1.0, seed=rng.getrandbits(9))
            state = new_request(tokens, max_tokens, sampling, num_sequences=rng.choice([1, 1, 2]))
            engine.add_request(state)
        while any(not sequence.has_ended for sequence in engine.scheduler.sequences()):
            engine.step()
        outputs += engine.scheduler.take_outputs()
        texts += [sequence.token_ids for sequence in state.sequences]
    assert sum(output.num_drafted for output in outputs) > 0
    assert all(output.num_accepted == output.num_drafted for output in outputs)


@pytest.mark.parametrize("overlap", ["yes", "no"])
def test_a_callers_draft_is_checked_in_one_step_and_changes_nothing(model, overlap):
    engine = make_engine(model, f"disable_overlap_scheduler={overlap}")
    options = {"max_tokens": 20, "temperature": 1}
    (expected,), *_ = answers(engine, [request_of(prompt(30, 0), **options)])
    draft = expected[0][0][:12]
    draft[9] = (draft[9] + 1) % VOCAB_SIZE
    config = {"tokens": draft, "logits": np.zeros((12, VOCAB_SIZE))}
    state = request_of(prompt(30, 0), external_draft_tokens_config=config, **options)
    beside = request_of(prompt(9, 1), max_tokens=30)
    (answer, _), num_drafted, num_accepted = answers(engine, [state, beside])
    assert answer == expected
    assert (num_drafted, num_accepted) == (11, 8)  # the prompt's own step gives the first


@pytest.mark.parametrize("budget", [512, 1], ids=["at once", "one by one"])
def test_a_threshold_keeps_the_tokens_that_are_likely_enough_and_no_banned_one(model, budget):
    engine, tokens = make_engine(model, f"max_num_tokens={budget}"), prompt(30, 0)

    def run(draft, threshold, logits=None, **options):
        config = {"tokens": draft, "logits": logits, "acceptance_threshold": threshold}
        state = request_of(tokens, max_tokens=8, external_draft_tokens_config=config, **options)
        return run_requests(engine, [state])[0]

    draft = prompt(6, 5)
    output, log_probs = run(draft, 1e-30)
    assert output[:6] == draft
    worst = int(np.argmin(log_probs[:6]))
    chance = float(np.exp(log_probs[worst]))
    assert run(draft, 0.99 * chance)[0][:6] == draft
    output = run(draft, 1.01 * chance)[0]
    assert output[:worst] == draft[:worst]
    assert output[worst] != draft[worst]
    # A drafter that was unsure of a token asks less of the model.
    assert run(draft, 1.01 * chance, np.zeros((6, VOCAB_SIZE)))[0][:6] == draft
    assert draft[2] not in run(draft, 1e-30, bad_words=[[draft[2]]])[0]


def with_drafter(model, drafter):
    engine = make_engine(model, "max_num_tokens=16")
    engine.runner.speculator = Speculator([drafter], FixedLengths(), 3, engine.heartbeat)
    return engine


def test_a_drafter_that_fails_takes_no_request_with_it(model, caplog):
    class Failing(Drafter):
        def propose(self, max_lengths):
            raise ZeroDivisionError

    expected = answers(make_engine(model), feature_requests()[:2])
    assert answers(with_drafter(model, Failing()), feature_requests()[:2]) == expected
    assert "Drafting failed with ZeroDivisionError" in caplog.text


@given(st.text("abc", min_size=1, max_size=30))
def test_the_longest_and_latest_match_is_found(text):
    matches = [
        (length, end)
        for end in range(1, len(text))
        for length in range(1, end + 1)
        if text[:end].endswith(text[-length:])
    ]
    length, end = max(matches, default=(0, len(text)))
    assert longest_match(text) == (end, length)


def runner_sequence(token_ids, max_tokens):
    request = EngineRequest(token_ids, max_tokens)
    return RunnerSequence(RunnerRequest(request), request, 0, 0, list(token_ids))


def test_lookup_goes_round_a_loop_stops_at_a_virtual_token_and_learns():
    def draft(token_ids, sequence=None):
        sequence = sequence or runner_sequence(token_ids, 9)
        sequence.token_ids = token_ids
        return NgramDrafter(10).propose({sequence: 5})[0]

    assert draft([9, 1, 2, 1]).token_ids == [2, 1, 2, 1, 2]
    assert draft([1, 2, 10, 3, 1]).token_ids == [2]
    assert draft([1, 2, 3]).token_ids == []
    tokens = [1, 2, 1, 3, 1, 4, 1, 5, 1, 6, 1]
    misled = runner_sequence(tokens, 9)
    *_, last = (draft(tokens[:length], misled) for length in range(1, len(tokens) + 1))
    assert last.chances[0] < 0.6 * draft(tokens).chances[0]


def test_lookup_that_has_failed_for_others_is_not_verified_even_if_that_seems_free():
    drafter, free = NgramDrafter(100), Curve([1, 16], [1.0, 1.0])
    lengths = AdaptiveLengths(StepCosts(free, free))

    def verified():
        return lengths.trim(drafter.propose({runner_sequence([1, 2, 1], 9): 4}), 1, 0)[0]

    assert verified() == [2]
    other = runner_sequence([0], 200)
    for token_id in (each for new in range(1, 40) for each in (new, 0)):
        other.token_ids.append(token_id)
        drafter.propose({other: 4})
    assert verified() == []


def test_drafts_shorten_as_batches_grow_and_chances_fall():
    curve = Curve([1, 8, 16], [1.0, 1.1, 2.2])  # memory sets the pace up to 8 tokens
    lengths = AdaptiveLengths(StepCosts(curve, curve))

    def checked(count, chance):
        return len(lengths.trim([Draft([0] * 8, [chance] * 8)] * count, count, 0)[0])

    assert checked(1, 0.9) == 7
    assert 0 < checked(4, 0.9) < checked(1, 0.5) < checked(1, 0.9)
    assert checked(32, 0.9) == checked(1, 0.01) == 0

    class Costly(Drafter):
        def __init__(self, chance):
            self.estimate_acceptance, self.token_s = lambda sequence: chance, lambda count: 0.3

    def drafted(count, chance):
        sequences = [runner_sequence([1], 100) for _ in range(count)]
        return lengths.choose(Costly(chance), sequences, count, 8)[1]

    assert drafted(1, 0.9) > drafted(1, 0.6) > drafted(1, 0.2) == drafted(32, 0.9) == 0


def test_a_lora_that_waits_for_a_slot_is_overtaken_only_by_the_base_model():
    class Lora:
        def __init__(self, digest):
            self.digest = self.data = digest

    engine = FakeEngine("lora_config.max_loras=2")
    names = [b"a", b"b", b"c", b"a", None]
    loras = [AdapterInput(lora=name and Lora(name)) for name in names]
    states = [new_request([i] * 3, 3, adapter=lora) for i, lora in enumerate(loras)]
    engine.add(*states)
    engine.run()
    ends = [states.index(output.state) for output in engine.outputs if output.is_final]
    assert ends == [0, 1, 4, 2, 3]
    loads = [load.data for step in engine.runner.steps for load in step.lora_loads]
    assert loads == [b"a", b"b", b"c", b"a"]
    engine.assert_clean()
