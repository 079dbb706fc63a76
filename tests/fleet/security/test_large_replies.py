"""One tenant asks for gigabytes of replies, while another goes on with short requests."""

import base64
import contextlib
import http.client
import json
import queue
import select
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import psutil
import pytest
import tiny
from fleets import HOST, Router, concurrently, make_request, wait_until
from tiny import random_prompt

from splitserve.core.protocol.results import join_results
from splitserve.v1 import inference_pb2 as pb
from splitserve.v1.worker_pb2 import ExchangeRequest, Submission
from splitserve.v1.worker_pb2_grpc import WorkerStub

VOCAB_SIZE = 49_152
KEYS = {"SPLITSERVE_API_KEY": "key-a\nkey-b", "SPLITSERVE_ADMIN_KEY": "key-admin"}
AS_B = (("authorization", "Bearer key-b"),)
LOGITS_STREAM = {
    "prompt": "a",
    "max_tokens": 1300,
    "ignore_eos": True,
    "return_generation_logits": True,
    "stream": True,
}


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    sizes = {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 8192}
    return tiny.write_tokenizer(tiny.write_model(tmp_path_factory.mktemp("wide"), **sizes))


@pytest.fixture(scope="module")
def running(wide_model):
    with Router("up", wide_model, env=KEYS, forks=False) as router:
        yield router.using("key-b").ready()


@pytest.fixture
def fleet(running):
    """As the tenant that sends the large requests. All of its budget must come back."""
    yield running
    running.wait_until_clean()

    def takes_it_all():  # but for 256 KiB
        body = {"prompt": "a", "n": 2, "max_tokens": 682, "return_generation_logits": True}
        body |= {"allotted_time_ms": 1}
        return running.http("/v1/completions", body)[0] == 200

    wait_until(takes_it_all)


@contextlib.contextmanager
def unharmed(fleet, most_bytes=500e6):
    """The whole fleet grows by less than this, and the other tenant's requests all succeed."""
    top, other, done = psutil.Process(fleet.process.pid), fleet.using("key-a"), threading.Event()
    processes = [top, *top.children(recursive=True)]

    def size_bytes():
        return sum(process.memory_info().rss for process in processes)

    def repeat(function, pause_s):
        values = [function()]
        while not done.wait(pause_s):
            values.append(function())
        return [*values, function()]

    def ask():
        return other.http("/v1/completions", {"prompt": "a", "max_tokens": 2})[0]

    before = size_bytes()
    with ThreadPoolExecutor(2) as pool:
        sizes, statuses = pool.submit(repeat, size_bytes, 0.02), pool.submit(repeat, ask, 0.2)
        try:
            yield other
        finally:
            done.set()
    assert set(statuses.result()) == {200}
    assert max(sizes.result()) - before < most_bytes


@contextlib.contextmanager
def connections(fleet, count):
    with contextlib.ExitStack() as stack:
        opened = (http.client.HTTPConnection(HOST, fleet.port, timeout=120) for _ in range(count))
        yield [stack.enter_context(contextlib.closing(each)) for each in opened]


@contextlib.contextmanager
def unread(fleet, bodies):
    """The responses, of which only the headers have been read."""
    with connections(fleet, len(bodies)) as clients:
        for client, body in zip(clients, bodies, strict=True):
            client.request("POST", "/v1/completions", json.dumps(body), dict(AS_B))
        yield [client.getresponse() for client in clients]


def context_logits(length, seed, **fields):
    prompt = random_prompt(length, seed)
    return {"prompt": prompt, "max_tokens": 1, "return_context_logits": True} | fields


def statuses_of(responses):
    return sorted(response.status for response in responses)


def wait_until_set_aside(fleet):
    """Every stream has begun, and so one that is on no worker has stopped."""
    wait_until(lambda: not any(w["num_running"] + w["num_waiting"] for w in fleet.workers()), 120)


