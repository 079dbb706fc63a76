"""The real scheduler and router on a virtual clock."""

import itertools
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up_costs import COSTS, PULL_S, STEP_S, TOKEN_S, WORKER, fleets_of

from splitserve.loadtest.load.limits import Slo
from splitserve.loadtest.load.workload import RequestSpec, Workload, synthetic_workload
from splitserve.planner.costs.model import Curve
from splitserve.planner.simulation.run import Goal, simulate


def run(workload, *sets, is_exact=False, **options):
    fleets, router = fleets_of(*sets, **options)
    return simulate(fleets, workload, router, is_exact=is_exact)


def test_one_request_takes_what_its_steps_and_its_pull_cost():
    (record,) = run(synthetic_workload(1, 1000, 4), context=1, generation=1).run.records
    assert record.ttft_s == pytest.approx(2 * STEP_S + 1000 * TOKEN_S)  # two chunks
    decode_s = STEP_S + TOKEN_S
    assert record.gaps_s == pytest.approx([PULL_S + decode_s, decode_s, decode_s])


def test_a_prompt_holds_a_stream_up_only_on_a_mixed_worker():
    first, second = synthetic_workload(2, 400, 50).requests
    workload = Workload((first, RequestSpec(second.prompt, 2, time_s=0.3)))
    mixed, split = (
        run(workload, **f).run.records[0] for f in ({"mixed": 1}, {"context": 1, "generation": 1})
    )
    assert max(mixed.gaps_s) == pytest.approx(STEP_S + 401 * TOKEN_S)
    assert max(split.gaps_s) < 2 * STEP_S


@pytest.mark.parametrize(
    ("style", "num_steps", "num_pulled_late"),
    [("context_first", 2, 1000), ("generation_first", 3, 64)],
)
def test_generation_first_leaves_only_a_short_chunk_to_pull(style, num_steps, num_pulled_late):
    options = {"costs": {"by_pulled_tokens": Curve.line(0, 4e-5)}, "context": 1, "generation": 1}
    found = run(synthetic_workload(1, 1000, 3), f"schedule_style={style}", is_exact=True, **options)
    (record,) = found.run.records
    assert record.ttft_s == pytest.approx(num_steps * STEP_S + 1000 * TOKEN_S)
    decode_s = STEP_S + TOKEN_S
    assert record.gaps_s == pytest.approx([4e-5 * num_pulled_late + decode_s, decode_s], abs=1e-3)


def on_cores(workload, num_cores, *sets, cpu=None, **counts):
    """Workers of one thread, on a machine where a step's speed is in proportion to its cores."""
    layouts = tuple(
        replace(WORKER, num_threads=n, by_tokens=Curve.line(STEP_S / n, TOKEN_S / n))
        for n in (1, 4)
    )
    machine = replace(COSTS, device="cpu", layouts=layouts, num_cores=num_cores, **cpu or {})
    fleets, router = fleets_of(*sets, costs={"num_threads": 1}, **counts)
    return simulate(fleets, workload, router, machine=machine).run.records


@pytest.mark.parametrize(
    ("num_cores", "sets", "speed"), [(3, [], 3), (4, [], 1), (3, ["lend_cores=false"], 1)]
)
def test_a_lone_worker_borrows_every_core_if_up_would_lend_them(num_cores, sets, speed):
    (record,) = on_cores(synthetic_workload(1, 450, 3), num_cores, *sets, context=1, generation=2)
    assert record.ttft_s == pytest.approx(0.1 / speed)
    assert record.gaps_s[1] == pytest.approx((STEP_S + TOKEN_S) / speed)


def test_cores_go_back_and_forth_in_the_middle_of_a_step():
    first, second = synthetic_workload(2, 450, 1).requests  # each is 0.1 s of one core's work
    records = on_cores(Workload((first, replace(second, time_s=0.02))), 2, mixed=2)
    ends_s = [record.token_times_s[0] for record in records]
    assert ends_s == pytest.approx([0.02 + 0.06, 0.08 + 0.04 / 2])


@pytest.mark.parametrize(("num_cores", "end_s"), [(1, 0.1 + 0.001 + 0.004), (2, 0.1)])
def test_the_router_holds_up_steps_only_if_it_has_no_core(num_cores, end_s):
    first, second = synthetic_workload(2, 450, 1).requests
    cpu = {"phase_cpu_s": 0.004, "router_cpu": Curve.line(0.001, 0)}
    records = on_cores(Workload((first, replace(second, time_s=0.02))), num_cores, cpu=cpu, mixed=1)
    assert records[0].token_times_s == pytest.approx([end_s])


def test_only_a_pull_beside_steps_waits_for_a_core():
    first, second = synthetic_workload(2, 10, 100).requests
    workload, cpu = Workload((first, replace(second, time_s=0.2))), {"pull_delays_s": (0.1,)}
    alone, beside = on_cores(workload, 2, cpu=cpu, context=1, generation=1)
    assert alone.gaps_s[0] < 0.02
    assert 0.1 < beside.gaps_s[0] < 0.13


