"""What the cache keeps, gives up and finds again, on the fake model."""

import math
import time

import pytest
from engines import new_request
from fake_model import BLOCK, FakeEngine, expected_output, pulled_request

from splitserve.core.config.window import NO_WINDOW, Window
from splitserve.engine.types.kv_connector import NO_BLOCK, KvConnector
from splitserve.engine.types.retention import Priority, Retention, RetentionRange

WHOLE_BLOCKS = "kv_cache_config.enable_partial_reuse=false"
each_depth = pytest.mark.parametrize("overlaps", [False, True])


def prompt(length, start=100):
    return list(range(start, start + length))


def kept(value, duration_s=math.inf, start=0, end=math.inf):
    return Retention([RetentionRange(start, end, Priority(value, duration_s))])


def cached(engine, tokens, max_tokens=1, **fields):
    """Run it to its end, and return how many of its tokens were cached."""
    engine.add(state := new_request(tokens, max_tokens, **fields))
    engine.run()
    assert engine.output_of(state) == expected_output(tokens, max_tokens)
    engine.assert_clean()
    return state.stats.num_cached_tokens


def test_the_best_of_several_blocks_that_start_alike_is_copied_and_left_as_it_was():
    engine, start = FakeEngine(), prompt(BLOCK)
    for rest in ([1, 2, 3, 4, 0], [1, 2, 7, 8, 0], [1, 9, 9, 9, 0]):
        cached(engine, start + rest)
    assert cached(engine, [*start, 1, 2, 7, 5, 5]) == BLOCK + 3
    assert cached(engine, [*start, 1, 2, 7, 8, 0]) == 2 * BLOCK
    assert cached(engine, [*prompt(BLOCK, 500), 1, 2, 7]) == 0


@each_depth
def test_the_next_turn_reuses_all_but_the_last_token_of_the_answer(overlaps):
    engine = FakeEngine(overlaps=overlaps)
    cached(engine, prompt(6), max_tokens=5)
    assert cached(engine, prompt(6) + expected_output(prompt(6), 5) + [1, 2]) == 10


def test_a_repeated_prompt_takes_no_more_room():
    engine = FakeEngine()
    for _ in range(5):
        cached(engine, prompt(10))
    assert engine.blocks.cached == 3


def test_a_prompt_that_fills_the_pool_does_without_a_copy():
    engine = FakeEngine(num_blocks=3)
    assert [cached(engine, prompt(11)) for _ in range(2)] == [0, 8]


@pytest.mark.parametrize("host", [0, 20])
def test_tenants_share_nothing(host):
    engine = FakeEngine(num_blocks=4 if host else 100, host=host)
    salts = ["", "a", "b", "a", "", "b"]
    assert [cached(engine, prompt(9), cache_salt=s) for s in salts] == [0, 0, 0, 8, 8, 8]


@pytest.mark.parametrize(
    ("first", "second", "survivor"),
    [(35, 35, 1), (80, 35, 0), (35, 10, 0), (80, 90, 1), (10, 0, 0)],
)
def test_the_lowest_priority_goes_first_and_then_the_oldest(first, second, survivor):
    engine, prompts = FakeEngine(WHOLE_BLOCKS, num_blocks=5), [prompt(9), prompt(9, 200)]
    for tokens, value in zip(prompts, (first, second), strict=True):
        cached(engine, tokens, retention=kept(value))
    cached(engine, prompt(9, 300))
    assert cached(engine, prompts[survivor]) == 8
    assert cached(engine, prompts[1 - survivor]) == 0


@pytest.mark.parametrize(("duration_s", "num_left"), [(60, 8), (0.01, 0)])
def test_a_priority_runs_out_and_its_blocks_take_their_old_place(duration_s, num_left):
    engine = FakeEngine(WHOLE_BLOCKS, num_blocks=5)
    cached(engine, prompt(9), retention=kept(100, duration_s))
    cached(engine, prompt(9, 200))
    time.sleep(0.02)
    cached(engine, prompt(9, 300))
    assert cached(engine, prompt(9)) == num_left


def test_a_block_has_the_highest_priority_of_the_requests_that_used_it():
    engine = FakeEngine(WHOLE_BLOCKS, num_blocks=5)
    for value in (35, 90, 0):
        cached(engine, prompt(9), retention=kept(value))
    for start in (200, 300, 400):
        cached(engine, prompt(9, start))
    assert cached(engine, prompt(9)) == 8


@pytest.mark.parametrize(
    ("spans", "values"),
    [
        ([], [35, 35, 35, 35]),
        ([(0, 10, 80)], [80, 35, 35, 35]),
        ([(10, 20, 80)], [80, 80, 35, 35]),
        ([(10, 20, 5)], [35, 5, 5, 5]),
        ([(20, math.inf, 60), (0, 10, 5)], [60, 60, 60, 60]),
        ([(0, 10, 90), (30, math.inf, 0)], [90, 35, 35, 0]),
    ],
)
def test_priorities_never_rise_along_a_sequence(spans, values):
    retention = Retention(
        RetentionRange(start, end, Priority(value)) for start, end, value in spans
    )
    assert [retention.at(position).value for position in (0, 10, 20, 30)] == values


@pytest.mark.parametrize(("value", "num_back"), [(35, 11), (30, 11), (29, 0)])
def test_an_evicted_prompt_comes_back_from_a_tier_if_it_was_worth_saving(value, num_back):
    engine = FakeEngine(num_blocks=4, host=20)
    cached(engine, prompt(12), retention=kept(value))
    cached(engine, prompt(15, 200))
    assert cached(engine, prompt(12)) == num_back


