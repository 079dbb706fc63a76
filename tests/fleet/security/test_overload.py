"""More than a fleet can take, and clients that take more than their share."""

import contextlib
import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import openai
import psutil
import pytest
from fleets import HOST, Router, Worker, context_only, generation_only, make_request, wait_until
from tiny import random_prompt

from splitserve.client import RequestError
from splitserve.core.protocol.results import join_sequences
from splitserve.v1 import inference_pb2 as pb
from splitserve.v1.inference_pb2_grpc import InferenceStub

SLOW = {"logits_post_processor_name": "slow", "max_tokens": 3000, "ignore_eos": True}
FULL = grpc.StatusCode.RESOURCE_EXHAUSTED
MAX_LEASES = "cache_transceiver_config.max_unclaimed_leases=20"


@pytest.fixture(scope="module")
def small_fleet(tiny_model, with_plugins):
    """Two requests run at once, and two wait."""
    sets = (
        "max_batch_size=2",
        "max_open_requests=4",
        "kv_cache_config.max_tokens=4096",
        MAX_LEASES,
    )
    with Worker("mixed", tiny_model, *sets, env=with_plugins) as worker:
        limits = ("--set=max_queued_requests=2", "--set=max_open_request_bytes=1000000")
        with Router("router", "--mixed", worker.address, *limits) as router:
            yield router.ready(), worker


@pytest.fixture
def router(small_fleet):
    yield small_fleet[0]
    small_fleet[0].wait_until_clean()


@pytest.fixture
def worker(small_fleet):
    yield small_fleet[1]
    small_fleet[1].wait_until_clean()


@contextlib.contextmanager
def hogs(server, count):
    results = [server.client.generate([1], **SLOW) for _ in range(count)]
    assert all(result.request_id for result in results)
    try:
        yield
    finally:
        for result in results:
            result.abort()


def assert_full(server, request, words):
    with pytest.raises(grpc.RpcError, match=words) as caught:
        server.generate(request)
    assert caught.value.code() == FULL
    assert dict(caught.value.trailing_metadata())["retry-after"] == "1"


def test_past_the_queues_limit_is_a_429_and_those_in_it_are_served(router):
    with hogs(router, 2):
        queued = [router.client.generate([1], max_tokens=3, ignore_eos=True) for _ in range(2)]
        assert all(result.request_id for result in queued)
        assert_full(router, make_request([1], 1), r"max_queued_requests \(2\)")
        for stream, prompt in ((False, "a"), (True, "a" * 4_000_000)):
            with pytest.raises(openai.RateLimitError, match="max_queued_requests") as caught:
                router.openai.completions.create(model="", prompt=prompt, stream=stream)
            assert caught.value.response.headers["retry-after"] == "1"
        assert router.http("/generate", {"text": "a" * 4_000_000})[0] == 429
        assert router.http("/health")[0] == 200
    assert [len(result.result().outputs[0].token_ids) for result in queued] == [3, 3]


def test_a_list_longer_than_the_queue_is_let_in_whole(router):
    assert len(router.complete(prompt=[[1]] * 20, max_tokens=2)["choices"]) == 20
    assert router.client.embed([[1]] * 20).shape == (20, 64)


def test_requests_with_only_a_context_phase_have_a_bounded_queue_too(router):
    with ThreadPoolExecutor(3) as pool, hogs(router, 2):
        wait_until(lambda: router.workers()[0]["num_running"] == 2)
        calls = [pool.submit(router.client.embed, [[1]]) for _ in range(3)]
        (refused,) = wait_until(lambda: [call for call in calls if call.done()])
        assert refused.exception().status == FULL
    assert [call.result().shape for call in calls if call is not refused] == [(1, 64)] * 2


def test_a_worker_bounds_its_own_callers(worker):
    with hogs(worker, 4):
        assert_full(worker, make_request([1], 1), r"max_open_requests \(4\)")


@pytest.mark.parametrize(
    ("length", "count", "words"),
    [(10, 20, r"max_unclaimed_leases \(20\)"), (192, 16, "would hold over 75%")],
)
def test_unclaimed_leases_are_limited_and_leave_room_for_others(router, length, count, words):
    requests = [make_request(random_prompt(length, seed), 5) for seed in range(count + 1)]
    params = [router.generate(context_only(r)).context_phase_params for r in requests[:-1]]
    assert_full(router, context_only(requests[-1]), words)
    assert len(router.generate(requests[-1]).output_token_ids) == 5
    router.generate(generation_only(requests[0], params[0]))
    params.append(router.generate(context_only(requests[-1])).context_phase_params)
    for each in params:
        router.client.abort(request_id=each.req_id)


def test_leases_that_are_asked_for_all_at_once_are_limited_too(worker):
    slow = {"logits_post_processor_name": "slow"}
    requests = [context_only(make_request(random_prompt(1024, s), 5, **slow)) for s in range(4)]
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(worker.generate, request) for request in requests]
    assert [call.exception().code() for call in calls if call.exception()] == [FULL]
    for call in (call for call in calls if not call.exception()):
        worker.client.abort(request_id=call.result().context_phase_params.req_id)