def test_prefix_hits_follow_the_routing_policy():
    workload = synthetic_workload(60, 1100, 2, prefix_length=1024, num_prefixes=6).at_rate(2)

    def num_misses(policy):
        records = run(workload, f"router.type={policy}", context=3, generation=1).run.records
        return sum(record.cached_tokens < 1024 for record in records)

    assert num_misses("kv_cache_aware") == 6
    assert num_misses("round_robin") > 12


@pytest.mark.parametrize(("sets", "size"), [((), 5), (("kv_cache_config.max_states=4",), 3)])
def test_a_hybrids_states_limit_its_batch(sets, size):
    workload = synthetic_workload(20, 10, 30).at_rate(1000)
    ours = run(workload, *sets, costs={"num_states": 6}, mixed=1)
    limited = run(workload, f"max_batch_size={size}", mixed=1)
    assert ours.run.duration_s == limited.run.duration_s


@settings(max_examples=25)
@given(
    seed=st.integers(0, 1000),
    fleet=st.sampled_from([{"mixed": 1}, {"context": 1, "generation": 1}]),
    kv_tokens=st.sampled_from([512, 100_000]),
    batch_size=st.sampled_from([3, 64]),
    rate=st.sampled_from([3, 30]),
    style=st.sampled_from(["context_first", "generation_first"]),
)
def test_coasting_changes_no_tokens_time(seed, fleet, kv_tokens, batch_size, rate, style):
    workload = synthetic_workload(20, (2, 120), (1, 150), seed=seed).at_rate(rate)
    sets = (
        f"max_batch_size={batch_size}",
        "kv_cache_config.enable_block_reuse=false",
        f"schedule_style={style}",
    )
    options = {"chunk": 64, "costs": {"kv_tokens": kv_tokens, "key_s": 1e-6}, **fleet}
    quick, exact = (run(workload, *sets, is_exact=each, **options) for each in (False, True))
    for ours, theirs in zip(quick.run.records, exact.run.records, strict=True):
        assert len(ours.token_times_s) == ours.max_tokens
        assert ours.token_times_s == pytest.approx(theirs.token_times_s)
    assert not any(
        w.scheduler.load().blocks.in_use for w in quick.workers if w.fleet.role != "context"
    )


@pytest.mark.parametrize("num_stages", [1, 2])
def test_all_shortcuts_together_change_latencies_little(num_stages):
    workload = synthetic_workload(100, (500, 2500), (20, 100), prefix_length=400).at_rate(6)
    costs = {"pipeline_parallel_size": num_stages, "kv_tokens": 40_000, "key_s": 1e-7}

    def means(is_exact):
        records = run(workload, is_exact=is_exact, costs=costs, context=2, generation=1).run.records
        return [sum(r.ttft_s for r in records), sum(sum(r.gaps_s) for r in records)]

    assert means(False) == pytest.approx(means(True), rel=0.05)


def test_a_run_that_cannot_be_good_stops_early():
    fleets, router = fleets_of(mixed=1)
    workload = synthetic_workload(200, 1000, 2).at_rate(20)
    found = simulate(fleets, workload, router, Goal(Slo(ttft_ms=500), 0.9))
    assert 20 < sum(record.is_completed for record in found.run.records) < 40


def swing(*shapes, rate):
    phases = [synthetic_workload(300, *lengths, seed=index) for index, lengths in enumerate(shapes)]
    requests = (
        RequestSpec(spec.prompt, spec.max_tokens, 300 * i + spec.time_s)
        for i, p in enumerate(phases)
        for spec in p.requests
    )
    return Workload(tuple(requests)).at_rate(rate)


BALANCE = (
    "auto_balance_config={enable: true, itl_ms: 40}",
    "kv_cache_config.enable_block_reuse=false",
)


def test_the_balancer_follows_a_swing_and_turns_once():
    workload, limits = swing((1800, 10), (20, 700), rate=10), Slo(2000, 40)
    fixed, balanced = (
        run(workload, *sets, context=3, generation=3) for sets in (BALANCE[1:], BALANCE)
    )
    end_s = workload.requests[-1].time_s  # after which loans go back
    changes = (duty for time_s, duty in balanced.role_changes if time_s < end_s)
    duties = [duty for duty, _ in itertools.groupby(changes)]
    assert duties == ["context", "generation"]
    assert limits.share_met(balanced.run) > 0.9 > limits.share_met(fixed.run)


@pytest.mark.parametrize("rate", [2, 9])
def test_under_a_steady_load_the_balancer_comes_to_rest(rate):
    workload = synthetic_workload(900, (500, 1500), (100, 300)).at_rate(rate)
    changes = run(workload, *BALANCE, context=3, generation=3).role_changes
    assert len(changes) <= 2
