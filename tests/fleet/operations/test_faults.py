"""One context server and two generation servers, which die, freeze and drain under requests."""

import contextlib
import itertools
import random
import signal
import time

import grpc
import pytest
from fleets import (
    HOST,
    TRANSPORT,
    Router,
    Worker,
    answer,
    concurrently,
    context_only,
    generation_only,
    wait_until,
)
from fleets import make_request as plain_request
from grpc_health.v1 import health_pb2, health_pb2_grpc
from ports import free_port
from tiny import random_prompt

from splitserve.client.options import make_request
from splitserve.core.protocol.results import join_sequences
from splitserve.v1 import inference_pb2 as pb

FREEZE = "freeze_timeout_s=2"
ROLES = {"context": "context", "a": "generation", "b": "generation"}
SEEDED = {"temperature": 1.2, "seed": 7}
FEATURES = [
    {},
    SEEDED | {"top_p": 0.9, "top_p_decay": 0.98, "logprobs": 3, "prompt_logprobs": 1},
    SEEDED | {"repetition_penalty": 1.5, "frequency_penalty": 1, "no_repeat_ngram_size": 2},
    SEEDED | {"regex": "([a-z]{2}=[0-9],){99}", "ignore_eos": False},
    SEEDED | {"n": 3, "presence_penalty": 1},
    SEEDED | {"n": 2, "regex": "[a-f]+", "min_tokens": 100, "ignore_eos": False},
    {"beam_width": 2},
]


class Rig:
    def __init__(self, stack, model, env, hang_file):
        self._stack, self._model, self._env, self.hang_file = stack, model, env, hang_file
        self._ports = {name: free_port(HOST) for name in ROLES}
        self.workers = {name: self._start(name) for name in ROLES}
        self.router = stack.enter_context(self.new_router())

    def new_router(self, *sets, flags=()):
        fleets = [f"--{role}={HOST}:{self._ports[name]}" for name, role in ROLES.items()]
        return Router("router", *fleets, *flags, *(f"--set={pair}" for pair in (FREEZE, *sets)))

    def revive(self):
        for name, worker in self.workers.items():
            if worker.process.poll() is not None:
                self.workers[name] = self._start(name)
        for worker in self.workers.values():
            worker.ready()
        self.router.ready().wait_until_clean()

    def kill(self, name):
        self.workers[name].process.kill()
        self.workers[name].process.wait()

    def entry(self, name):
        return self.router.workers()[list(ROLES).index(name)]

    def admin(self, call, name, router=None, **body):
        body["worker"] = self.workers[name].address
        status, reply = (router or self.router).http(f"/admin/{call}", body)
        assert (status, reply["ok"]) == (200, True), reply
        return reply["workers"]

    def _start(self, name):
        env = self._env | ({"HANG_WHILE": str(self.hang_file)} if name == "a" else {})
        worker = Worker(ROLES[name], self._model, FREEZE, env=env, port=self._ports[name])
        return self._stack.enter_context(worker)