def test_too_many_log_probs_are_a_400_on_every_route_and_over_a_list(fleet):
    chat = {"messages": [{"role": "user", "content": "a"}], "logprobs": True, "top_logprobs": 20}
    sglang = {"text": "a", "return_logprob": True, "top_logprobs_num": 20}
    many, echo = {"n": 128, "max_tokens": 8000}, {"echo": True, "max_tokens": 1, "logprobs": 20}
    for route, body, param in [
        ("/v1/completions", {"prompt": "a", "logprobs": 20, "stream": True} | many, "logprobs"),
        (
            "/v1/completions",
            {"prompt": ["a"] * 128, "logprobs": 20, "max_tokens": 8000},
            "logprobs",
        ),
        ("/v1/completions", {"prompt": "a" * 8000, "n": 128} | echo, "logprobs"),
        ("/v1/chat/completions", chat | many, "top_logprobs"),
        ("/generate", sglang | {"sampling_params": {"n": 128, "max_new_tokens": 8000}}, "top_"),
    ]:
        status, reply = fleet.http(route, body)
        assert (status, reply["error"]["param"][: len(param)]) == (400, param)
        assert "the limit is 256" in reply["error"]["message"]
    fields = {"output_config": {"top_log_probs": 20}}
    request = make_request([1], 8000, sampling_config={"num_return_sequences": 128}, **fields)
    with pytest.raises(grpc.RpcError, match=r"top_log_probs would .* the limit is 256") as caught:
        list(fleet.inference.Generate(request, metadata=AS_B))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_of_four_replies_with_a_prompts_logits_the_excess_gets_429(fleet):
    bodies = [context_logits(1300, seed) for seed in range(4)]
    with unharmed(fleet) as other, unread(fleet, bodies) as responses:
        served, *refused = sorted(responses, key=lambda response: response.status)
        assert statuses_of(responses) == [200, 429, 429, 429]
        assert b"max_open_reply_bytes" in refused[0].read()
        assert refused[0].headers["retry-after"] == "1"

        request = make_request([1] * 100, 1, output_config={"return_context_logits": True})
        with pytest.raises(grpc.RpcError, match="max_open_reply_bytes") as caught:
            list(fleet.inference.Generate(request, metadata=AS_B))
        assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert other.http("/v1/completions", context_logits(20, 0))[0] == 200
        assert fleet.complete(prompt="a", logprobs=20)["choices"]

        size_bytes = sum(map(len, iter(lambda: served.read(1 << 20), b"")))
        assert size_bytes == pytest.approx(1300 * VOCAB_SIZE * 4 * 4 / 3, abs=2000)


def test_unread_streams_of_a_prompts_logits_share_the_same_budget(fleet):
    bodies = [context_logits(600, seed, max_tokens=2, stream=True) for seed in range(3)]
    with unharmed(fleet), unread(fleet, bodies) as responses:
        assert statuses_of(responses) == [200, 200, 429]


def test_unread_streams_of_logits_cost_a_few_megabytes_each(fleet):
    with unharmed(fleet, 40 * 10e6), unread(fleet, [LOGITS_STREAM] * 40) as responses:
        assert statuses_of(responses) == [200] * 40
        wait_until_set_aside(fleet)


@pytest.mark.release
def test_a_mixed_worker_is_not_taken_for_frozen_under_128_unread_streams(wide_model):
    with Router("up", wide_model, "--mixed", 1, env=KEYS, forks=False) as router:
        fleet = router.using("key-b").ready()
        with unharmed(fleet), unread(fleet, [LOGITS_STREAM] * 128) as responses:
            assert set(statuses_of(responses)) <= {200, 429}
            wait_until_set_aside(fleet)
        assert " is down" not in router.log


def test_bodies_that_never_end_leave_room_for_another_tenants(fleet):
    def send(client):
        headers = dict(AS_B) | {"content-length": str(len(almost) + 1)}
        with contextlib.suppress(ConnectionError):  # it has been refused
            client.request("POST", "/v1/completions", almost, headers)

    almost = b" " * ((16 << 20) - 1)
    with unharmed(fleet) as other, connections(fleet, 64) as clients:
        answered = select.poll()
        for client in clients:
            send(client)
            answered.register(client.sock, select.POLLIN)
        wait_until(lambda: len(answered.poll(0)) >= 40)  # 24 fill `max_open_request_bytes`
        assert other.complete(prompt=random_prompt(1000, 0), max_tokens=1, user="a" * (1 << 20))


