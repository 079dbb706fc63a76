"""A router in front of several workers, which come and go."""

import contextlib
import json
from collections import Counter

import openai
import pytest
import tiny
from fleets import (
    HOST,
    TRANSPORT,
    Router,
    Worker,
    answer,
    concurrently,
    make_request,
    run_command,
    wait_until,
)
from grpc_health.v1 import health_pb2, health_pb2_grpc
from ports import free_port

from splitserve.v1 import inference_pb2 as pb


@pytest.fixture(scope="module")
def workers(tiny_model):
    """Each decodes two sequences at most."""
    with contextlib.ExitStack() as stack:
        workers = [
            stack.enter_context(Worker("mixed", tiny_model, "max_batch_size=2")) for _ in range(4)
        ]
        yield [worker.ready() for worker in workers]


def route(context, generation, *flags):
    addresses = [("--context", w.address) for w in context] + [
        ("--generation", w.address) for w in generation
    ]
    return Router(
        "router",
        *(word for pair in addresses for word in pair),
        "--set=freeze_timeout_s=60",
        *flags,
    )


def servers_of(result):
    return result.perf_metrics.context_server, result.perf_metrics.generation_server


def test_round_robin_takes_turns_in_both_fleets(workers, oracle, tmp_path):
    config = {
        f"{role}_servers": {"urls": [w.address for w in fleet], "router": {"type": "round_robin"}}
        for role, fleet in (("context", workers[:2]), ("generation", workers[2:]))
    }
    (tmp_path / "fleet.yaml").write_text(json.dumps(config))
    request = make_request(tiny.random_prompt(50, seed=0), 5)
    with Router("router", "-c", tmp_path / "fleet.yaml") as router:
        router.ready()
        results = [router.generate(request) for _ in range(6)]
        table = run_command("status", "--url", router.url)
    ids = [worker.info.id for worker in workers]
    assert list(map(servers_of, results)) == [(ids[0], ids[2]), (ids[1], ids[3])] * 3
    assert all(answer(result) == answer(oracle.generate(request)) for result in results)
    assert table.returncode == 0
    assert [line.split()[:4] for line in table.stdout.splitlines()[1:5]] == [
        [worker.info.id, "context" if index < 2 else "generation", worker.address, "ready"]
        for index, worker in enumerate(workers)
    ]


def test_load_balancing_avoids_a_worker_that_someone_else_keeps_busy(workers):
    busy, idle = workers[2:]
    with route(workers[:1], [busy, idle]) as router:
        router.ready()
        call = busy.inference.Generate(make_request([1], 4000))
        wait_until(lambda: router.workers("generation")[0]["num_running"] == 1)
        with busy.frozen():  # so that it stays busy
            chosen = Counter(
                servers_of(router.generate(make_request([1, 2], 3)))[1] for _ in range(4)
            )
        call.cancel()
        router.wait_until_clean()
    assert chosen == {idle.info.id: 4}


def test_prompts_are_not_computed_until_a_generation_server_has_free_blocks(workers, oracle):
    context, generation = workers[:2]
    requests = [make_request(tiny.random_prompt(64, 10 + seed), 30) for seed in range(8)]
    with route([context], [generation]) as router:
        router.ready()
        num_computed = context.load.num_computed_prompt_tokens
        with generation.frozen():
            calls = [
                router.inference.Generate(request, wait_for_ready=True) for request in requests
            ]
            wait_until(lambda: context.load.blocks.leased == 4)
            hung_up = router.inference.Generate(requests[0])
            assert hung_up.initial_metadata()
            hung_up.cancel()
            late = router.generate(make_request([1], 30, allotted_time_ms=500))
            assert (late.finish_reason, late.output_token_ids) == (pb.TIMED_OUT, [])  # in the queue
            assert context.load.num_computed_prompt_tokens - num_computed == 2 * 64
        results = [response.result for call in calls for response in call]
        router.wait_until_clean()
    assert list(map(answer, results)) == [answer(oracle.generate(request)) for request in requests]
    assert {result.perf_metrics.transport for result in results} == {TRANSPORT}


def test_mixed_servers_share_the_work_with_a_split_fleet(workers):
    with route(workers[:1], workers[1:2], "--mixed", workers[2].address) as router:
        results = concurrently(router.ready().generate, [make_request([1, 2, 3], 50)] * 8)
    assert {result.perf_metrics.transport for result in results} == {TRANSPORT, "local"}
    assert len({str(answer(result)) for result in results}) == 1


def test_a_router_outlives_its_worker_and_takes_back_only_the_same_model(tiny_model, tmp_path):
    port, body = free_port(HOST), {"prompt": "a", "max_tokens": 4000, "ignore_eos": True}
    with Router("router", "--mixed", f"{HOST}:{port}") as router:

        def assert_health(is_ready):
            check = health_pb2_grpc.HealthStub(router.channel).Check
            states = health_pb2.HealthCheckResponse
            expected = states.SERVING if is_ready else states.NOT_SERVING
            wait_until(
                lambda: (
                    check(health_pb2.HealthCheckRequest(), wait_for_ready=True).status == expected
                )
            )
            assert router.http("/cluster_info")[1]["is_ready"] == is_ready
            assert router.http("/health")[0] == (200 if is_ready else 503)
            assert router.http("/v1/completions", {"prompt": "a"})[0] == (200 if is_ready else 503)

        assert_health(False)
        with Worker("generation", tiny_model, port=port) as worker:
            worker.ready()
            assert_health(True)
            stream = router.openai.completions.create(
                model="", prompt="", stream=True, extra_body=body
            )
            next(stream)
            worker.process.kill()
            with pytest.raises(openai.APIError, match=r"No mixed server is ready"):
                list(stream)
            assert_health(False)
            assert run_command("status", "--url", router.url).returncode == 1

        other = tiny.write_model(tmp_path, num_hidden_layers=1)
        with Worker("generation", other, "dtype=bfloat16", port=port) as worker:
            worker.ready()
            wait_until(lambda: "different models" in router.workers()[0]["problem"])
            assert_health(False)
        with Worker("generation", tiny_model, port=port) as worker:
            worker.ready()
            assert_health(True)
        assert router.log.count("different models") == 1
