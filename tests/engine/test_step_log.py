import logging

import pytest
from engines import new_request
from fake_model import BLOCK, FakeEngine, pulled_request

from splitserve.core.protocol.watch_calls import MAX_KEPT_STEPS, describe_steps
from splitserve.engine.stats import request_stages, step_log
from splitserve.engine.stats.step_log import StepLog, take_steps
from splitserve.engine.types.kv_connector import KvConnector
from splitserve.engine.types.request import BeamParams
from splitserve.v1.stats_pb2 import WatchIterationStatsResponse


def logged(engine, *states, log=None):
    """As the engine's thread does it."""
    scheduler = engine.scheduler
    log = log or StepLog(BLOCK, scheduler.is_static)
    engine.add(*states)
    while engine.step():
        outputs, load = scheduler.take_outputs(), scheduler.load()
        log.extend(take_steps(engine.finished, scheduler, outputs, load, lists_requests=True))
    return log


def steps_of(engine, *states):
    steps = logged(engine, *states).after(0)
    return list(describe_steps(WatchIterationStatsResponse(iterations=steps)))


def request_of(request_id, prompt_len, max_tokens, **fields):
    prompt = list(range(100 * request_id, 100 * request_id + prompt_len))
    return new_request(prompt, max_tokens, request_id=request_id, **fields)


def column(steps, *names, section=None):
    return [tuple((step[section] if section else step)[name] for name in names) for step in steps]


def history(steps, request_id, *names):
    return column([r for s in steps for r in s["request_stats"] if r["id"] == request_id], *names)


@pytest.mark.parametrize("overlaps", [False, True])
def test_each_step_tells_its_make_up_and_each_request_its_stage(overlaps):
    states = request_of(1, 14, 2), request_of(2, 16, 1, client_id=0)
    steps = steps_of(FakeEngine("max_num_tokens=10", overlaps=overlaps), *states)
    batch = ("num_context_requests", "num_ctx_tokens", "num_gen_requests")
    expected = [(1, 10, 0), (2, 10, 0), (1, 9, 1), (1, 1, 0)]
    assert column(steps, *batch, section="inflight_batching_stats") == expected
    counts = ("iter", "num_new_active_requests", "num_completed_requests")
    assert column(steps, *counts) == [(1, 1, 0), (2, 1, 0), (3, 0, 1), (4, 0, 1)]
    assert history(steps, 1, "stage", "context_prefill_position", "num_generated_tokens") == [
        ("context_in_progress", 10, 0),
        ("generation_in_progress", 14, 1),
        ("generation_complete", 14, 2),
    ]
    assert history(steps, 2, "scheduled", "client_id") == [(False, 0)] + [(True, 0)] * 3
    assert [(s.stats.first_iter, s.stats.last_iter) for s in states] == [(1, 3), (2, 4)]
    assert all(step["iter_latency_ms"] > 0 for step in steps)


def test_a_preempted_request_is_paused_and_computes_again_as_context():
    engine = FakeEngine("kv_cache_config.enable_block_reuse=false", num_blocks=3)
    steps = steps_of(engine, request_of(1, 4, 4), request_of(2, 4, 3))
    batch = column(
        steps, "num_paused_requests", "num_ctx_tokens", section="inflight_batching_stats"
    )
    assert batch == [(0, 8), (1, 0), (0, 0), (0, 0), (0, 5), (0, 0)]
    assert history(steps, 2, "stage", "paused")[1:4] == [("queued", True)] * 3
    assert steps[1]["kv_cache_stats"]["used_num_blocks"] == 2


def test_a_static_batch_counts_the_places_that_have_fallen_empty():
    static = "scheduler_config.capacity_scheduler_policy=STATIC_BATCH"
    states = request_of(1, 3, 1), request_of(2, 3, 3), request_of(3, 3, 1)
    steps = steps_of(FakeEngine(static, "max_batch_size=2"), *states)
    batch = column(steps, "num_gen_tokens", "empty_gen_slots", section="static_batching_stats")
    assert batch == [(0, 0), (1, 1), (1, 1), (0, 0)]
    assert steps[0]["inflight_batching_stats"] is None


def test_pulls_hand_offs_and_beams_have_their_stages():
    engine = FakeEngine()
    pulled, _ = pulled_request(engine, list(range(100, 108)), 2, request_id=1)
    beams = request_of(3, 4, 3, beams=BeamParams([2], 2))
    steps = steps_of(
        engine, pulled, request_of(2, 4, 2, connector=KvConnector(hands_off=True)), beams
    )
    assert history(steps, 1, "stage") == [("kv_transfer_in_progress",)] * 3
    assert history(steps, 2, "stage") == [("context_complete",)]
    assert history(steps, 3, "stage", "num_generated_tokens", "paused") == [
        ("generation_in_progress", 1, False),
        ("generation_in_progress", 2, False),
        ("generation_complete", 3, False),
    ]
    assert steps[0]["kv_cache_stats"]["leased_num_blocks"] == 1


def test_the_hit_rate_is_of_prompt_blocks():
    engine = FakeEngine()
    logged(engine, request_of(1, 8, 1))
    (pool,) = [step["kv_cache_stats"] for step in steps_of(engine, request_of(1, 12, 1))]
    assert (pool["reused_blocks"], pool["missed_blocks"], pool["cache_hit_rate"]) == (2, 3, 0.4)


def test_it_keeps_only_so_many_steps_and_requests(monkeypatch):
    log = logged(FakeEngine("max_batch_size=1"), *(request_of(i, 1, 22) for i in range(50)))
    assert log.after(0)[0].iter == 1100 - MAX_KEPT_STEPS + 1
    assert [step.iter for step in log.after(1098)] == [1099, 1100]
    monkeypatch.setattr(request_stages, "_MOST_LISTED", 3)
    monkeypatch.setattr(step_log, "_MOST_KEPT_REQUESTS", 7)
    log = logged(FakeEngine(), *(request_of(i, 1, 4) for i in range(5)))
    kept = [(s.iter, len(s.request_stats), s.num_unlisted_requests) for s in log.after(0)]
    assert kept == [(3, 3, 2), (4, 3, 2)]


def test_print_iter_log_has_a_line_for_each_step(caplog):
    caplog.set_level(logging.INFO)
    log = StepLog(BLOCK, False)
    log.prints = True
    logged(FakeEngine(), request_of(1, 5, 2), log=log)
    first, second = caplog.messages
    assert "5 context and 0 generation tokens. 1 running, 0 waiting, 2 of 100 blocks" in first
    assert second.startswith("Step 2 took")
