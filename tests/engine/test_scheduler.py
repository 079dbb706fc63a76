import random
from typing import get_args

import pytest
from fake_model import BLOCK, FakeEngine, FakeSource, expected_output
from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.core.settings import CapacityPolicy, ChunkingPolicy
from splitserve.engine.kv_source import LoadState
from splitserve.engine.sequence import Job
from splitserve.v1.inference_pb2 import END_ID, LENGTH, NOT_FINISHED, STOP_WORDS

each_depth = pytest.mark.parametrize("overlaps", [False, True])


def prompt(length, start=100):
    return list(range(start, start + length))


def capacity(policy):
    return f"scheduler_config.capacity_scheduler_policy={policy}"


def chunking(policy):
    return f"scheduler_config.context_chunking_policy={policy}"


def pulled_job(engine, tokens, max_tokens, **options):
    source = FakeSource(engine, tokens, **options)
    return Job(
        tokens, max_tokens, given_token_ids=expected_output(tokens, 1), source=source
    ), source


def test_first_come_first_served_finishes_one_prompt_before_the_next():
    engine = FakeEngine("max_num_tokens=10")
    engine.add(Job(prompt(14), 2), Job(prompt(16, 200), 1))
    engine.run()
    assert engine.chunk_sizes() == [[10], [4, 6], [1, 9], [1]]


def test_equal_progress_shares_each_step():
    engine = FakeEngine("max_num_tokens=10", chunking("EQUAL_PROGRESS"))
    engine.add(Job(prompt(14), 1), Job(prompt(2, 200), 1), Job(prompt(11, 300), 1))
    engine.run()
    assert engine.chunk_sizes() == [[4, 2, 4], [5, 5], [5, 2]]


def test_without_chunking_a_prompt_waits_for_a_step_that_holds_it():
    engine = FakeEngine("max_num_tokens=10", "enable_chunked_prefill=false")
    engine.add(Job(prompt(6), 1), Job(prompt(7, 200), 1))
    engine.run()
    assert engine.chunk_sizes() == [[6], [7]]


@pytest.mark.parametrize(
    ("policy", "batch_sizes"),
    [("MAX_UTILIZATION", [2, 2, 2, 1]), ("STATIC_BATCH", [2, 1, 1, 1, 1, 1])],
)
def test_only_a_static_batch_keeps_a_newcomer_from_a_free_place(policy, batch_sizes):
    engine = FakeEngine("max_batch_size=2", capacity(policy))
    engine.add(Job(prompt(3), 1), Job(prompt(3, 200), 4), Job(prompt(3, 300), 2))
    engine.run()
    assert [len(sizes) for sizes in engine.chunk_sizes()] == batch_sizes


@each_depth
@pytest.mark.parametrize("policy", get_args(CapacityPolicy))
def test_only_max_utilization_preempts_and_never_the_oldest(policy, overlaps):
    engine = FakeEngine(capacity(policy), num_blocks=8, overlaps=overlaps)
    jobs = [Job(prompt(5, 100 * i), 20) for i in range(3)]
    engine.add(*jobs)
    engine.run()
    assert [engine.output_of(job) for job in jobs] == [expected_output(j.prompt, 20) for j in jobs]
    assert jobs[0].stats.num_preemptions == 0
    assert (jobs[2].stats.num_preemptions > 0) == (policy == "MAX_UTILIZATION")
    engine.assert_clean()


@pytest.mark.parametrize(("length", "num_cached"), [(4, 0), (5, 4), (8, 4), (9, 8), (30, 12)])
def test_a_prefix_is_reused_in_whole_blocks_short_of_the_last_token(length, num_cached):
    engine = FakeEngine()
    for job in (Job(prompt(14), 1), Job(prompt(length), 3)):
        engine.add(job)
        engine.run()
    assert job.stats.num_cached_tokens == num_cached
    assert engine.chunk_sizes()[1] == [length - num_cached]
    assert engine.output_of(job) == expected_output(job.prompt, 3)


def test_the_same_tokens_after_another_prefix_are_not_reused():
    engine = FakeEngine()
    for job in (Job(prompt(9), 1), Job([*prompt(BLOCK, 500), *prompt(9)[BLOCK:]], 1)):
        engine.add(job)
        engine.run()
    assert job.stats.num_cached_tokens == 0


def test_eviction_takes_the_tail_of_the_least_recently_used_prompt():
    engine = FakeEngine(num_blocks=6)
    old, recent = prompt(9), prompt(9, 200)
    jobs = [Job(tokens, 1) for tokens in (old, recent, prompt(9, 300), old)]
    for job in jobs:
        engine.add(job)
        engine.run()
    assert jobs[-1].stats.num_cached_tokens == BLOCK


@each_depth
@pytest.mark.parametrize(("field", "reason"), [("end_ids", END_ID), ("stop_ids", STOP_WORDS)])
def test_a_stop_token_is_the_last_one_reported(field, reason, overlaps):
    expected = expected_output(prompt(3), 4)
    assert expected[-1] not in expected[:-1]
    engine, job = FakeEngine(overlaps=overlaps), Job(prompt(3), 50, **{field: {expected[-1]}})
    engine.add(job)
    engine.run()
    assert engine.output_of(job) == expected
    assert [o.finish_reason for o in engine.outputs] == [NOT_FINISHED] * 3 + [reason]
    assert len(engine.runner.plans) == 4 + overlaps  # with overlap, one step past the end
    engine.assert_clean()


