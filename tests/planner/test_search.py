"""The best deployment, under costs whose answer can be worked out."""

from dataclasses import replace

import pytest
import yaml
from made_up_costs import COSTS, STEP_S, TOKEN_S, WORKER

from splitserve.core.config.loading import load_settings
from splitserve.loadtest.load.limits import Slo
from splitserve.loadtest.load.workload import synthetic_workload
from splitserve.planner.costs.model import Curve
from splitserve.planner.problem import Problem, SearchResult
from splitserve.planner.report.causes import describe_bottleneck, describe_shortfall
from splitserve.planner.report.files import render_config
from splitserve.planner.report.text import caveats, render_text
from splitserve.planner.search import search

WORKLOAD = synthetic_workload(100, (800, 1200), (110, 130))


def best(num_devices, limits, *sets, costs=COSTS, workload=WORKLOAD, rate=None):
    return search(Problem(workload, limits, num_devices, costs, load_settings(sets=sets), rate))


def test_a_split_wins_when_no_chunk_fits_between_two_tokens():
    result = best(100, Slo(2000, 30))
    context, generation = result.winner.fleets
    assert context.num_workers + generation.num_workers == 100
    most = context.num_workers / (1000 * TOKEN_S)
    assert 0.7 * most < result.winner.goodput < most
    assert result.best(is_split=False).goodput < 0.2 * result.winner.goodput
    assert max(result.splits, key=lambda each: each.goodput) == result.winner
    assert [point.is_good for point in result.load_changes.values()] == [True, True, False]


def test_mixed_wins_when_gaps_may_be_long_and_the_users_chunk_is_kept():
    result = best(2, Slo(2000, 1000), "max_num_tokens=300")
    assert [each.name for each in result.candidates] == ["2M", "1P1D"]
    assert {fleet.settings.max_num_tokens for c in result.candidates for fleet in c.fleets} == {300}
    assert not any(each.is_scaled for each in result.candidates)
    assert describe_bottleneck(result.candidates[1]).startswith("Prefill. The context servers")


def test_a_layout_is_taken_only_for_the_phase_that_needs_it():
    wide = replace(WORKER, tensor_parallel_size=2, by_tokens=Curve.line(STEP_S / 2, 0.7 * TOKEN_S))
    result = best(40, Slo(2000, 10), costs=replace(COSTS, layouts=(WORKER, wide)))
    assert [fleet.costs.tensor_parallel_size for fleet in result.winner.fleets] == [1, 2]


def test_prefix_hits_raise_the_goodput():
    shared = synthetic_workload(100, (800, 1200), (110, 130), prefix_length=768)
    cold, warm = (
        best(1, Slo(2000, 1000), "max_batch_size=64", workload=each) for each in (WORKLOAD, shared)
    )
    assert warm.winner.goodput > 2 * cold.winner.goodput
    assert warm.load_changes[1.0].cached_share == pytest.approx(0.76, abs=0.03)


@pytest.mark.parametrize(
    ("limits", "sets", "words"),
    [
        (Slo(2000, 1000), ["max_batch_size=2"], "max_batch_size on the mixed"),
        (Slo(2000, 1000), ["kv_cache_config.max_tokens=2600"], "KV room"),
        (Slo(50, 1000), [], "--ttft-ms is missed even"),
    ],
)
def test_the_bottleneck_is_named(limits, sets, words):
    result = best(1, limits, "max_num_tokens=2048", *sets)
    assert describe_bottleneck(result.winner).startswith(words)


def test_a_burst_is_lengthened_until_its_rate_lasts():
    burst = synthetic_workload(20, 10, (150, 250))  # which one batch holds, at any rate
    settings = load_settings(sets=["max_batch_size=32", "max_num_tokens=512"])
    result = search(problem := Problem(burst, Slo(2000, 1000), 1, COSTS, settings))
    most = 1 / (210 * TOKEN_S + 200 * STEP_S / 32)
    assert 0.9 * most < result.winner.goodput < 1.04 * most
    assert result.load_changes[1.0].has_settled
    assert result.load_changes[1.0].num_requests > 100
    assert result.load_changes[1.3].unserved_share == pytest.approx(0.2, abs=0.07)
    rows = [row for row in render_text(problem, result, "", ()).splitlines() if "% at first" in row]
    assert [row.split()[0] for row in rows] == ["+30%"]