def test_a_tier_is_bounded_and_gives_up_tails_and_low_priorities_first():
    engine = FakeEngine(WHOLE_BLOCKS, num_blocks=4, host=3)
    cached(engine, prompt(9), retention=kept(90))
    for start in (200, 300, 400):
        cached(engine, prompt(15, start))
    assert engine.scheduler.load().host_cache.num_blocks == 3
    assert cached(engine, prompt(9)) == 8


def test_a_slow_copy_holds_up_only_the_sequence_that_needs_its_blocks():
    engine = FakeEngine(num_blocks=8, host=20)
    cached(engine, prompt(24))
    engine.add(stream := new_request([1], 3), blocked := new_request(prompt(20, 200), 1))
    while engine.step():
        engine.outputs += engine.scheduler.take_outputs()
    assert (len(engine.output_of(stream)), engine.output_of(blocked)) == (3, [])
    engine.run()
    assert engine.output_of(blocked) == expected_output(blocked.request.prompt, 1)
    assert cached(engine, prompt(24)) >= 20


def test_a_flush_empties_every_level_and_spares_running_requests():
    engine = FakeEngine(num_blocks=8, host=20)
    for start in (100, 200):
        cached(engine, prompt(20, start))
    engine.add(running := new_request(prompt(6, 300), 9))
    engine.run(3)
    engine.cache.flush()
    assert (engine.blocks.cached, engine.scheduler.load().host_cache.num_blocks) == (0, 0)
    engine.run()
    assert engine.output_of(running) == expected_output(running.request.prompt, 9)
    assert [cached(engine, prompt(20, start)) for start in (100, 200)] == [0, 0]


@each_depth
@pytest.mark.parametrize("policy", ["MAX_UTILIZATION", "GUARANTEED_NO_EVICT"])
def test_under_a_window_sequences_outgrow_the_pool(overlaps, policy):
    sets = ("max_num_tokens=4", f"scheduler_config.capacity_scheduler_policy={policy}")
    engine = FakeEngine(*sets, num_blocks=9, windows=[Window(8, 2)], overlaps=overlaps)
    states = [new_request(prompt(70, start), 50) for start in (100, 200, 300)]
    engine.add(*states)
    engine.run()
    assert [engine.output_of(state) for state in states] == [
        expected_output(s.request.prompt, 50) for s in states
    ]
    engine.assert_clean()


def test_each_group_leases_and_pulls_only_what_its_window_shows():
    windows, tokens = [NO_WINDOW, Window(7, 2)], prompt(30)
    context, generation = FakeEngine(windows=windows), FakeEngine(windows=windows)
    context.add(new_request(tokens, 9, connector=KvConnector(hands_off=True)))
    context.run()
    state, source = pulled_request(generation, tokens, 9)
    generation.add(state)
    generation.run()
    for tables in (context.outputs[0].leased_blocks, source.block_tables):
        indices = [[i for i, block in enumerate(table) if block != NO_BLOCK] for table in tables]
        assert indices == [list(range(8)), [0, 6, 7]]
    source.write()
    generation.run()
    assert generation.output_of(state) == expected_output(tokens, 9)


def test_under_a_window_a_prefix_is_reused_though_its_middle_is_gone():
    engine = FakeEngine("max_num_tokens=4", num_blocks=8, windows=[Window(6, 1)])
    cached(engine, prompt(80))
    assert cached(engine, prompt(90)) == 80


def test_a_pull_skips_what_the_pool_and_the_tiers_have():
    engine = FakeEngine(WHOLE_BLOCKS, num_blocks=6, host=20)
    cached(engine, prompt(13))
    cached(engine, prompt(17, 200))
    state, source = pulled_request(engine, tokens := prompt(18), 3)
    engine.add(state)
    engine.run()
    assert [block != NO_BLOCK for block in source.block_tables[0]] == [False] * 3 + [True] * 2
    source.write()
    engine.run()
    assert engine.output_of(state) == expected_output(tokens, 3)
    assert (state.stats.num_blocks_from_host, state.stats.num_recomputed_prompt_tokens) == (2, 0)


def test_a_block_keeps_its_priority_through_a_tier():
    engine = FakeEngine(WHOLE_BLOCKS, num_blocks=5, host=20)
    cached(engine, prompt(9), retention=kept(90))
    cached(engine, prompt(19, 200))
    assert cached(engine, prompt(9)) == 8
    for start in (300, 400):
        cached(engine, prompt(9, start))
    engine.add(state := new_request(prompt(9), 1))
    engine.run()
    assert (state.stats.num_cached_tokens, state.stats.num_blocks_from_host) == (8, 0)


def test_a_prompt_preempted_with_a_step_in_flight_is_announced_afresh():
    sets = ("max_num_tokens=5", "kv_cache_config.enable_block_reuse=false")
    engine, calls = FakeEngine(*sets, num_blocks=9, overlaps=True), []
    connector = KvConnector(hands_off=True, on_progress=lambda *arguments: calls.append(arguments))
    state = new_request(prompt(32), 5, connector=connector)
    engine.add(new_request([1, 2], 12), state)
    engine.run()
    assert state.stats.num_preemptions == 1
    (leased,) = (output.leased_blocks for output in engine.outputs if output.state is state)
    last = [(tables, count) for tables, count, attempt, _ in calls if attempt == calls[-1][2]]
    assert [count for _, count in last] == [0, *sorted(count for _, count in last[1:])]
    assert all(tables == leased for tables, _ in last)