@pytest.fixture(scope="module")
def shared_rig(tiny_model, with_plugins, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Rig(stack, tiny_model, with_plugins, tmp_path_factory.mktemp("rig") / "hang")


@pytest.fixture
def rig(shared_rig):
    shared_rig.revive()
    yield shared_rig
    for worker in shared_rig.workers.values():
        if worker.process.poll() is None:
            worker.wait_until_clean()


def request_with(prompt_seed=0, processor="unhurried", **options):
    usual = {"max_tokens": 100, "ignore_eos": True, "streaming": True}
    usual |= {"return_log_probs": True, "return_perf_metrics": True}
    usual["logits_post_processor_name"] = processor
    return make_request(random_prompt(70, prompt_seed), usual | options)


class Stream:
    def __init__(self, server, request):
        self.request = request
        self.call = server.inference.Generate(request, wait_for_ready=True, timeout=120)
        self.results = []

    def read(self, num_results=None):
        self.results += [response.result for response in itertools.islice(self.call, num_results)]
        return self

    def assert_right(self, oracle):
        """Returns its metrics."""
        self.read()
        for index in {result.sequence_index for result in self.results}:
            own = [result for result in self.results if result.sequence_index == index]
            lengths = [len(result.output_token_ids) for result in own[:-1]]
            assert [r.output_offset for r in own] == [*itertools.accumulate(lengths, initial=0)]
        metrics = pb.PerfMetrics()
        metrics.CopyFrom(self.results[-1].perf_metrics)
        calm = pb.Request()
        calm.CopyFrom(self.request)
        calm.ClearField("logits_post_processor_name")
        assert comparable(self.results) == comparable(oracle.results(calm))
        return metrics


def comparable(results):
    sequences = join_sequences(results)
    for sequence, name in itertools.product(sequences, ("text", "perf_metrics", "cached_tokens")):
        sequence.ClearField(name)
    return sequences


def streams_on_a(rig, requests, router=None):
    """Each that is not a beam search has had some tokens from there."""
    rig.admin("drain", "b")
    streams = [Stream(router or rig.router, request) for request in requests]
    for stream in streams:
        stream.read(0 if stream.request.sampling_config.beam_width else 4)
    rig.admin("resume", "b")
    return streams


def is_serving(server):
    reply = health_pb2_grpc.HealthStub(server.channel).Check(health_pb2.HealthCheckRequest())
    return reply.status == health_pb2.HealthCheckResponse.SERVING


@pytest.mark.parametrize("fault", ["freeze", "drain", "kill", "SIGTERM"])
def test_streams_move_and_no_token_is_lost_repeated_or_changed(rig, oracle, fault):
    a, b, context = (rig.workers[name] for name in ("a", "b", "context"))
    streams = streams_on_a(rig, [request_with(i, **each) for i, each in enumerate(FEATURES)])
    with a.frozen() if fault == "freeze" else contextlib.nullcontext():
        if fault == "drain":
            assert [outcome["state"] for outcome in rig.admin("drain", "a")] == ["draining"]
        elif fault != "freeze":
            a.process.send_signal(signal.SIGKILL if fault == "kill" else signal.SIGTERM)
        *moved, beams = [stream.assert_right(oracle) for stream in streams]
    for metrics in moved:
        assert (metrics.migrations, metrics.transport) == (1, "recompute")
        assert (metrics.context_server, metrics.generation_server) == (context.info.id, b.info.id)
    assert beams.migrations == (fault in ("freeze", "kill"))  # a drain lets a search finish
    if fault == "drain":
        assert (rig.entry("a")["state"], is_serving(a)) == ("draining", False)
        with pytest.raises(grpc.RpcError, match="is draining"):
            a.generate(plain_request([1], 1))
        rig.admin("resume", "a")
    elif fault != "freeze":
        assert a.process.wait(20) == (0 if fault == "SIGTERM" else -signal.SIGKILL)


def test_text_over_http_is_the_same_and_a_stopped_sequence_stays_stopped(rig):
    body = {"prompt": "abc", "max_tokens": 200, "ignore_eos": True, "n": 3, "logprobs": 1} | SEEDED
    body["echo"] = True
    stop = rig.router.complete(**body)["choices"][1]["text"][3:7]
    expected = rig.router.complete(**body, stop=stop)["choices"]
    assert [choice["finish_reason"] for choice in expected] == ["length", "stop", "length"]
    rig.admin("drain", "b")
    extra = body | {"stop": stop, "logits_post_processor_name": "unhurried"}
    stream = rig.router.openai.completions.create(
        model="", prompt="", stream=True, extra_body=extra | {"return_perf_metrics": True}
    )
    chunks = list(itertools.islice(stream, 30))
    rig.admin("resume", "b")
    rig.admin("drain", "a")
    chunks += stream
    rig.admin("resume", "a")
    assert chunks[-1].perf_metrics["migrations"] == 1
    for index, choice in enumerate(expected):
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == index]
        assert "".join(part.text for part in own) == choice["text"]
        assert [part.finish_reason for part in own if part.finish_reason] == [
            choice["finish_reason"]
        ]


def test_a_request_for_all_tokens_in_each_result_moves_too(rig, oracle):
    (stream,) = streams_on_a(rig, [request_with(return_all_generated_tokens=True, max_tokens=600)])
    rig.admin("drain", "a")
    rig.admin("resume", "a")
    last = stream.read().results[-1]
    assert last.perf_metrics.migrations == 1
    assert answer(last) == answer(oracle.results(stream.request)[-1])


def test_workers_that_fail_together_cost_a_request_few_retries(rig, oracle):
    """Each generation server is listed under three names, so that there are six."""
    ports = [rig.workers[name].address.rpartition(":")[2] for name in "ab"]
    hosts = ("localhost", "LOCALHOST")
    aliases = [f"--generation={host}:{port}" for host in hosts for port in ports]
    with rig.new_router("max_retries=2", flags=aliases) as router:
        streams = [Stream(router.ready(), request_with(s, max_tokens=25)) for s in range(24)]
        streams[-1].read(2)
        with rig.workers["a"].frozen(), rig.workers["b"].frozen():
            assert any([stream.assert_right(oracle).migrations for stream in streams])  # noqa: C419


