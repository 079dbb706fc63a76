import random
from typing import get_args

import pytest
from engines import new_request
from fake_model import BLOCK, FakeEngine, expected_output, first_tokens, pulled_request
from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.core.config.engine import CapacityPolicy, ChunkingPolicy
from splitserve.core.utils.stop_words import StopWords
from splitserve.engine.types.kv_connector import NO_BLOCK, KvConnector, LoadState
from splitserve.engine.types.request import BeamParams, EngineRequest
from splitserve.engine.types.sequence import RequestState
from splitserve.v1.inference_pb2 import END_ID, LENGTH, NOT_FINISHED, STOP_WORDS

END_IDS = frozenset(range(3))
each_depth = pytest.mark.parametrize("overlaps", [False, True])


def prompt(length, start=100):
    return list(range(start, start + length))


def capacity(policy):
    return f"scheduler_config.capacity_scheduler_policy={policy}"


def chunking(policy):
    return f"scheduler_config.context_chunking_policy={policy}"


def beam_request(tokens, max_tokens, width, end_ids=END_IDS, **fields):
    return new_request(tokens, max_tokens, end_ids=end_ids, beams=BeamParams([width], 2), **fields)


def test_first_come_first_served_finishes_one_prompt_before_the_next():
    engine = FakeEngine("max_num_tokens=10")
    engine.add(new_request(prompt(14), 2), new_request(prompt(16, 200), 1))
    engine.run()
    assert engine.chunk_sizes() == [[10], [4, 6], [1, 9], [1]]


def test_equal_progress_shares_each_step():
    engine = FakeEngine("max_num_tokens=10", chunking("EQUAL_PROGRESS"))
    engine.add(
        new_request(prompt(14), 1), new_request(prompt(2, 200), 1), new_request(prompt(11, 300), 1)
    )
    engine.run()
    assert engine.chunk_sizes() == [[4, 2, 4], [5, 5], [5, 2]]


def test_without_chunking_a_prompt_waits_for_a_step_that_holds_it():
    engine = FakeEngine("max_num_tokens=10", "enable_chunked_prefill=false")
    engine.add(new_request(prompt(6), 1), new_request(prompt(7, 200), 1))
    engine.run()
    assert engine.chunk_sizes() == [[6], [7]]


@pytest.mark.parametrize(
    ("policy", "batch_sizes"),
    [("MAX_UTILIZATION", [2, 2, 2, 1]), ("STATIC_BATCH", [2, 1, 1, 1, 1, 1])],
)
def test_only_a_static_batch_keeps_a_newcomer_from_a_free_place(policy, batch_sizes):
    engine = FakeEngine("max_batch_size=2", capacity(policy))
    engine.add(
        new_request(prompt(3), 1), new_request(prompt(3, 200), 4), new_request(prompt(3, 300), 2)
    )
    engine.run()
    assert [len(sizes) for sizes in engine.chunk_sizes()] == batch_sizes


@each_depth
@pytest.mark.parametrize("policy", get_args(CapacityPolicy))
def test_only_max_utilization_preempts_and_never_the_oldest(policy, overlaps):
    engine = FakeEngine(capacity(policy), num_blocks=8, overlaps=overlaps)
    states = [new_request(prompt(5, 100 * i), 20) for i in range(3)]
    engine.add(*states)
    engine.run()
    assert [engine.output_of(state) for state in states] == [
        expected_output(s.request.prompt, 20) for s in states
    ]
    assert states[0].stats.num_preemptions == 0
    assert (states[2].stats.num_preemptions > 0) == (policy == "MAX_UTILIZATION")
    engine.assert_clean()


@pytest.mark.parametrize(
    ("length", "in_parts", "in_blocks"), [(4, 3, 0), (5, 4, 4), (8, 7, 4), (9, 8, 8), (30, 14, 12)]
)
@pytest.mark.parametrize("takes_parts", [True, False])
def test_a_prefix_is_reused_short_of_the_last_token(length, in_parts, in_blocks, takes_parts):
    engine = FakeEngine(f"kv_cache_config.enable_partial_reuse={takes_parts}")
    num_cached = in_parts if takes_parts else in_blocks
    for state in (new_request(prompt(14), 1), new_request(prompt(length), 3)):
        engine.add(state)
        engine.run()
    assert state.stats.num_cached_tokens == num_cached
    assert engine.chunk_sizes()[1] == [length - num_cached]
    assert engine.output_of(state) == expected_output(state.request.prompt, 3)