def test_an_abort_frees_nothing_until_the_step_in_flight_is_back():
    engine, job = FakeEngine(overlaps=True), Job(prompt(6), 50)
    engine.add(job)
    engine.run(2)
    engine.scheduler.abort(job)
    assert engine.blocks.in_use == 2
    engine.run()
    assert len(engine.output_of(job)) == 1
    engine.assert_clean()


@each_depth
def test_leased_blocks_are_not_given_out_until_the_lease_ends(overlaps):
    engine = FakeEngine(num_blocks=4, overlaps=overlaps)
    engine.add(Job(prompt(9), 50, hands_off=True), blocked := Job(prompt(9, 200), 1))
    engine.run()
    (output,) = engine.outputs
    assert (output.is_last, output.finish_reason) == (True, NOT_FINISHED)
    assert (engine.blocks.leased, engine.blocks.in_use, engine.blocks.free) == (3, 0, 1)
    engine.scheduler.cache.end_lease(output.leased_blocks)
    engine.run()
    assert engine.output_of(blocked) == expected_output(blocked.prompt, 1)
    engine.assert_clean()


def test_a_hand_off_that_the_first_token_ends_takes_no_lease():
    engine = FakeEngine()
    engine.add(Job(prompt(9), 1, hands_off=True))
    engine.run()
    assert [(o.finish_reason, o.leased_blocks) for o in engine.outputs] == [(LENGTH, None)]
    engine.assert_clean()


def test_a_load_holds_up_nobody_and_fetches_only_what_the_cache_lacks():
    engine = FakeEngine()
    job, source = pulled_job(engine, prompt(11), 5, is_ready=False)
    engine.add(job, behind := Job(prompt(5), 3))
    engine.run()
    assert len(engine.output_of(behind)) == 3
    source.is_ready = True
    engine.add(beside := Job(prompt(5, 200), 3))
    engine.run()
    assert (len(engine.output_of(beside)), source.first_block) == (3, 1)
    source.write()
    engine.run()
    assert engine.output_of(job) == expected_output(job.prompt, 5)
    assert job.stats.num_recomputed_prompt_tokens == 0
    engine.assert_clean()


@pytest.mark.parametrize("is_aborted", [False, True])
def test_an_overdue_load_keeps_its_blocks_in_quarantine(is_aborted):
    engine = FakeEngine()
    job, source = pulled_job(engine, prompt(11), 5)
    engine.add(job)
    engine.run()
    if is_aborted:
        engine.scheduler.abort(job)
    source.state = LoadState.OVERDUE
    engine.run(2)
    source.write(LoadState.OVERDUE)  # late bytes, while the prompt is in use in other blocks
    engine.run()
    assert engine.output_of(job) == ([] if is_aborted else expected_output(job.prompt, 5))
    assert engine.blocks.in_use == 3
    source.state = LoadState.FAILED
    engine.run()
    engine.assert_clean()


def test_a_fork_shares_blocks_until_it_writes():
    engine, job = FakeEngine(num_groups=2), Job(prompt(10), 8)
    engine.add(job)
    engine.run(1)
    engine.scheduler.fork(job.sequences[0])
    assert engine.blocks.in_use == 3
    engine.run(1)
    assert engine.blocks.in_use == 4
    engine.run()
    first = expected_output(job.prompt, 1)
    for index in (0, 1):
        assert engine.output_of(job, index) == expected_output(job.prompt, 8, index, first)
    engine.assert_clean()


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
    jobs, aborted, sources = [], set(), []

    def let_the_outside_act(chance):
        for source in sources:
            source.is_ready |= rng.random() < chance
            is_open = source.first_block is not None and source.state is not LoadState.DONE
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
            job = Job(tokens, max_tokens, hands_off=rng.random() < 0.2)
            if rng.random() < 0.3:
                job, source = pulled_job(engine, tokens, max_tokens, is_ready=False)
                sources.append(source)
            job.end_ids = frozenset(range(3))
            jobs.append(job)
            engine.add(job)
        if jobs and rng.random() < 0.1:
            aborted.add(job := rng.choice(jobs))
            engine.scheduler.abort(job)
        let_the_outside_act(0.3)
        engine.run(1)
    for _ in range(100):
        let_the_outside_act(1)
        engine.run()

    for job in jobs:
        expected = expected_output(job.prompt, 1 if job.hands_off else job.max_tokens)
        expected = expected[: next((i + 1 for i, t in enumerate(expected) if t < 3), None)]
        output = engine.output_of(job)
        assert output == (expected[: len(output)] if job in aborted else expected)
        assert policy == "MAX_UTILIZATION" or job.stats.num_preemptions == 0
    assert all(sum(sizes) <= budget and len(sizes) <= batch_size for sizes in engine.chunk_sizes())
    engine.assert_clean()


@pytest.mark.parametrize("fate", ["runs", "is aborted", "has no room to grow"])
def test_inherited_blocks_are_used_in_place_or_given_back(fate):
    engine, tokens = FakeEngine(num_blocks=4), prompt(8 if fate == "has no room to grow" else 7)
    engine.add(Job(tokens, 3, hands_off=True), Job(prompt(8, 200), 3, hands_off=True))
    engine.run()
    ours, other = (output.leased_blocks for output in engine.outputs)
    heir = Job(tokens, 2, given_token_ids=expected_output(tokens, 1), inherited_blocks=ours)
    engine.add(heir)
    if fate == "is aborted":
        engine.scheduler.abort(heir)
    engine.run()
    assert engine.blocks.leased == 2
    engine.scheduler.cache.end_lease(other)
    engine.run()
    if fate != "is aborted":
        assert engine.output_of(heir) == expected_output(tokens, 2)
    if fate == "runs":
        assert heir.stats.num_recomputed_prompt_tokens == 0
    engine.assert_clean()
