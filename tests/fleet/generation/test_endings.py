"""Requests that end early keep their tokens so far. The `slow` processor makes a step 20 ms."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from fleets import Router, wait_until

from splitserve.client.options import make_request
from splitserve.v1 import inference_pb2 as pb

SLOW = {"logits_post_processor_name": "slow", "max_tokens": 3000, "ignore_eos": True}
each_server = pytest.mark.parametrize("server", ["tiny_fleet", "oracle"], indirect=True)


@pytest.fixture
def server(request):
    server = request.getfixturevalue(request.param)
    yield server
    server.wait_until_clean()


def assert_is_a_start(server, outputs, reason, **options):
    assert {output.finish_reason for output in outputs} == {reason}
    count = max(len(output.token_ids) for output in outputs)
    assert count > 0
    whole = server.client.generate([1, 2], max_tokens=count, ignore_eos=True, **options).result()
    for output, expected in zip(outputs, whole.outputs, strict=True):
        assert output.token_ids == expected.token_ids[: len(output.token_ids)]


@each_server
@pytest.mark.parametrize("limit", [{"allotted_time_ms": 2000}, {"timeout": 4}], ids=str)
@pytest.mark.parametrize(
    "options", [{"n": 2, "temperature": 1, "seed": 1}, {"beam_width": 2}], ids=str
)
def test_time_runs_out(server, limit, options):
    result = server.client.generate([1, 2], streaming=False, **SLOW, **limit, **options).result()
    assert_is_a_start(server, result.outputs, "timeout", **options)


@each_server
@pytest.mark.parametrize("key", [{}, {"client_id": 0}, {"label": "mine"}], ids=str)
def test_abort(server, key):
    other = server.client.generate([3], **SLOW | {"max_tokens": 20}, client_id=1)
    result = server.client.generate([1, 2], **SLOW, **key)
    next(iter(result))
    key = key or {"request_id": result.request_id}
    assert [server.client.abort(**key) for _ in range(2)] == [1, 0]
    assert_is_a_start(server, result.result().outputs, "cancelled")
    assert result.usage.completion_tokens == len(result.outputs[0].token_ids)
    assert other.result().outputs[0].finish_reason == "length"


@each_server
def test_an_abort_or_a_timeout_at_any_moment_ends_every_sequence(server):
    for ms in range(1, 40):
        options = [{}, {"n": 3}, {"beam_width": 2}, {"regex": f"a{{{ms}000}}"}][ms % 4]
        options = {"max_tokens": 3000, "ignore_eos": "regex" not in options} | options
        aborted = server.client.generate([1] * 500, **options)
        timed = server.client.generate([2] * 500, allotted_time_ms=ms, **options)
        aborted.abort()
        for result, reason in ((aborted, "cancelled"), (timed, "timeout")):
            assert {output.finish_reason for output in result.result(60).outputs} == {reason}
            assert len(result.outputs) == options.get("n", options.get("beam_width", 1))


@each_server
def test_every_response_has_the_client_id(server):
    request = make_request([1], {"max_tokens": 3, "streaming": True, "client_id": 2**64 - 1})
    assert {response.client_id for response in server.inference.Generate(request)} == {2**64 - 1}


@pytest.mark.parametrize("server", ["tiny_fleet"], indirect=True)
def test_over_http(server):
    (choice,) = server.complete(prompt="a", allotted_time_ms=1000, **SLOW)["choices"]
    assert (choice["finish_reason"], bool(choice["token_ids"])) == ("timeout", True)

    chunks = server.openai.completions.create(
        model="tiny", prompt=["a", "b"], stream=True, extra_body=SLOW
    )
    assert server.http("/abort_request", {"rid": next(chunks).id}) == (200, {"num_aborted": 2})
    assert [r for chunk in chunks if (r := chunk.choices[0].finish_reason)] == ["cancelled"] * 2

    body = {"text": "a", "user_rid": "mine", "sampling_params": SLOW}
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.http, "/generate", body)
        wait_until(lambda: server.http("/abort_request", {"rid": "mine"})[1]["num_aborted"])
    assert reply.result()[1]["meta_info"]["finish_reason"]["type"] == "abort"
    assert server.http("/abort_request", {})[0] == 400


def test_the_routers_queue_has_priorities_timeouts_and_aborts(tiny_model, with_plugins):
    with Router("up", tiny_model, "--max-batch-size", 1, env=with_plugins) as fleet:
        client = fleet.ready().client
        hog = client.generate([1], **SLOW)
        next(result for result in hog if len(result.outputs[0].token_ids) > 1)
        queued = []
        for priority in (0, -1, 2, 0):
            queued.append(
                client.generate([1], max_tokens=2, priority=priority, return_perf_metrics=True)
            )
            assert queued[-1].request_id
        late = client.generate([1], n=2, allotted_time_ms=300)
        (unwanted := client.generate([1])).abort()
        assert [(o.finish_reason, o.token_ids) for o in late.result().outputs] == [
            ("timeout", [])
        ] * 2
        assert unwanted.result().outputs[0].finish_reason == "cancelled"
        assert client.embed([[1, 2]]).shape == (1, 64)  # it waits for no generation server

        hog.abort()
        starts = [result.result().outputs[0].perf_metrics.first_token_time for result in queued]
        assert sorted(range(4), key=starts.__getitem__) == [2, 0, 3, 1]
        fleet.wait_until_clean()


def test_abort_needs_a_key(tiny_fleet):
    with pytest.raises(Exception, match="request_id is required"):
        tiny_fleet.inference.Abort(pb.AbortRequest())
