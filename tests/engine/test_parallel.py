"""Scheduling for stages and for attention-DP ranks, with no model."""

import random
from dataclasses import replace

from engines import new_request, worker_settings
from fake_model import BLOCK, RECURRENT, FakeRunner, expected_output, manager_for
from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.core.config.window import NO_WINDOW, Window
from splitserve.engine.kv_cache.blocks.pool import BlockPool
from splitserve.engine.kv_cache.manager import KvCacheManager
from splitserve.engine.kv_cache.offload.tiers import Tiers
from splitserve.engine.pipeline import PipelineEngine
from splitserve.engine.scheduler.data_parallel import DataParallelScheduler
from splitserve.engine.types.kv_connector import KvConnector
from splitserve.engine.types.scheduler_output import LAST_SAMPLED

BATCH_SIZE = 6


class Stages(FakeRunner):
    """Each attention rank has a first stage, which runs at once, and a last, which runs late."""

    def __init__(self, windows, num_dp_ranks):
        super().__init__(windows)
        self.first, self.last = ([FakeRunner(windows) for _ in range(num_dp_ranks)] for _ in "ab")
        self.num_in_flight = self.most_in_flight = 0

    def announce(self, step):
        assert all(LAST_SAMPLED not in chunk.token_ids for chunk in step.chunks)
        self.num_in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.num_in_flight)
        self._run_on(self.first, step)

    def forward(self, step):
        self.num_in_flight -= 1
        self.steps.append(step)
        self.start_rows(step)
        return self._run_on(self.last, step)

    def _run_on(self, ranks, step):
        contexts = []
        for index, rank in enumerate(ranks):
            chunks = [chunk for chunk in step.chunks if chunk.row // BATCH_SIZE == index]
            copies = [copy for copy in step.block_copies if copy.dp_rank == index]
            contexts += rank.forward(replace(step, chunks=chunks, block_copies=copies))
        return contexts


def make_engine(
    num_stages, num_dp_ranks, num_blocks=100, budget=64, window=NO_WINDOW, num_states=0
):
    sets = (f"pipeline_parallel_size={num_stages}", f"max_num_tokens={budget}")
    config = worker_settings(*sets, f"max_batch_size={BATCH_SIZE}")
    sizes, windows = (num_blocks, num_states), [window, RECURRENT] if num_states else [window]
    caches = [
        KvCacheManager(list(map(manager_for, map(BlockPool, sizes), windows)), Tiers(), b"", config)
        for _ in range(num_dp_ranks)
    ]
    return PipelineEngine(
        DataParallelScheduler(config, caches), Stages(windows, num_dp_ranks), num_stages
    )


def run(engine, *states):
    for state in states:
        engine.add_request(state)
    for _ in range(10_000):
        if not engine.step():
            return
    raise AssertionError("the engine never went idle")


@settings(max_examples=120)
@given(
    num_stages=st.integers(1, 4),
    num_dp_ranks=st.integers(1, 3),
    num_blocks=st.sampled_from([8, 12, 60]),
    budget=st.sampled_from([1, 5, 64]),
    window=st.sampled_from([NO_WINDOW, Window(6, 1)]),
    num_states=st.sampled_from([0, 0, 3, 20]),
    seed=st.integers(0, 10_000),
)
def test_any_arrivals_and_aborts_end_right_and_clean(
    num_stages, num_dp_ranks, num_blocks, budget, window, num_states, seed
):
    engine, rng = (
        make_engine(num_stages, num_dp_ranks, num_blocks, budget, window, num_states),
        random.Random(seed),
    )
    states, aborted = [], set()
    for _ in range(40):
        if rng.random() < 0.5:
            start, count = rng.choice([100, 200]), rng.choice([1, 1, 3])
            prompt = list(range(start, start + rng.randint(1, 16)))
            states.append(new_request(prompt, rng.randint(1, 16), num_sequences=count))
            engine.add_request(states[-1])
        if states and rng.random() < 0.1:
            aborted.add(state := rng.choice(states))
            engine.remove_request(state)
        engine.step()
    run(engine)
    for state in set(states) - aborted:
        assert [s.token_ids[len(state.request.prompt) :] for s in state.sequences] == [
            expected_output(state.request.prompt, state.request.max_tokens, i)
            for i in range(state.request.num_sequences)
        ]
    load = engine.scheduler.load()
    assert (load.num_running, load.num_waiting, engine.heartbeat.num_tokens) == (0, 0, 0)
    assert load.blocks.free + load.blocks.cached == num_dp_ranks * num_blocks
    assert load.states.free + load.states.cached == num_dp_ranks * num_states


def test_streams_are_dealt_into_a_batch_for_each_stage():
    engine = make_engine(num_stages=3, num_dp_ranks=1)
    run(engine, *(new_request([100 + index], 20) for index in range(6)))
    assert [len(step.chunks) for step in engine.runner.steps] == [2] * 60
    assert engine.runner.most_in_flight == 3


def test_the_chunks_of_one_prompt_fill_the_stages():
    engine = make_engine(num_stages=3, num_dp_ranks=1, budget=8)
    run(engine, new_request(list(range(100, 140)), 1))
    assert engine.runner.most_in_flight == 3


def test_requests_go_to_the_rank_that_has_their_prefix_unless_it_is_busy():
    engine = make_engine(num_stages=1, num_dp_ranks=2)
    prompts = [list(range(start, start + 9)) for start in (100, 200)]
    run(engine, *(first := [new_request(prompt, 2) for prompt in prompts]))
    run(engine, *(again := [new_request(prompts[1], 2) for _ in range(4)]))
    assert [state.dp_rank for state in first + again] == [0, 1, 1, 1, 1, 0]


def test_a_request_does_not_wait_for_a_rank_that_leases_have_filled():
    engine, start = make_engine(num_stages=1, num_dp_ranks=2, num_blocks=6), [100] * BLOCK
    run(engine, leased := new_request(start + [101] * 16, 2, connector=KvConnector(hands_off=True)))
    run(engine, state := new_request(start + [102] * 12, 2))
    assert (leased.dp_rank, state.dp_rank, state.sequences[0].has_ended) == (0, 1, True)


def test_a_block_is_reported_gone_only_once_no_rank_has_it():
    engine = make_engine(num_stages=1, num_dp_ranks=2)
    scheduler = engine.scheduler
    run(engine, *(new_request([100] * (BLOCK + 1), 1) for _ in range(2)))
    assert [change.is_present for change in scheduler.take_changes()] == [True, True]
    scheduler.caches[0].evict_all()
    assert scheduler.take_changes() == []
    scheduler.caches[1].evict_all()
    assert [change.is_present for change in scheduler.take_changes()] == [False]
