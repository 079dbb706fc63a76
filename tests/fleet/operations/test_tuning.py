"""Iteration stats, load, live settings and profiles, on real processes."""

import itertools

import grpc
import pytest
from fleets import answer, concurrently, make_request, wait_until
from profiles import steps_in
from tiny import random_prompt

from splitserve.client import RequestError
from splitserve.core.config.live_settings import to_struct
from splitserve.core.protocol.watch_calls import MAX_KEPT_STEPS
from splitserve.v1.admin_pb2_grpc import AdminStub
from splitserve.v1.stats_pb2 import RequestStage, WatchIterationStatsRequest
from splitserve.v1.tuning_pb2 import GetInternalStateRequest, SetInternalStateRequest
from splitserve.v1.worker_pb2 import WatchLoadRequest
from splitserve.v1.worker_pb2_grpc import WorkerStub

LOCAL = "conditional_disagg_config.max_local_prefill_length"


def admin(fleet, name, **body):
    status, reply = fleet.http(f"/admin/{name}", body)
    assert status == (200 if reply.get("ok") else 502), reply
    return reply


def settings_of(fleet):
    state = admin(fleet, "get_internal_state")
    return [each["settings"] for each in (state["router"], *state["workers"])]


@pytest.fixture
def change(tiny_fleet):
    before = settings_of(tiny_fleet)
    yield lambda settings, **body: admin(
        tiny_fleet, "set_internal_state", settings=settings, **body
    )
    admin(tiny_fleet, "set_internal_state", settings=before[0] | before[1])
    assert settings_of(tiny_fleet) == before
    tiny_fleet.wait_until_clean()


def latest_steps(fleet, worker_id, count):
    status, steps = fleet.http(f"/iteration_stats?worker={worker_id}&num_latest={count}")
    assert status == 200, steps
    return steps


def test_a_watch_follows_a_request_through_both_workers_by_its_own_id(tiny_fleet):
    watch = WatchIterationStatsRequest(num_latest=0, request_stats=True)
    stream = tiny_fleet.inference.WatchIterationStats(watch, timeout=60)
    stages = {next(stream).worker_id: {} for _ in range(2)}  # the watch is in place
    request = make_request(random_prompt(600, 801), 4, client_id=7)
    (response,) = tiny_fleet.inference.Generate(request)
    metrics = response.result.perf_metrics
    while len(stages[metrics.context_server]) < 2 or len(stages[metrics.generation_server]) < 3:
        for step in (update := next(stream)).iterations:
            (entry,) = step.request_stats
            assert (entry.id, entry.client_id) == (response.request_id, 7)
            stage = RequestStage.Name(entry.stage).removeprefix("REQUEST_STAGE_")
            stages[update.worker_id][step.iter] = stage
    stream.cancel()
    context, generation = stages[metrics.context_server], stages[metrics.generation_server]
    assert list(context.values()) == ["CONTEXT_IN_PROGRESS", "CONTEXT_COMPLETE"]
    assert list(generation.values()) == ["GENERATION_IN_PROGRESS"] * 2 + ["GENERATION_COMPLETE"]
    assert (metrics.first_iter, metrics.last_iter) == (min(context), max(generation))
    assert response.result.decoding_iter == 4

    def lists_none():
        tiny_fleet.generate(request)
        return not latest_steps(tiny_fleet, metrics.generation_server, 1)[0]["request_stats"]

    wait_until(lists_none)