def test_the_same_tokens_after_another_prefix_are_not_reused():
    engine = FakeEngine()
    for state in (
        new_request(prompt(9), 1),
        new_request([*prompt(BLOCK, 500), *prompt(9)[BLOCK:]], 1),
    ):
        engine.add(state)
        engine.run()
    assert state.stats.num_cached_tokens == 0


def test_eviction_takes_the_tail_of_the_least_recently_used_prompt():
    engine = FakeEngine("kv_cache_config.enable_partial_reuse=false", num_blocks=6)
    old, recent = prompt(9), prompt(9, 200)
    states = [new_request(tokens, 1) for tokens in (old, recent, prompt(9, 300), old)]
    for state in states:
        engine.add(state)
        engine.run()
    assert states[-1].stats.num_cached_tokens == BLOCK


@each_depth
@pytest.mark.parametrize("reason", [END_ID, STOP_WORDS])
def test_a_stop_token_is_the_last_one_reported(reason, overlaps):
    expected = expected_output(prompt(3), 4)
    assert expected[-1] not in expected[:-1]
    stop = (
        {"end_ids": {expected[-1]}}
        if reason == END_ID
        else {"stop_words": StopWords([expected[-2:]])}
    )
    engine, state = FakeEngine(overlaps=overlaps), new_request(prompt(3), 50, **stop)
    engine.add(state)
    engine.run()
    assert engine.output_of(state) == expected
    assert [o.finish_reason for o in engine.outputs] == [NOT_FINISHED] * 3 + [reason]
    assert len(engine.runner.steps) == 4 + overlaps  # with overlap, one step past the end
    engine.assert_clean()


def test_an_abort_frees_nothing_until_the_step_in_flight_is_back():
    engine, state = FakeEngine(overlaps=True), new_request(prompt(6), 50)
    engine.add(state)
    engine.run(2)
    engine.remove_request(state)
    assert engine.blocks.in_use == 2
    engine.run()
    assert len(engine.output_of(state)) == 1
    engine.assert_clean()


@each_depth
def test_leased_blocks_are_not_given_out_until_the_lease_ends(overlaps):
    engine = FakeEngine(num_blocks=4, overlaps=overlaps)
    engine.add(
        new_request(prompt(9), 50, connector=KvConnector(hands_off=True)),
        blocked := new_request(prompt(9, 200), 1),
    )
    engine.run()
    (output,) = engine.outputs
    assert (output.is_last, output.finish_reason) == (True, NOT_FINISHED)
    assert (engine.blocks.leased, engine.blocks.in_use, engine.blocks.free) == (3, 0, 1)
    engine.scheduler.cache.end_lease(output.leased_blocks)
    engine.run()
    assert engine.output_of(blocked) == expected_output(blocked.request.prompt, 1)
    engine.assert_clean()


def test_a_hand_off_that_the_first_token_ends_takes_no_lease():
    engine = FakeEngine()
    engine.add(new_request(prompt(9), 1, connector=KvConnector(hands_off=True)))
    engine.run()
    assert [(o.finish_reason, o.leased_blocks) for o in engine.outputs] == [(LENGTH, None)]
    engine.assert_clean()


def test_a_load_holds_up_nobody_and_fetches_only_what_the_cache_lacks():
    engine = FakeEngine()
    state, source = pulled_request(engine, prompt(11), 5, is_ready=False)
    engine.add(state, behind := new_request(prompt(5), 3))
    engine.run()
    assert len(engine.output_of(behind)) == 3
    source.is_ready = True
    engine.add(beside := new_request(prompt(5, 200), 3))
    engine.run()
    assert (len(engine.output_of(beside)), source.block_tables[0].count(NO_BLOCK)) == (3, 1)
    source.write()
    engine.run()
    assert engine.output_of(state) == expected_output(state.request.prompt, 5)
    assert state.stats.num_recomputed_prompt_tokens == 0
    engine.assert_clean()