def test_a_step_of_many_slow_sequences_is_no_freeze(rig):
    stream = Stream(rig.router, request_with(processor="slow", n=128, max_tokens=2, **SEEDED))
    assert stream.read().results[-1].perf_metrics.migrations == 0


def test_a_stuck_engine_is_down_though_its_port_answers(rig, oracle):
    a = rig.workers["a"]
    rig.hang_file.touch()
    try:
        (stream,) = streams_on_a(rig, [request_with(processor="hang")])
        assert stream.assert_right(oracle).migrations == 1
        assert rig.entry("a")["problem"] == "its engine makes no progress"
        assert a.info.id
        wait_until(lambda: not is_serving(a))
    finally:
        rig.hang_file.unlink()
    wait_until(lambda: rig.entry("a")["state"] == "ready" and is_serving(a))


def test_time_and_aborts_end_a_request_on_a_frozen_worker(rig):
    with rig.new_router("freeze_timeout_s=60", "request_timeout_s=2") as router:
        requests = [request_with(max_tokens=3000, client_id=index) for index in range(2)]
        timed, aborted = streams_on_a(rig, requests, router.ready())
        with rig.workers["a"].frozen():
            assert router.client.abort(client_id=1) == 1
            for stream, reason in ((aborted, pb.CANCELLED), (timed, pb.TIMED_OUT)):
                (whole,) = join_sequences(stream.read().results)
                assert whole.finish_reason == reason
                assert whole.usage.completion_tokens == len(whole.output_token_ids) >= 4


def test_a_moved_request_gets_only_the_time_that_is_left(rig):
    (stream,) = streams_on_a(rig, [request_with(max_tokens=4000, allotted_time_ms=4000)])
    with rig.workers["a"].frozen():
        last = stream.read().results[-1]
    assert (last.finish_reason, last.perf_metrics.migrations) == (pb.TIMED_OUT, 1)
    # Had its worker been given all 4 s again, the router would have ended it, with no metrics.
    assert last.perf_metrics.num_allocated_blocks > 3


def test_a_drain_honours_an_open_lease(rig, oracle):
    context, request = rig.workers["context"], plain_request(random_prompt(100, 1), 5)
    params = rig.router.generate(context_only(request)).context_phase_params
    context.process.terminate()
    wait_until(lambda: rig.entry("context")["state"] == "draining")
    assert rig.router.generate(request).perf_metrics.transport == "local"
    time.sleep(0.5)
    assert context.process.poll() is None
    result = rig.router.generate(generation_only(request, params))
    assert answer(result) == answer(oracle.generate(request))
    assert result.perf_metrics.transport == TRANSPORT
    assert context.process.wait(20) == 0


def test_a_context_server_killed_between_the_phases_and_under_load(rig, oracle):
    router, request = rig.router, plain_request(random_prompt(100, 2), 5)
    params = router.generate(context_only(request)).context_phase_params
    generation_ids, old_id = [rig.entry(name)["id"] for name in "ab"], rig.entry("context")["id"]
    streams = [Stream(router, request_with(seed, "slow", max_tokens=3)) for seed in range(40)]
    streams[0].read(1)
    rig.kill("context")
    metrics = [stream.assert_right(oracle) for stream in streams]
    assert any(each.migrations for each in metrics)
    assert router.http("/health")[0] == 200
    assert router.generate(request).perf_metrics.transport == "local"
    assert router.client.embed([[1, 2]]).shape == (1, 64)

    def assert_old_params_are_recomputed():
        result = router.generate(generation_only(request, params))
        assert answer(result) == answer(oracle.generate(request))
        assert result.perf_metrics.transport == "recompute"

    assert_old_params_are_recomputed()
    rig.revive()
    assert_old_params_are_recomputed()
    assert rig.entry("context")["id"] != old_id
    assert [rig.entry(name)["id"] for name in "ab"] == generation_ids
    assert router.generate(request).perf_metrics.transport == TRANSPORT


def test_a_context_server_frozen_during_a_pull_that_is_then_aborted(rig, oracle):
    context, a = rig.workers["context"], rig.workers["a"]
    first, second = (plain_request(random_prompt(300, seed), 20) for seed in (3, 4))
    first_rest, second_rest = (
        generation_only(each, context.generate(context_only(each)).context_phase_params)
        for each in (first, second)
    )
    with context.frozen():
        call = a.inference.Generate(first_rest)
        wait_until(lambda: a.load.num_waiting == 1)
        call.cancel()
        wait_until(lambda: a.load.num_waiting == 0)
        call = a.inference.Generate(second_rest)
        wait_until(lambda: a.load.num_waiting == 1)
    (response,) = call
    assert answer(response.result) == answer(oracle.generate(second))