def test_the_route_and_the_client_have_the_same_steps(tiny_fleet):
    tiny_fleet.generate(make_request(random_prompt(20, 802), 3))
    context, generation = steps = tiny_fleet.http("/iteration_stats?num_latest=1")[1]
    assert context["inflight_batching_stats"]["num_context_requests"] == 1
    assert generation["inflight_batching_stats"]["num_gen_requests"] == 1
    same = tiny_fleet.client.iteration_stats(num_latest=1, once=True)
    assert sorted(same, key=lambda step: step["worker"]) == steps
    name, last = generation["worker"], generation["iter"]
    with tiny_fleet.client.iteration_stats(name, after={name: last}) as stream:
        tiny_fleet.generate(make_request(random_prompt(20, 802), 3))
        assert [step["iter"] for step in itertools.islice(stream, 2)] == [last + 1, last + 2]
    for query, status in (("num_latest=1025", 400), ("num_latest=x", 400), ("x=1", 400)):
        assert tiny_fleet.http(f"/iteration_stats?{query}")[0] == status
    assert tiny_fleet.http("/iteration_stats?worker=nobody")[0] == 404


def test_a_reader_that_is_behind_is_told_how_many_steps_it_missed(oracle):
    first = oracle.generate(make_request([1, 2], MAX_KEPT_STEPS + 10)).perf_metrics.first_iter
    steps = list(oracle.client.iteration_stats(after={oracle.info.id: first - 1}, once=True))
    assert [step["num_missed"] for step in steps] == [10] + [0] * (MAX_KEPT_STEPS - 1)
    assert [step["iter"] - first for step in steps] == list(range(10, MAX_KEPT_STEPS + 10))
    with pytest.raises(RequestError, match="whose last step is"):
        next(oracle.client.iteration_stats(after={oracle.info.id: 1 << 60}))


def test_the_load_comes_at_once_and_then_as_it_changes(oracle):
    stub = WorkerStub(oracle.channel)
    loads = stub.WatchLoad(WatchLoadRequest(interval_ms=10), timeout=60)
    before = next(loads)
    assert before == oracle.load
    oracle.generate(make_request([1, 2, 3], 2))
    after = next(load for load in loads if not load.num_running + load.num_waiting)
    loads.cancel()
    assert after.num_computed_prompt_tokens == before.num_computed_prompt_tokens + 3
    with pytest.raises(grpc.RpcError, match="interval_ms is 0"):
        next(stub.WatchLoad(WatchLoadRequest(interval_ms=0)))


def test_live_limits_bind_the_steps_and_change_no_answer(tiny_fleet, oracle, change):
    dynamic = {"enable_batch_size_tuning": True, "enable_max_num_tokens_tuning": True}
    scheduler = {"context_chunking_policy": "EQUAL_PROGRESS", "dynamic_batch_config": dynamic}
    limits = {"max_batch_size": 2, "max_num_tokens": 24}
    others = {"enable_iter_req_stats": True, "schedule_style": "generation_first"}
    reply = change(limits | others | {"scheduler_config": scheduler})
    assert [worker["in_force"] for worker in reply["workers"]] == [limits] * 2
    requests = [make_request(random_prompt(70, 810 + i), 12) for i in range(5)]
    expected = [answer(oracle.generate(request)) for request in requests]
    assert list(map(answer, concurrently(tiny_fleet.generate, requests))) == expected
    context, generation = (latest_steps(tiny_fleet, w["id"], 15) for w in reply["workers"])
    assert max(step["inflight_batching_stats"]["num_ctx_tokens"] for step in context) == 24
    assert max(step["num_active_requests"] for step in generation) <= 2
    assert min(step["max_num_tokens_runtime"] for step in generation) < 24
    assert all(step["request_stats"] for step in context + generation)