def test_open_requests_bodies_are_bounded_together(router):
    with socket.create_connection((HOST, router.port)) as stalled:
        head = f"POST /tokenize HTTP/1.1\r\nhost: {HOST}\r\ncontent-length: 999999\r\n\r\n"
        stalled.sendall(head.encode())
        stalled.sendall(b" " * 900_000)
        for _ in range(
            30
        ):  # passes of the router's loop, to read it all before another request competes
            router.http("/health")
        big = {"prompt": "a" * 200_000}
        wait_until(lambda: router.http("/tokenize", big)[0] == 429)
        with pytest.raises(RequestError, match="max_open_request_bytes"):
            router.client.tokenize(big["prompt"])
        assert router.complete(prompt="a")["choices"]
    wait_until(lambda: router.http("/tokenize", big)[0] == 200)


def test_a_body_that_says_it_is_too_large_is_refused_unread(router):
    with contextlib.closing(http.client.HTTPConnection(HOST, router.port, timeout=10)) as client:
        client.request("POST", "/v1/completions", headers={"content-length": str(1 << 40)})
        response = client.getresponse()
        assert (response.status, b"16 MiB" in response.read()) == (413, True)


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("/v1/completions", b'{"prompt": "a", "user": ' + b"[" * 300, "recursion limit"),
        ("/tokenize", {"prompt": "a" * (2**22 + 1)}, "the limit is 4194304"),
        ("/v1/completions", {"prompt": [1] * (2**21 + 2)}, "values, and the limit is 2097152"),
        ("/v1/chat/completions", {"messages": [{"a": "b"}] * 70_000}, "140001 strings and keys"),
    ],
    ids=["nesting", "text", "values", "strings"],
)
def test_other_limits_are_named(router, route, body, words):
    status, reply = router.http(route, body)
    assert (status, words in reply["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"stop": ["a"] * 140_000}, "stop has 140000 entries, and the limit is 131072"),
        ({"messages": [{"tool_calls": [{}] * 70_000}] * 2}, "tool_calls has 70000 entries"),
        ({"position_ids": [1] * (2**21 + 1)}, "the limit is 2097152 in all"),
    ],
    ids=["strings", "nested messages", "numbers"],
)
def test_a_message_with_too_much_in_it_is_refused_first(router, fields, words):
    with pytest.raises(grpc.RpcError, match=words):
        router.generate(pb.Request(**fields))


def logits_request(max_tokens):
    """About 5 kB a step."""
    config = pb.OutputConfig(return_generation_logits=True)
    sampling = pb.SamplingConfig(temperature=1, seed=1, num_return_sequences=4)
    return make_request(
        [1, 2], max_tokens, streaming=True, output_config=config, sampling_config=sampling
    )


@contextlib.contextmanager
def unread_call(server, request):
    """With fixed flow control, or gRPC itself would read on for the client."""
    with grpc.insecure_channel(server.address, [("grpc.http2.bdp_probe", 0)]) as channel:
        call = InferenceStub(channel).Generate(request)
        yield [next(call).result], call


def test_a_grpc_client_that_stops_reading_is_set_aside_and_loses_nothing(tiny_fleet):
    request = logits_request(1200)
    request.cache_salt = "set aside"  # both runs start cold, or their `cached_tokens` could differ
    with unread_call(tiny_fleet, request) as (results, call):
        tiny_fleet.wait_until_clean()
        num_computed = tiny_fleet.workers("generation")[0]["num_computed_prompt_tokens"]
        results += [response.result for response in call]
    assert tiny_fleet.workers("generation")[0]["num_computed_prompt_tokens"] > num_computed
    request.cache_salt = "read at once"
    assert join_sequences(results) == join_sequences(tiny_fleet.results(request))


def test_a_worker_drops_a_client_that_stops_reading(oracle):
    with unread_call(oracle, logits_request(4000)) as (_, call):
        oracle.wait_until_clean()
        with pytest.raises(grpc.RpcError, match="fell over 4 MiB behind"):
            list(call)


@pytest.mark.parametrize(("num_prompts", "n", "max_tokens"), [(2, 16, 4000), (512, 1, 400)])
def test_an_http_client_that_stops_reading_costs_bounded_memory_and_no_worker(
    tiny_fleet, num_prompts, n, max_tokens
):
    body = {"prompt": ["a"] * num_prompts, "n": n, "max_tokens": max_tokens, "logprobs": 20}
    body["ignore_eos"] = True
    data = json.dumps(body | {"stream": True}).encode()  # all of it would be over 100 MB
    memory = psutil.Process(tiny_fleet.process.pid).memory_info
    before = memory().rss
    with socket.create_connection((HOST, tiny_fleet.port)) as stalled:
        head = f"POST /v1/completions HTTP/1.1\r\nhost: {HOST}\r\n"
        head += f"content-length: {len(data)}\r\n\r\n"
        stalled.sendall(head.encode() + data)
        assert stalled.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: tiny_fleet.workers("generation")[0]["num_running"] > 1)
        tiny_fleet.wait_until_clean()
        assert memory().rss - before < 80e6
        assert tiny_fleet.complete(prompt="a")["choices"]


def test_streams_and_other_prompts_go_on_while_huge_ones_are_tokenized(tiny_fleet):
    with ThreadPoolExecutor(8) as pool:
        huge = [pool.submit(tiny_fleet.client.tokenize, "ab " * 150_000) for _ in range(8)]
        wait_until(lambda: any(call.done() for call in huge))
        reply = tiny_fleet.complete(
            prompt="a" * 2000, echo=True, logprobs=0, max_tokens=2, stream=True
        )
        assert reply[-1]["choices"][0]["finish_reason"]
        assert not all(call.done() for call in huge)
    assert {len(call.result()) for call in huge} == {450_000}