def test_a_pull_does_not_wait_long_for_a_frozen_context_server(rig, oracle):
    context, request = rig.workers["context"], plain_request(random_prompt(100, 5), 5)
    params = context.generate(context_only(request)).context_phase_params
    with context.frozen():
        result = rig.workers["a"].generate(generation_only(request, params))
    assert answer(result) == answer(oracle.generate(request))
    assert "did not answer within freeze_timeout_s (2)" in rig.workers["a"].log
    context.client.abort(request_id=params.req_id)


@pytest.mark.parametrize("through", ["router", "workers"])
def test_a_refusal_in_the_second_phase_frees_the_lease_at_once(rig, through):
    context, generation = rig.workers["context"], rig.workers["a"]
    first, second = (rig.router,) * 2 if through == "router" else (context, generation)
    request = plain_request(random_prompt(100, 6), 5)
    rest = generation_only(request, first.generate(context_only(request)).context_phase_params)
    assert context.load.blocks.leased == 4
    rest.max_tokens = 5000
    with pytest.raises(grpc.RpcError, match="max_tokens is 5000") as caught:
        second.generate(rest)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    context.wait_until_clean()  # the lease would last a minute


def test_a_hundred_clients_hang_up_at_random_moments(rig, oracle):
    def hang_up(seed):
        rng = random.Random(seed)
        stream = Stream(
            rig.router, request_with(seed, "", **rng.choice(FEATURES) | {"max_tokens": 3000})
        )
        time.sleep(rng.expovariate(5))
        stream.call.cancel()

    concurrently(hang_up, range(100))
    rig.router.wait_until_clean()
    assert Stream(rig.router, request_with()).assert_right(oracle).migrations == 0


@pytest.mark.parametrize("fate", ["kill", "freeze", "SIGTERM"])
def test_a_routers_end_frees_its_requests_and_spares_another_routers(rig, oracle, fate):
    with rig.new_router() as other:
        other.ready().generate(context_only(plain_request(random_prompt(100, 7), 5)))
        max_tokens = 300 if fate == "SIGTERM" else 4000
        processor = "unhurried" if fate == "SIGTERM" else "slow"
        theirs = Stream(other, request_with(8, processor, max_tokens=max_tokens)).read(3)
        ours = Stream(rig.router, request_with(9)).read(3)
        if fate == "SIGTERM":
            other.process.terminate()
            wait_until(lambda: other.http("/health")[0] == 503)
            assert other.http("/v1/completions", {"prompt": "a"})[0] == 503
            theirs.assert_right(oracle)
            assert other.process.wait(20) == 0
        else:
            other.process.send_signal(signal.SIGKILL if fate == "kill" else signal.SIGSTOP)
        assert ours.assert_right(oracle).migrations == 0
        rig.router.wait_until_clean()


def test_drains_never_count_and_the_context_fleet_stands_in(rig, oracle):
    with rig.new_router("max_retries=0") as router:
        (stream,) = streams_on_a(rig, [request_with(max_tokens=600)], router.ready())
        rig.admin("drain", "a", router)
        rig.admin("drain", "b", router)
        metrics = stream.assert_right(oracle)
        assert (metrics.migrations, metrics.generation_server) == (2, rig.entry("context")["id"])

        stream = Stream(router, request_with()).read(3)
        rig.admin("drain", "context", router)  # with nowhere to go, it is finished there
        assert stream.assert_right(oracle).migrations == 0
        assert router.http("/health")[0] == 503
        assert router.http("/v1/completions", {"prompt": "a"})[0] == 503
        for name in ("a", "b", "context"):
            rig.admin("resume", name, router)
        router.ready()


def test_a_request_that_kills_workers_is_stopped(rig):
    with rig.new_router("max_retries=1") as router:
        body = {"prompt": "a", "ignore_eos": True, "logits_post_processor_name": "killer"}
        status, reply = router.ready().http("/v1/completions", body)
        assert (status, reply["error"]["code"]) == (500, "max_retries_exceeded")
        assert [worker["state"] for worker in router.workers()] == ["ready", "down", "down"]
        assert router.complete(prompt="a")["choices"][0]["token_ids"]