def test_a_routers_settings_take_effect_at_once(tiny_fleet, change):
    def transport(prompt):
        return tiny_fleet.generate(make_request(prompt, 2)).perf_metrics.transport

    prompt = random_prompt(200, 820)
    assert transport(prompt) != "local"
    admin(tiny_fleet, "set_internal_state", server_args={LOCAL: 40})
    wait_until(lambda: transport(prompt) == "local")  # once it has learnt the decoder's cache
    assert transport(random_prompt(200, 821)) != "local"
    change({LOCAL: 0, "request_timeout_s": 0.01})
    reply = tiny_fleet.generate(make_request([1, 2], 4000))
    assert len(reply.output_token_ids) < 4000

    change({"request_timeout_s": None, "max_queued_requests": 0, "max_batch_size": 1})
    tiny_fleet.wait_until_clean()
    running = tiny_fleet.inference.Generate(make_request([1, 2], 4000, streaming=True))
    next(running)
    status, refusal = tiny_fleet.http("/v1/completions", {"prompt": [1, 2]})
    running.cancel()
    assert status == 429
    assert "max_queued_requests (0)" in refusal["error"]["message"]


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ({"dtype": "float32"}, "'dtype', which is no live setting here. Those are max_queued_"),
        ({"scheduler_config": {"oops": 1}}, "'scheduler_config.oops'"),
        ({"max_num_tokens": 513}, "started with 512"),
        ({"max_num_tokens": 1.5}, "max_num_tokens cannot be 1.5"),
        ({"schedule_style": "fast"}, "schedule_style cannot be 'fast'"),
    ],
)
def test_one_bad_value_stops_the_whole_change(tiny_fleet, bad, words):
    before, good = settings_of(tiny_fleet), {"max_retries": 9, "max_batch_size": 3}
    status, reply = tiny_fleet.http("/admin/set_internal_state", {"settings": good | bad})
    assert status == 400
    assert words in reply["error"]["message"]
    assert admin(tiny_fleet, "set_internal_state", settings=good, check_only=True)["ok"]
    assert settings_of(tiny_fleet) == before


def test_one_worker_can_be_changed_alone(tiny_fleet, oracle, change):
    name = tiny_fleet.workers("context")[0]["id"]
    assert change({"max_batch_size": 5}, worker=name)["router"] is None
    assert [each["max_batch_size"] for each in settings_of(tiny_fleet)[1:]] == [5, 256]
    body = {"worker": name, "settings": {"max_retries": 1}}
    assert tiny_fleet.http("/admin/set_internal_state", body)[0] == 400
    stub = AdminStub(oracle.channel)
    (outcome,) = stub.GetInternalState(GetInternalStateRequest()).workers
    assert outcome.internal_state["limits"]["max_batch_size"] == 256
    with pytest.raises(grpc.RpcError, match="Those are max_batch_size"):
        stub.SetInternalState(SetInternalStateRequest(settings=to_struct(body["settings"])))


def test_each_worker_writes_the_phase_that_it_runs(tiny_fleet, oracle):
    request = make_request(random_prompt(30, 830), 6)
    options = {"output_dir": "a/b", "num_steps": 3, "profile_by_stage": True, "with_stack": True}
    started = admin(tiny_fleet, "start_profile", **options)
    assert "running already" in admin(tiny_fleet, "start_profile")["workers"][0]["error"]
    result = tiny_fleet.generate(request)
    stopped = admin(tiny_fleet, "stop_profile")
    assert started["ok"]
    assert stopped["ok"]
    assert answer(result) == answer(oracle.generate(request))
    (prefill,), (decode,) = (worker["files"] for worker in stopped["workers"])
    assert [prefill, decode] == [w["files"][i] for i, w in enumerate(started["workers"])]
    assert "/splitserve-output/a/b/" in prefill
    metrics = result.perf_metrics
    assert steps_in(prefill) == [metrics.first_iter]
    assert steps_in(decode) == [metrics.last_iter - back for back in (4, 3, 2)]


def test_a_bad_profile_is_refused_by_name(tiny_fleet, tmp_path):
    for body in ({"output_dir": "../x"}, {"num_steps": 0}, {"activities": ["TPU"]}, {"steps": 1}):
        status, reply = tiny_fleet.http("/admin/start_profile", body)
        assert (status, [reply["error"]["param"]]) == (400, list(body))
    for body in ({"output_dir": str(tmp_path / "x")}, {"activities": ["GPU"]}):
        workers = admin(tiny_fleet, "start_profile", **body)["workers"]
        assert all(worker["error"].startswith(*body) for worker in workers)
    assert not list(tmp_path.iterdir())
