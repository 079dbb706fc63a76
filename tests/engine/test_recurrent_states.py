"""Snapshots are where later prompts need them, and no step reaches a state twice."""

import functools
from dataclasses import replace

import pytest
import tiny
import variants
from engines import load, make_engine, new_request, run_requests, worker_settings
from fake_model import BLOCK, RECURRENT, FakeEngine, expected_output, pulled_request
from fake_worker import FakeWorker, Fault

from splitserve.core.config.window import NO_WINDOW, Window
from splitserve.core.utils import machine
from splitserve.core.utils.errors import SetupError
from splitserve.core.utils.hashing import short_hash, short_hashes
from splitserve.engine.build import measure_pool
from splitserve.engine.types.request import BeamParams
from splitserve.engine.types.scheduler_output import SamplingParams

GROUPS = {"windows": [NO_WINDOW, RECURRENT], "num_blocks": [2000, 12]}
FAMILY = "qwen3_5_text"


def ask(engine, prompt, max_tokens=1):
    """How many of its tokens were cached."""
    engine.add(state := new_request(list(prompt), max_tokens))
    engine.run()
    assert engine.output_of(state) == expected_output(prompt, max_tokens)
    engine.assert_clean()
    return state.stats.num_cached_tokens


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("num_output", [1, 100, 129, 257, 600])
def test_a_next_turn_recomputes_little_whether_or_not_it_keeps_the_reply(num_output, overlaps):
    engine = FakeEngine("max_num_tokens=100", overlaps=overlaps, **GROUPS)
    prompt = list(range(100, 403))
    ask(engine, prompt, num_output)
    with_reply = prompt + expected_output(prompt, num_output)
    for kept in (with_reply[:-1], prompt[:-5]):  # a template may drop the reasoning and its opening
        assert len(kept) - ask(engine, [*kept, 7, 7, 7]) <= 128 + BLOCK


def test_a_shared_system_prompt_hits_from_its_third_use():
    engine, system = FakeEngine(**GROUPS), list(range(100, 302))
    hits = [ask(engine, system + [user] * 60) for user in range(4)]
    assert hits == [0, 0, 200, 200]


def test_a_long_reply_does_not_push_other_prompts_out():
    engine, prompt = FakeEngine(**GROUPS | {"num_blocks": [2000, 8]}), list(range(100, 200))
    ask(engine, prompt)
    ask(engine, [5, 6], 1500)
    assert ask(engine, prompt) == 84


def test_with_a_window_a_sequence_may_be_longer_than_the_pool():
    engine = FakeEngine(windows=[Window(9), RECURRENT], num_blocks=[10, 5])
    assert ask(engine, range(100, 300), 50) == 0