@pytest.mark.parametrize("n", [1, 2])
def test_logits_that_travel_in_parts_arrive_whole_and_in_order(fleet, n):
    def from_http(choices, name):
        data = b"".join(base64.b64decode(each[name]["data"]) for each in choices if name in each)
        return np.frombuffer(data, np.float32).reshape(-1, VOCAB_SIZE)

    prompt = random_prompt(30, 1)
    wanted = {"return_context_logits": True, "return_generation_logits": True}
    body = {"prompt": prompt, "n": n, "max_tokens": 12, "ignore_eos": True, "prompt_logprobs": 0}
    whole = fleet.complete(**body, **wanted)["choices"]
    chunks = [each["choices"][0] for each in fleet.complete(**body, **wanted, stream=True)]
    request = make_request(prompt, 12, output_config=wanted)
    request.sampling_config.num_return_sequences = n
    results = [each.result for each in fleet.inference.Generate(request, metadata=AS_B)]

    lines = from_http(whole, "context_logits")
    log_probs = lines - np.log(np.exp(lines).sum(-1, keepdims=True))
    scores = [
        each[str(t)] for each, t in zip(whole[0]["prompt_logprobs"][1:], prompt[1:], strict=True)
    ]
    expected = log_probs[np.arange(29), prompt[1:]]
    assert [each["logprob"] for each in scores] == pytest.approx(expected, abs=1e-3)
    assert np.array_equal(from_http(chunks, "context_logits"), lines)
    assert (
        b"".join(line.data for each in results for line in each.context_logits) == lines.tobytes()
    )
    for index, choice in enumerate(whole):
        steps = from_http([choice], "generation_logits")
        assert steps.argmax(-1).tolist() == choice["token_ids"]
        own = [chunk for chunk in chunks if chunk["index"] == index]
        assert np.array_equal(from_http(own, "generation_logits"), steps)
        assert [token for chunk in own for token in chunk["token_ids"]] == choice["token_ids"]
        result = join_results([each for each in results if each.sequence_index == index])
        assert b"".join(line.data for line in result.generation_logits) == steps.tobytes()


def test_what_harnesses_and_trainers_send_is_served(tiny_fleet):
    prompts = [random_prompt(100, seed) for seed in range(64)]
    choices = tiny_fleet.complete(prompt=prompts, echo=True, logprobs=10, max_tokens=1)["choices"]
    assert [len(each["logprobs"]["token_logprobs"]) for each in choices] == [101] * 64

    def roll_out(seed):
        body = {"n": 64, "logprobs": 5, "max_tokens": 4000, "temperature": 1, "seed": seed}
        return tiny_fleet.complete(prompt="a", stop_token_ids=list(range(60)), **body)["choices"]

    for choices in concurrently(roll_out, range(8)):
        lengths = [len(each["logprobs"]["top_logprobs"]) for each in choices]
        assert (len(choices), lengths) == (64, [len(each["token_ids"]) for each in choices])

    status, reply = tiny_fleet.http("/v1/embeddings", {"input": [[1]] * 2048})
    assert (status, [each["index"] for each in reply["data"]]) == (200, list(range(2048)))


def test_embeddings_over_grpc_give_their_budget_back_once_they_are_sent(fleet):
    assert fleet.client.embed([[1]] * 1100).shape == (1100, 64)  # the fixture would miss 275 KiB


def test_a_worker_holds_back_logits_that_are_not_taken_and_lets_others_pass_them(oracle):
    sampling = pb.SamplingConfig(temperature=1, seed=1, num_return_sequences=32)
    config = pb.OutputConfig(return_generation_logits=True)  # 1.2 kB a token, and 35 MB in all
    large = make_request([1], 900, output_config=config, sampling_config=sampling)
    commands = queue.SimpleQueue()
    commands.put(ExchangeRequest(submissions=[Submission(request_id=1, request=large)]))

    def has_stopped_with_4_mib():
        load = oracle.load
        time.sleep(0.3)
        return load.blocks.in_use > 100 and load == oracle.load and load

    def has_run_another():
        load = oracle.load
        is_computed = load.num_computed_prompt_tokens > held.num_computed_prompt_tokens
        return is_computed and load.num_running == held.num_running

    with grpc.insecure_channel(oracle.address, [("grpc.http2.bdp_probe", 0)]) as channel:
        updates = WorkerStub(channel).Exchange(iter(commands.get, None))
        held = wait_until(has_stopped_with_4_mib)
        short = Submission(request_id=2, request=make_request([1], 1))
        commands.put(ExchangeRequest(submissions=[short]))
        wait_until(has_run_another)
        counts, num_ahead = [], None
        for message in updates:
            assert message.ByteSize() < 2 << 20
            for response in message.responses:
                num_ahead = sum(counts) if response.request_id == 2 else num_ahead
                counts.append(len(response.result.output_token_ids))
                if response.request_id == 1 and response.result.is_final:
                    commands.put(None)
    assert sum(counts) == 32 * 900 + 1
    assert num_ahead * 1200 < 3 << 20
    oracle.wait_until_clean()
