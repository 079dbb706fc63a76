import random

import pytest
from engines import new_request, worker_settings
from fake_model import FakeEngine, expected_output

from splitserve.engine.types.request import BeamParams

DYNAMIC = "scheduler_config.dynamic_batch_config"
SIZE = f"{DYNAMIC}.enable_batch_size_tuning=true"
BUDGET = f"{DYNAMIC}.enable_max_num_tokens_tuning=true"


def traffic(count, prompt_lens, output_lens, start=(), seed=0, **fields):
    rng = random.Random(seed)
    prompts = [rng.choices(range(9999), k=rng.randint(*prompt_lens)) for _ in range(count)]
    return [
        new_request([*start, *prompt], rng.randint(*output_lens), **fields) for prompt in prompts
    ]


def serve(engine, states):
    engine.add(*states)
    engine.run()
    engine.assert_clean()
    return [engine.output_of(state) for state in states]


def warmed_up(*sets, like, **options):
    engine = FakeEngine(*sets, **options)
    for state in traffic(4, *like, seed=1):
        serve(engine, [state])
    engine.runner.steps.clear()
    return engine


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_tuned_batch_size_spares_a_small_pool_most_preemptions(overlaps):
    shape, runs = ((4, 12), (16, 40)), []
    for sets in ((), (SIZE,)):
        engine = warmed_up(*sets, like=shape, num_blocks=60, overlaps=overlaps)
        runs.append((serve(engine, traffic(60, *shape)), engine.scheduler.totals))
    (answers, plain), (same_answers, tuned) = runs
    assert answers == same_answers
    assert tuned.num_preemptions < plain.num_preemptions / 4
    assert tuned.num_tokens < 0.9 * plain.num_tokens
    assert tuned.num_steps < 1.1 * plain.num_steps


def test_a_shared_prefix_counts_once_against_the_pool():
    engine = FakeEngine(SIZE, f"{DYNAMIC}.dynamic_batch_moving_average_window=8", num_blocks=60)
    serve(engine, traffic(40, (1, 3), (4, 8), start=range(120)))  # two would not fit apart
    assert max(map(len, engine.chunk_sizes()[-15:])) >= 8


def test_the_batch_size_follows_the_traffic_and_stays_within_the_setting():
    sets = (SIZE, "max_batch_size=12", f"{DYNAMIC}.dynamic_batch_moving_average_window=4")
    engine = warmed_up(*sets, like=((40, 40), (8, 8)), num_blocks=40)
    assert engine.scheduler.tuner.batch_size == 3
    serve(engine, traffic(4, (2, 2), (2, 2)))
    assert engine.scheduler.tuner.batch_size == 12


def test_the_load_offers_just_the_places_that_would_be_filled():
    shape = ((4, 4), (40, 40))
    engine = warmed_up(SIZE, like=shape, num_blocks=40)
    num_spare = engine.scheduler.load().num_spare_sequences
    engine.add(*traffic(num_spare + 2, *shape))
    engine.run(1)
    load = engine.scheduler.load()
    assert (load.num_running, load.num_waiting, load.num_spare_sequences) == (num_spare, 2, -2)


@pytest.mark.parametrize("has_beams", [False, True])
def test_a_batch_size_of_one_still_lets_a_request_have_all_of_its_sequences(has_beams):
    engine = warmed_up(SIZE, like=((60, 60), (8, 8)), num_blocks=20)
    assert engine.scheduler.tuner.batch_size == 1
    shape = {"beams": BeamParams([3], 3)} if has_beams else {"num_sequences": 3}
    serve(engine, [new_request([1, 2], 3, **shape)])
    assert [len(sizes) for sizes in engine.chunk_sizes()] == [1, 3, 3]


def steps_beside_a_stream(engine):
    stream, (long,) = new_request([1, 2], 30), traffic(1, (128, 128), (1, 1))
    engine.add(stream)
    engine.run(2)
    assert serve(engine, [long]) == [expected_output(long.request.prompt, 1)]
    return [sum(sizes) for sizes in engine.chunk_sizes() if len(sizes) == 2]


@pytest.mark.parametrize(
    ("sets", "lengths", "largest"),
    [
        ((), (4, 16), 128),
        ((BUDGET,), (4, 16), 1 + 32),  # the least that prompts get
        ((BUDGET,), (48, 2), 1 + 2 * 24),
        ((BUDGET,), (200, 2), 128),
    ],
)
def test_the_budget_follows_the_ratio_of_prompt_to_output(sets, lengths, largest):
    engine = warmed_up("max_num_tokens=128", *sets, like=[(n, n) for n in lengths])
    assert max(steps_beside_a_stream(engine)) == largest


def test_a_prompt_has_the_whole_budget_if_no_stream_runs_or_it_cannot_be_chunked():
    like = ((4, 4), (16, 16))
    engine = warmed_up("max_num_tokens=128", BUDGET, like=like)
    serve(engine, traffic(1, (128, 128), (1, 1)))
    assert engine.chunk_sizes() == [[128]]
    engine = warmed_up("max_num_tokens=129", "enable_chunked_prefill=false", BUDGET, like=like)
    assert steps_beside_a_stream(engine) == [129]


def test_lower_limits_end_nothing_that_runs_and_hold_for_what_comes():
    engine, states = FakeEngine("max_batch_size=4"), traffic(6, (9, 9), (4, 4))
    engine.add(*states[:4])
    engine.run(1)
    engine.scheduler.configure(worker_settings("max_batch_size=1", "max_num_tokens=5"))
    assert engine.scheduler.load().num_spare_sequences == -3
    serve(engine, states[4:])
    assert engine.chunk_sizes()[1:] == [[1] * 4] * 3 + [[5], [4], [1], [1], [1]] * 2
    assert [engine.output_of(s) for s in states] == [
        expected_output(s.request.prompt, 4) for s in states
    ]
