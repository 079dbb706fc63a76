"""One tenant's costly requests and connections beside another's, under `ulimit -n 1024`."""

import asyncio
import collections
import contextlib
import http.client
import json
import socket
from types import SimpleNamespace

import grpc
import psutil
import pytest
import tiny
from fleets import HOST, Router, make_request, wait_until

from splitserve.core.serving.channels import ChannelFactory
from splitserve.core.utils.network import count_descriptors
from splitserve.v1.inference_pb2_grpc import InferenceStub

pytestmark = pytest.mark.release


@pytest.fixture(scope="module")
def fleet(tiny_model):
    env = {"SPLITSERVE_API_KEY": "key-a tenant=a\nkey-b tenant=b"}
    site = SimpleNamespace(host=HOST, launcher=["prlimit", "--nofile=1024"])
    with Router("up", tiny_model, env=env, site=site) as router:
        a, b = router.using("key-a").ready(), router.using("key-b")
        yield SimpleNamespace(a=a, b=b, process=psutil.Process(router.process.pid))


def check_served(router):
    assert router.http("/health")[0] == 200
    digits = {"type": "regex", "regex": "[0-9]+"}
    reply = router.complete(prompt="a", max_tokens=2, response_format=digits)
    assert reply["choices"][0]["text"].isdigit()


def test_the_most_stop_words_for_the_most_sequences_take_little_of_the_router(fleet):
    before = fleet.process.memory_info().rss
    words = [[i] * 64 for i in range(256)]
    reply = fleet.b.complete(prompt="a", n=128, max_tokens=2, temperature=1, stop_words=words)
    assert len(reply["choices"]) == 128
    assert fleet.process.memory_info().rss - before < 100 << 20


@pytest.mark.parametrize("kind", ["HTTP", "gRPC"])
def test_more_idle_connections_than_descriptors_shut_nobody_out(fleet, kind):
    assert count_descriptors(1) > 1200, "this test needs a higher `ulimit -Hn`"
    port = fleet.a.port if kind == "HTTP" else int(fleet.a.address.rpartition(":")[2])
    with contextlib.ExitStack() as held:
        for _ in range(1100):
            held.enter_context(socket.create_connection((HOST, port)))
        check_served(fleet.a)
        channel = held.enter_context(ChannelFactory("key-a").open_blocking(fleet.a.address))
        calls = InferenceStub(channel).Generate(make_request([5], 1), wait_for_ready=True)
        assert len(next(calls).result.output_token_ids) == 1
        assert fleet.process.num_fds() > 192  # they have not merely met their deadline


def test_an_ambiguous_grammar_for_many_sequences_is_refused(fleet):
    grammar = {"type": "ebnf", "ebnf": "start: a\na: a a | a a a | /[a-z]/"}
    body = {"prompt": "a", "n": 32, "max_tokens": 400, "logit_bias": {str(tiny.EOS): -100}}
    status, reply = fleet.b.http("/v1/completions", body | {"response_format": grammar})
    assert status == 400
    assert "is too ambiguous" in reply["error"]["message"]
    check_served(fleet.a)


def test_long_compiles_hold_up_no_other_tenant_and_end_at_a_hang_up(fleet):
    def num_readers():
        count = 0
        for child in fleet.process.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                count += "gbnf_to_lark" in "".join(child.cmdline())
        return count

    chain = "".join(f'r{i} ::= "a" r{i + 1}\n' for i in range(11_000))
    with contextlib.ExitStack() as held:
        for end in "xy":
            grammar = {"type": "ebnf", "ebnf": f'root ::= r0\n{chain}r11000 ::= "{end}"'}
            client = http.client.HTTPConnection(HOST, fleet.b.port)
            held.callback(client.close)
            data = json.dumps({"prompt": "a", "response_format": grammar})
            client.request("POST", "/v1/completions", data, {"authorization": "Bearer key-b"})
        wait_until(lambda: num_readers() == 2)
        digit = {"type": "regex", "regex": "[0-9]"}  # which nothing has compiled yet
        fleet.a.complete(prompt="a", max_tokens=2, response_format=digit)
        assert num_readers() == 2
    wait_until(lambda: not num_readers(), 5)  # well before their own limit


def test_each_of_thousands_of_calls_on_one_channel_is_served_or_refused(fleet):
    async def call(stub):
        calling = stub.Generate(make_request([5], 1))
        with contextlib.suppress(grpc.aio.AioRpcError):
            await calling.read()
        return (await calling.code()).name

    async def main():
        async with ChannelFactory("key-b").open(fleet.b.address) as channel:
            stub = InferenceStub(channel)
            calls = asyncio.gather(*(call(stub) for _ in range(3000)))
            await asyncio.to_thread(check_served, fleet.a)
            return collections.Counter(await calls)

    assert {"OK"} <= set(asyncio.run(main())) <= {"OK", "RESOURCE_EXHAUSTED"}