@pytest.mark.parametrize("is_aborted", [False, True])
def test_an_overdue_load_keeps_its_blocks_in_quarantine(is_aborted):
    engine = FakeEngine()
    state, source = pulled_request(engine, prompt(11), 5)
    engine.add(state)
    engine.run()
    if is_aborted:
        engine.remove_request(state)
    source.state = LoadState.OVERDUE
    engine.run(2)
    source.write(LoadState.OVERDUE)  # late bytes, while the prompt is in use in other blocks
    engine.run()
    assert engine.output_of(state) == (
        [] if is_aborted else expected_output(state.request.prompt, 5)
    )
    assert engine.blocks.in_use == 3
    source.state = LoadState.FAILED
    engine.run()
    engine.assert_clean()


@each_depth
@pytest.mark.parametrize("batch_size", [1, 8])
def test_n_sequences_compute_their_prompt_once_and_share_its_blocks(overlaps, batch_size):
    sets = (f"max_batch_size={batch_size}", "kv_cache_config.enable_block_reuse=false")
    engine = FakeEngine(*sets, num_groups=2, overlaps=overlaps)
    engine.add(state := new_request(prompt(42), 3, num_sequences=4))
    most_in_use = 0
    while engine.step():
        most_in_use = max(most_in_use, engine.blocks.in_use)
    engine.run()
    assert engine.scheduler.load().num_computed_prompt_tokens == 42
    assert most_in_use <= 11 + 4
    for index in range(4):
        assert engine.output_of(state, index) == expected_output(state.request.prompt, 3, index)
    engine.assert_clean()


def test_n_sequences_pull_their_prompt_once_and_one_can_be_dropped_meanwhile():
    engine = FakeEngine()
    state, source = pulled_request(engine, prompt(11), 5, count=3)
    engine.add(state)
    engine.run()
    engine.scheduler.drop_sequence(state, 0)
    source.write()
    engine.run()
    assert engine.scheduler.load().num_computed_prompt_tokens == 0
    expected = [[], *(expected_output(state.request.prompt, 5, index) for index in (1, 2))]
    assert [engine.output_of(state, index) for index in range(3)] == expected
    engine.assert_clean()


def test_beams_compute_each_token_once():
    engine = FakeEngine("kv_cache_config.enable_block_reuse=false")
    engine.add(beam_request(prompt(10), 6, width=3, end_ids=frozenset()))
    engine.run()
    assert engine.chunk_sizes() == [[10]] + [[1, 1, 1]] * 5


def test_a_higher_priority_starts_first_and_is_preempted_last():
    engine = FakeEngine("max_batch_size=1")
    states = [new_request(prompt(3, 100 * i), 1, priority=p) for i, p in enumerate([0, -1, 5, 0])]
    engine.add(*states)
    engine.run()
    assert [states.index(output.state) for output in engine.outputs] == [2, 0, 3, 1]

    engine = FakeEngine(num_blocks=8)
    engine.add(old := new_request(prompt(5), 20))
    engine.run(2)
    engine.add(urgent := new_request(prompt(5, 200), 20, priority=1))
    engine.run()
    assert (old.stats.num_preemptions, urgent.stats.num_preemptions) == (1, 0)


def test_a_request_that_is_not_ready_holds_up_nobody():
    engine = FakeEngine()
    late = RequestState(EngineRequest(prompt(5), 3), is_ready=False)
    engine.add(late, behind := new_request(prompt(5, 200), 3))
    engine.run()
    assert (len(engine.output_of(late)), len(engine.output_of(behind))) == (0, 3)
    engine.complete_request(late, late.request)
    engine.run()
    assert engine.output_of(late) == expected_output(late.request.prompt, 3)


