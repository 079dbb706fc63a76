"""Requests through a router with one context server and one generation server."""

import json
import queue
import socket

import pytest
from fleets import HOST, TRANSPORT, answer, concurrently, make_request, wait_until
from tiny import random_prompt

from splitserve.core.protocol.results import join_results
from splitserve.v1 import inference_pb2 as pb
from splitserve.v1.worker_pb2 import ExchangeRequest, Submission
from splitserve.v1.worker_pb2_grpc import WorkerStub

B = 32


@pytest.mark.parametrize("length", [1, B - 1, B, B + 1, 2 * B])
def test_prompts_around_the_block_size_are_right_cold_and_warm(tiny_fleet, oracle, length):
    request = make_request(random_prompt(length, seed=length), 2 * B)
    for _ in range(2):
        result = tiny_fleet.generate(request)
        assert answer(result) == answer(oracle.generate(request))
        assert result.perf_metrics.transport == TRANSPORT
    tiny_fleet.wait_until_clean()


def test_max_tokens_of_1_2_and_3_give_that_many_each_a_prefix_of_the_next(tiny_fleet, oracle):
    prompt = random_prompt(40, seed=0)
    expected = list(oracle.generate(make_request(prompt, 3)).output_token_ids)
    for count in (1, 2, 3):
        result = tiny_fleet.generate(make_request(prompt, count))
        assert list(result.output_token_ids) == expected[:count]
        assert (result.finish_reason, result.usage.completion_tokens) == (pb.LENGTH, count)
        assert not result.HasField("context_phase_params")
    tiny_fleet.wait_until_clean()


def test_with_no_max_tokens_the_output_fills_the_context(tiny_fleet):
    result = tiny_fleet.generate(make_request(random_prompt(4090, seed=0), None))
    assert (result.usage.total_tokens, result.finish_reason) == (4096, pb.LENGTH)


def test_a_worker_joins_tokens_when_its_router_asks_and_changes_none(oracle):
    request, commands = make_request(random_prompt(40, seed=0), 50), queue.SimpleQueue()
    submissions = [Submission(request_id=1, request=request)]
    commands.put(ExchangeRequest(submissions=submissions, round_ms=600_000))
    results = []
    for update in WorkerStub(oracle.channel).Exchange(iter(commands.get, None)):
        results += [response.result for response in update.responses]
        if results and results[-1].is_final:
            commands.put(None)
    assert [len(result.output_token_ids) for result in results] == [1, 49]
    assert answer(join_results(results)) == answer(oracle.generate(request))


def test_a_grpc_stream_of_text_adds_up_to_the_plain_reply(tiny_fleet):
    sampling = pb.SamplingConfig(temperature=1, seed=1)
    request = make_request([], 300, prompt="héllo", sampling_config=sampling)
    whole = tiny_fleet.generate(request)
    request.streaming = True
    responses = list(tiny_fleet.inference.Generate(request))
    results = [response.result for response in responses]
    assert len({response.request_id for response in responses}) == 1
    assert [result.is_final for result in results] == [False] * (len(results) - 1) + [True]
    assert len(results[0].output_token_ids) == 1  # passed on before the pull
    ends = [result.output_offset + len(result.output_token_ids) for result in results]
    assert [result.output_offset for result in results] == [0, *ends[:-1]]
    assert (answer(join_results(results)), join_results(results).text) == (
        answer(whole),
        whole.text,
    )
    assert whole.usage.prompt_tokens == len("héllo".encode())
    assert whole.cum_log_prob == pytest.approx(sum(whole.log_probs))


def test_a_prompt_can_be_truncated_or_be_a_list_of_one(tiny_fleet):
    plain = tiny_fleet.complete(prompt="world")
    for body in (
        {"prompt": "hello world", "truncate_prompt_tokens": 5},
        {"prompt": "x" * 15_000_000 + "world", "truncate_prompt_tokens": 5},
        {"prompt": "world", "response_format": {"type": "text", "json_schema": None}},
        {"prompt": ["world"]},
        {"prompt": [plain["prompt_token_ids"]], "top_k": -1},
    ):
        assert tiny_fleet.complete(**body)["choices"] == plain["choices"]


@pytest.mark.parametrize("client", ["http", "http stream", "grpc"])
def test_a_client_that_hangs_up_frees_its_request_everywhere(tiny_fleet, client):
    def start(seed):
        prompt = random_prompt(100, seed)
        if client == "grpc":
            return tiny_fleet.inference.Generate(make_request(prompt, 3900, streaming=True)).cancel
        body = {
            "prompt": prompt,
            "max_tokens": 3900,
            "ignore_eos": True,
            "stream": "stream" in client,
        }
        data = json.dumps(body)
        connection = socket.create_connection((HOST, tiny_fleet.port))
        head = f"POST /v1/completions HTTP/1.1\r\nhost: {HOST}\r\n"
        head += f"content-length: {len(data)}\r\n\r\n"
        connection.sendall((head + data).encode())
        return connection.close

    def generation_server():
        return tiny_fleet.workers("generation")[0]

    tiny_fleet.wait_until_clean()
    num_cached = generation_server()["blocks"]["cached"]
    hang_ups = [start(seed) for seed in range(4)]
    wait_until(lambda: generation_server()["num_running"] == 4)
    for hang_up in hang_ups:
        hang_up()
    tiny_fleet.wait_until_clean()
    # Had even one run to its end, it would have left this many blocks in the cache.
    assert generation_server()["blocks"]["cached"] - num_cached < 3900 // B


def test_hanging_up_at_any_point_of_the_hand_off_leaves_no_lease(tiny_fleet, oracle):
    def hang_up(seed):
        request = make_request(random_prompt(600, 1000 + seed), 50, streaming=True)
        call = tiny_fleet.inference.Generate(request, timeout=60 if seed % 2 else 0.003 * seed)
        if seed % 2:
            next(call)
        else:
            call.exception()
        call.cancel()

    concurrently(hang_up, range(30))
    tiny_fleet.wait_until_clean()
    request = make_request(random_prompt(600, 1001), 20)
    assert answer(tiny_fleet.generate(request)) == answer(oracle.generate(request))