def test_a_snapshot_comes_back_from_a_tier_and_events_tell_where_it_is():
    engine = FakeEngine(**GROUPS | {"num_blocks": [2000, 5]}, host=100)
    prompt = list(range(100, 200))
    for each in (prompt, *([n] * 50 for n in range(8))):
        ask(engine, each)
    name = short_hashes(b"root", prompt, BLOCK)[84 // BLOCK - 1] ^ 1
    changes = [c for c in engine.scheduler.take_changes() if short_hash(c.entry.hash) == name]
    assert [(c.level.name, c.is_present) for c in changes] == [
        ("POOL", True),
        ("HOST", True),
        ("POOL", False),
    ]
    assert [ask(engine, prompt) for _ in range(2)] == [84, 96]


@pytest.mark.parametrize("length", [40, 41])
def test_a_pulled_state_is_cached_and_a_second_pull_meets_it(length):
    engine, prompt = FakeEngine(**GROUPS), list(range(100, 100 + length))
    for _ in range(2):
        state, source = pulled_request(engine, prompt, 6)
        engine.add(state)
        engine.run()
        source.write()
        engine.run()
        assert engine.output_of(state) == expected_output(prompt, 6)
    assert engine.scheduler.totals.num_prompt_tokens == 0
    assert ask(engine, prompt + expected_output(prompt, 6)) == -(-length // BLOCK) * BLOCK


@pytest.mark.parametrize("num_states", [3, 12])
@pytest.mark.parametrize("stage", ["forward", "sample"])
def test_a_request_that_fails_every_step_fails_alone_however_full_the_pool(stage, num_states):
    worker = FakeWorker(**GROUPS | {"num_blocks": [100, num_states]}, overlaps=True)
    states = [new_request([n, n + 1], 12) for n in range(5)]
    worker.add(*states)
    worker.run(3)
    worker.runner.fault = Fault(states[1], stage)
    worker.run()
    assert [state.failure is not None for state in states] == [False, True, False, False, False]
    for state in states[:1] + states[2:]:
        assert worker.output_of(state) == expected_output(state.request.prompt, 12)
    assert not worker.runner.own_errors
    worker.assert_clean()


def test_the_load_counts_states_as_places_in_the_batch_and_not_as_blocks():
    engine = FakeEngine(**GROUPS)
    engine.add(*(new_request([n], 9) for n in range(4)))
    engine.run(1)
    load = engine.scheduler.load()
    assert (load.num_spare_sequences, load.num_spare_blocks) == (7, 1996)
    assert (load.blocks.total, load.states.total, load.states.in_use) == (2000, 12, 4)


# With a real model


@functools.cache
def model_of(family=FAMILY, quantization=None):
    return load(variants.folder_of(family), quantization=quantization)


def requests(**fields):
    """Each prompt starts the next."""
    return [
        new_request(
            tiny.random_prompt(n, 0),
            40,
            SamplingParams(1.0, seed=n),
            wants_log_probs=True,
            **fields,
        )
        for n in (1, 32, 77, 200)
    ]


@functools.cache
def alone(family=FAMILY):
    return [run_requests(make_engine(model_of(family)), [state])[0] for state in requests()]


def assert_clean(engine):
    load = engine.scheduler.load()
    assert load.blocks.in_use == load.states.in_use == 0


@pytest.mark.parametrize("family", variants.HYBRIDS)
def test_batch_chunks_overlap_and_a_hit_change_no_bit(family):
    sets = (
        "max_num_tokens=37",
        "kv_cache_config.tokens_per_block=16",
        "disable_overlap_scheduler=no",
    )
    engine, warm = make_engine(model_of(family), *sets), requests()
    assert run_requests(engine, requests()) == alone(family)
    assert run_requests(engine, warm) == alone(family)
    assert [state.stats.num_cached_tokens for state in warm] == [0, 16, 48, 176]
    assert_clean(engine)


@pytest.mark.parametrize("limit", ["max_tokens=256", "max_states=3"])
def test_preemption_and_a_small_pool_change_no_bit(limit):
    engine = make_engine(model_of(), f"kv_cache_config.{limit}")
    assert run_requests(engine, requests()) == alone()
    assert bool(engine.scheduler.totals.num_preemptions) == limit.startswith("max_tokens")
    assert_clean(engine)


def test_a_snapshot_on_disk_outlives_its_worker(tmp_path):
    sets = "max_tokens=320", "max_states=4", f"disk_cache_dir={tmp_path}"

    def run(states):
        engine = make_engine(model_of(), *(f"kv_cache_config.{each}" for each in sets))
        for state in states:
            engine.add_request(state)
            while not state.sequences[0].has_ended:
                engine.step()
        (tier,) = engine.scheduler.cache.tiers.all
        tier.settle()
        tier._lock.close()

    run([requests()[-1], *(new_request(tiny.random_prompt(250, n), 1) for n in range(1, 5))])
    run([state := requests()[-1]])
    assert state.stats.num_cached_tokens == 160
    assert (state.sequences[0].token_ids[200:], state.sequences[0].log_probs) == alone()[-1]


def test_siblings_go_on_as_one_sequence_does():
    prompt, engine = tiny.random_prompt(45, 1), make_engine(model_of())
    (expected,) = run_requests(engine, [new_request(prompt, 30, wants_log_probs=True)])
    run_requests(engine, [state := new_request(prompt, 30, wants_log_probs=True, num_sequences=3)])
    assert [(s.token_ids[45:], s.log_probs) for s in state.sequences] == [expected] * 3


def test_each_beam_has_the_log_probs_of_its_own_tokens():
    model, prompt = load(variants.folder_of(FAMILY), dtype="float32"), tiny.random_prompt(30, 1)
    engine = make_engine(model)
    engine.add_request(new_request(prompt, 9, wants_log_probs=True, beams=BeamParams([3], 3)))
    while engine.step():
        pass
    outputs = engine.scheduler.take_outputs()
    assert len({tuple(output.token_ids) for output in outputs}) == 3
    for output in outputs:
        logits = variants.their_logits(
            variants.folder_of(FAMILY), (*prompt, *output.token_ids[:-1])
        )
        theirs = logits[-9:].log_softmax(-1)[range(9), output.token_ids]
        assert output.log_probs == pytest.approx(theirs.tolist(), abs=1e-4)
    assert_clean(engine)


def drafting(kind):
    return f"speculative_config={{decoding_type: {kind}, max_draft_len: 3, adaptive_draft_len: no}}"


@pytest.mark.parametrize("family", variants.HYBRIDS)
def test_drafts_change_no_bit_and_leave_the_same_snapshots(family):
    model = replace(model_of(family), self_draft=model_of(family, "int8"))
    engine = make_engine(model, drafting("SelfDraft"))
    states = requests()
    assert run_requests(engine, states) == alone(family)
    assert engine.scheduler.totals.num_accepted_tokens > 60
    assert_clean(engine)

    def next_turn():
        return [new_request(s.sequences[0].token_ids, 4, wants_log_probs=True) for s in states]

    cold, warm = run_requests(make_engine(model_of(family)), next_turn()), next_turn()
    assert run_requests(engine, warm) == cold
    assert [state.stats.num_cached_tokens for state in warm] == [32, 32, 96, 224]


@pytest.mark.parametrize("num_states", [5, 6, 30])
def test_wrong_drafts_change_no_bit_and_never_cost_a_place_in_the_batch(tiny_model, num_states):
    model = model_of().with_draft(load(tiny_model))
    sets = "speculative_config.speculative_model=x", f"kv_cache_config.max_states={num_states}"
    engine = make_engine(model, drafting("DraftTarget"), *sets)
    states = requests()
    assert run_requests(engine, states) == alone()
    assert [state.stats.first_iter for state in states] == [1] * 4
    assert sum(step.stats.num_draft_tokens for step in engine.finished) or num_states == 5
    assert_clean(engine)


def test_a_capture_that_runs_the_step_leaves_the_state_alone(monkeypatch):
    model, expected = load(variants.folder_of(FAMILY)), alone()
    capture = model.kernels.capture

    def run_and_capture(function):
        """As a GPU does."""
        capture(function)()
        return capture(function)

    engine = make_engine(model)
    engine.runner._graphs.sizes = replace(engine.runner._graphs.sizes, captures_others=False)
    monkeypatch.setattr(model.kernels, "capture", run_and_capture)
    assert run_requests(engine, requests()) == expected
    assert engine.runner._graphs.captured


def test_a_draft_model_with_recurrent_layers_is_refused():
    with pytest.raises(SetupError, match="speculative_model has recurrent layers"):
        make_engine(model_of().with_draft(model_of()))


def test_states_take_up_to_half_of_the_pools_memory_unless_their_count_is_set(monkeypatch):
    kv_bytes, state_bytes = (group.block_size_bytes for group in model_of().cache_groups(32))
    assert measure_pool(model_of(), worker_settings("max_batch_size=8")) == (1024, 8 + 3 + 256)
    monkeypatch.setattr(machine, "memory_bytes", lambda: 20 * state_bytes)
    for sets, count in (([], 10), (["kv_cache_config.max_states=4"], 4)):
        size = measure_pool(
            model_of(), worker_settings("kv_cache_config.cpu_memory_fraction=1", *sets)
        )
        assert size == ((20 - count) * state_bytes // kv_bytes, count)
    with pytest.raises(SetupError, match="max_states is 99, which takes"):
        measure_pool(model_of(), worker_settings("kv_cache_config.max_states=99"))