@settings(max_examples=300)
@given(
    policy=st.sampled_from(get_args(CapacityPolicy)),
    chunks=st.sampled_from([*map(chunking, get_args(ChunkingPolicy)), "enable_chunked_prefill=no"]),
    budget=st.sampled_from([1, 5, 64]),
    batch_size=st.sampled_from([1, 3, 8]),
    num_blocks=st.sampled_from([8, 12, 60]),
    num_groups=st.integers(1, 2),
    overlaps=st.booleans(),
    seed=st.integers(0, 10_000),
)
def test_any_mix_of_arrivals_aborts_loads_and_leases_ends_right_and_clean(
    policy, chunks, budget, batch_size, num_blocks, num_groups, overlaps, seed
):
    rng = random.Random(seed)
    sets = (capacity(policy), chunks, f"max_num_tokens={budget}", f"max_batch_size={batch_size}")
    engine = FakeEngine(*sets, num_blocks=num_blocks, num_groups=num_groups, overlaps=overlaps)
    states, aborted, sources = [], set(), []

    def let_the_outside_act(chance):
        for source in sources:
            source.is_ready |= rng.random() < chance
            is_open = source.block_tables is not None and source.state is not LoadState.DONE
            if is_open and source.state is not LoadState.FAILED and rng.random() < chance:
                is_overdue = source.state is LoadState.OVERDUE
                source.write(LoadState.FAILED if is_overdue else rng.choice(list(LoadState)))
        for output in engine.outputs:
            if output.leased_blocks and rng.random() < chance:
                engine.scheduler.cache.end_lease(output.leased_blocks)
                output.leased_blocks = None

    for _ in range(40):
        if rng.random() < 0.4:
            tokens, max_tokens = (
                prompt(rng.randint(1, 16), rng.choice([100, 200])),
                rng.randint(1, 16),
            )
            count = rng.choice([1, 1, 2, 5])
            fields = {"priority": rng.choice([0, 0, 1]), "end_ids": END_IDS}
            connector = KvConnector(hands_off=rng.random() < 0.2)
            state = new_request(
                tokens, max_tokens, num_sequences=count, connector=connector, **fields
            )
            if rng.random() < 0.3:
                state, source = pulled_request(engine, tokens, max_tokens, count, False, **fields)
                sources.append(source)
            elif rng.random() < 0.2:
                state = beam_request(tokens, max_tokens, rng.randint(2, 4), **fields)
            states.append(state)
            engine.add(state)
        if states and rng.random() < 0.1:
            aborted.add(state := rng.choice(states))
            engine.remove_request(state)
        let_the_outside_act(0.3)
        engine.run(1)
    for _ in range(100):
        let_the_outside_act(1)
        engine.run()

    for state in states:
        assert policy == "MAX_UTILIZATION" or state.stats.num_preemptions == 0
        request = state.request
        finals = [o.is_final for o in engine.outputs if o.state is state]
        assert state in aborted or finals == [False] * (len(finals) - 1) + [True]
        if request.beams and state not in aborted:
            alone, twin = (
                FakeEngine(),
                beam_request(request.prompt, request.max_tokens, request.beams.widths[0]),
            )
            alone.add(twin)
            alone.run()
            assert [engine.output_of(state, i) for i in (0, 1)] == [
                alone.output_of(twin, i) for i in (0, 1)
            ]
        for index in range(0 if request.beams else request.num_sequences):
            length = 1 if request.connector.hands_off else request.max_tokens
            expected = expected_output(request.prompt, length, index)
            expected = expected[: next((i + 1 for i, t in enumerate(expected) if t < 3), None)]
            output = engine.output_of(state, index)
            assert output == (expected[: len(output)] if state in aborted else expected)
    assert all(sum(sizes) <= budget and len(sizes) <= batch_size for sizes in engine.chunk_sizes())
    engine.assert_clean()


@pytest.mark.parametrize("fate", ["runs", "is aborted", "has no room to grow"])
def test_local_blocks_are_used_in_place_or_given_back(fate):
    engine, tokens = FakeEngine(num_blocks=4), prompt(8 if fate == "has no room to grow" else 7)
    engine.add(
        new_request(tokens, 3, connector=KvConnector(hands_off=True)),
        new_request(prompt(8, 200), 3, connector=KvConnector(hands_off=True)),
    )
    engine.run()
    ours, other = (output.leased_blocks for output in engine.outputs)
    connector = KvConnector(first_tokens=first_tokens(tokens), local_blocks=ours)
    local = new_request(tokens, 2, connector=connector)
    engine.add(local)
    if fate == "is aborted":
        engine.remove_request(local)
    engine.run()
    assert engine.blocks.leased == 2
    engine.scheduler.cache.end_lease(other)
    engine.run()
    if fate != "is aborted":
        assert engine.output_of(local) == expected_output(tokens, 2)
    if fate == "runs":
        assert local.stats.num_recomputed_prompt_tokens == 0
    engine.assert_clean()