@pytest.mark.parametrize(("late_s", "is_noted"), [(0.001, False), (0.02, True)])
def test_costs_from_a_busy_machine_get_a_note(late_s, is_noted):
    costs = replace(COSTS, layouts=(replace(WORKER, jitters_s=(0, 0, late_s)),))
    notes = caveats(Problem(WORKLOAD, Slo(), 1, costs, load_settings()), SearchResult((), (), {}))
    assert ["the machine was busy" in note for note in notes] == [True] * is_noted


SHORT = synthetic_workload(40, 100, 20)
FEW_CHOICES = ("max_num_tokens=512", "max_batch_size=8")


def test_a_loser_says_which_limit_it_misses_and_a_slow_hand_off_hardly_counts_for_tpot():
    costs = replace(COSTS, layouts=(replace(WORKER, by_pulled_tokens=Curve.line(0.12, 0)),))
    result = best(2, Slo(2000, 100), *FEW_CHOICES, costs=costs, workload=SHORT)
    mixed, split = result.candidates
    assert (mixed.shortfall, split.goodput, list(split.shortfall.misses)) == (None, 0, ["itl_ms"])
    words = "100% miss --itl-ms 100: the p90 is 130 ms, which is 30.2 over. For 100% of those"
    assert words in describe_shortfall(split)
    gaps = split.shortfall.misses["itl_ms"]
    misses = {"ttft_ms": gaps, "itl_ms": gaps._replace(share_missed=0.02)}
    late = replace(split, shortfall=replace(split.shortfall, misses=misses))
    assert "hand-off" not in describe_shortfall(late)
    _, split = best(2, Slo(2000, tpot_ms=17), *FEW_CHOICES, costs=costs, workload=SHORT).candidates
    assert split.goodput > 0
    assert split.shortfall.misses["tpot_ms"].p90_ms > 17


@pytest.mark.parametrize("rate", [50, 1000])
def test_a_rate_gets_the_fewest_devices_that_serve_it(rate):
    result = best(100_000, Slo(300, 100), *FEW_CHOICES, workload=SHORT, rate=rate)
    count = result.winner.num_devices
    assert result.winner.goodput >= rate == result.load_changes[1.0].rate
    assert count >= 0.98 * rate * (119 * TOKEN_S + 20 * STEP_S / 8)
    assert best(count - 1, Slo(300, 100), *FEW_CHOICES, workload=SHORT).winner.goodput < rate
    assert any(describe_shortfall(c) for c in result.candidates if c.num_devices == count - 1)


TINY = synthetic_workload(20, 10, 8)
ON_CPU = replace(COSTS, device="cpu", layouts=(replace(WORKER, num_threads=1),))


@pytest.mark.parametrize(
    ("limits", "sets", "mixed", "generation"),
    [
        (Slo(2000, 25), [], 0, 0),  # a plain step takes 10.2 ms, and one with drafts up to 33.7
        (Slo(2000, 40), [], 16, 0),  # a hand-off then waits for that, a pull and a plain step
        (Slo(2000, 50), [], 16, 16),
        (Slo(2000, tpot_ms=25), [], 16, 16),
        (Slo(2000, 25), ["speculative_config.max_draft_len=2"], 2, 2),
    ],
)
def test_the_default_drafts_are_turned_off_where_they_would_miss_the_gap_limit(
    limits, sets, mixed, generation
):
    settings = load_settings(sets=["max_num_tokens=32", "max_batch_size=4", *sets])
    problem = Problem(TINY, limits, 2, ON_CPU, settings)
    result = search(problem)
    for is_split, role, expected in ((False, "mixed", mixed), (True, "generation", generation)):
        config = yaml.safe_load(render_config(won := result.best(is_split), settings, "m"))
        worker = load_settings(flags=config).workers[role]
        assert worker.speculative_config.max_draft_len == expected
        notes = " ".join(caveats(problem, replace(result, candidates=(won,))))
        assert ("with drafts off" in notes) == (not expected)
        assert ("Drafts are not simulated" in notes) == bool(expected)


def test_a_fleet_larger_than_the_measured_machine_does_not_share_its_cores():
    def step_ms(num_devices):
        costs = replace(ON_CPU, num_cores=2, router_cpu=Curve.line(2 * STEP_S, 0))
        sets = ("max_num_tokens=32", "max_batch_size=1")
        result = best(num_devices, Slo(200, 1000), *sets, costs=costs, workload=TINY)
        return round(result.load_changes[0.7].p90_tpot_ms)

    assert (step_ms(2), step_ms(40)) == (30, 10)  # with the router's 20 ms, and without
