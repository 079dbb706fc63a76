"""Real connections: to splitserve, and to servers that behave otherwise."""

import asyncio

import pytest
from fleets import HOST, TRANSPORT
from foreign_server import ForeignServer, answer_plainly, begin_stream, chunk, refusal, sse
from ports import free_port

from splitserve.core.utils.errors import SetupError
from splitserve.loadtest.load.limits import Slo
from splitserve.loadtest.load.summary import summarize
from splitserve.loadtest.load.workload import synthetic_workload
from splitserve.loadtest.runs import run_closed_loop, run_open_loop
from splitserve.loadtest.targets.grpc_target import GrpcTarget
from splitserve.loadtest.targets.http_target import HttpTarget, api_base

TARGETS = {
    "http": lambda fleet: HttpTarget(fleet.url),
    "grpc": lambda fleet: GrpcTarget(fleet.address),
}


async def never_answer(request, body):
    await asyncio.Event().wait()


@pytest.mark.parametrize("protocol", TARGETS)
def test_splitserve_is_measured_to_the_token_and_only_planned_prefixes_hit(tiny_fleet, protocol):
    target = TARGETS[protocol](tiny_fleet)
    assert (target.context_length, target.notes) == (4096, [])
    workload = synthetic_workload(4, 100, 12, prefix_length=64)
    for _ in range(2):
        run = run_closed_loop(target, workload.with_new_content(), 1)
        # In blocks, since random prompts can share a token or two by chance.
        assert [record.cached_tokens // 32 for record in run.records] == [0, 2, 2, 2]
    summary = summarize(run)
    assert (summary.completed, summary.prompt_tokens, summary.output_tokens) == (4, 400, 48)
    assert [len(record.token_times_s) for record in run.records] == [12] * 4
    assert (summary.tpot_ms.count, summary.transfer_ms.count) == (4, 4)
    assert summary.transports == {TRANSPORT: 4} and summary.transfer_bytes > 0


@pytest.mark.parametrize("protocol", TARGETS)
def test_splitserves_refusals_are_misses_and_abandoned_requests_are_freed(tiny_fleet, protocol):
    target = TARGETS[protocol](tiny_fleet)
    (record,) = run_open_loop(target, synthetic_workload(1, 4000, 100)).records
    assert record.outcome == "refused" and "maximum context length" in record.error
    long = synthetic_workload(4, 10, 4000).at_rate(1000)
    run = run_open_loop(target, long, give_up_on=Slo(ttft_ms=1e-6))
    assert run.was_stopped and summarize(run).failed == 0
    tiny_fleet.wait_until_clean()


def test_chat_and_text_reach_splitserve(tiny_fleet):
    for target in (
        HttpTarget(tiny_fleet.url, chat=True),
        HttpTarget(tiny_fleet.url, extra_body={"return_token_ids": None}, text=True),
        GrpcTarget(tiny_fleet.address, text=True),
    ):
        (record,) = run_open_loop(target, synthetic_workload(1, 10, 20)).records
        assert len(record.token_times_s) == 20 and record.num_prompt_tokens > 20  # one for a byte


def test_an_open_loop_does_not_wait_for_answers_or_send_early(server):
    target, all_came = HttpTarget(server.url), asyncio.Barrier(120)  # over aiohttp's usual limit

    async def answer(request, body):
        await all_came.wait()
        return await answer_plainly(request, body)

    server.answer, workload = answer, synthetic_workload(120, 4, 2).at_rate(1000)
    records = run_open_loop(target, workload, timeout_s=30).records
    assert [record.scheduled_s for record in records] == [spec.time_s for spec in workload.requests]
    assert all(r.is_completed and r.sent_s >= r.scheduled_s for r in records)


def test_a_closed_loop_keeps_exactly_its_clients_busy(server):
    target, all_came = HttpTarget(server.url), asyncio.Barrier(3)

    async def answer(request, body):
        await all_came.wait()
        return await answer_plainly(request, body)

    server.answer = answer
    records = run_closed_loop(target, synthetic_workload(9, 4, 2), 3, timeout_s=30).records
    assert [record.outcome for record in records] == ["completed"] * 9
    running = [sum(r.sent_s <= record.sent_s < r.ended_s for r in records) for record in records]
    assert max(running) == 3


def test_every_way_to_fail_is_a_miss(server):
    async def hang_up(request, body):
        response = await begin_stream(request)
        await response.write(sse(chunk()))
        await asyncio.sleep(0.05)
        request.transport.close()
        return response

    def status(code):
        return lambda request, body: asyncio.sleep(0, refusal(code, "No."))

    target = HttpTarget(server.url)
    answers = iter([status(429), status(500), status(200), hang_up, never_answer, answer_plainly])
    server.answer = lambda request, body: next(answers)(request, body)
    run = run_closed_loop(target, synthetic_workload(6, 4, 2), 1, timeout_s=1)
    outcomes = ["refused", "failed", "failed", "cut_short", "timed_out", "completed"]
    assert [record.outcome for record in run.records] == outcomes
    assert run.records[0].error == "HTTP 429: No."
    assert Slo().share_met(run) == 1 / 6


def test_a_probe_stops_when_it_can_no_longer_be_good_and_not_before(server):
    target, limits = HttpTarget(server.url), Slo(ttft_ms=60_000)
    server.answer = lambda request, body: (
        asyncio.sleep(0, refusal(429, "No."))
        if len(server.bodies) == 1
        else answer_plainly(request, body)
    )
    server.bodies.clear()
    run = run_open_loop(target, synthetic_workload(10, 4, 2).at_rate(30), give_up_on=limits)
    assert not run.was_stopped and limits.share_met(run) == 0.9

    server.answer = never_answer  # so only the wait for a first token can show the misses
    run = run_open_loop(target, synthetic_workload(10, 4, 2).at_rate(30), give_up_on=Slo(20))
    assert run.was_stopped and {record.outcome for record in run.records} == {"abandoned"}


def test_a_strict_server_gets_only_what_it_accepts(server):
    known = {"model", "prompt", "max_tokens", "stream", "temperature", "stream_options"}

    async def answer(request, body):
        if body.keys() - known or not isinstance(body["prompt"], str):
            return refusal(400, "Unrecognized request argument.")
        return await answer_plainly(request, body)

    server.answer = answer
    target = HttpTarget(server.url)
    assert summarize(run_closed_loop(target, synthetic_workload(2, 5, 3), 2)).output_tokens == 6
    assert server.bodies[-1].keys() == known and server.bodies[-1]["model"] == "foreign"
    assert "refuses ignore_eos" in target.notes[0] and "refuses token ids" in target.notes[1]


def test_a_chat_only_server_with_a_key_says_what_it_needs(server):
    async def answer(request, body):
        if request.headers.get("authorization") != "Bearer secret":
            return refusal(401, "Who are you?")
        if "chat" not in request.path:
            return refusal(404, "No such route.")
        if "max_tokens" in body:
            return refusal(400, "Use max_completion_tokens.")
        return await answer_plainly(request, body)

    server.answer, server.models = answer, None
    with pytest.raises(SetupError, match=r"Who are you.*--api-key"):
        HttpTarget(server.url)
    with pytest.raises(SetupError, match="add --chat"):
        HttpTarget(server.url, api_key="secret")
    target = HttpTarget(server.url, api_key="secret", chat=True, model="mine")
    assert summarize(run_open_loop(target, synthetic_workload(1, 5, 3))).output_tokens == 3
    assert server.bodies[-1]["model"] == "mine"


def test_llama_cpps_context_length_is_read_and_no_connection_is_reused(server):
    async def answer(request, body):
        connections.append(request.transport)
        return await answer_plainly(request, body)

    server.answer, connections = answer, []
    server.models = [{"id": "gguf", "meta": {"n_ctx": 512, "n_ctx_train": 8192}}]
    target = HttpTarget(server.url)
    run_closed_loop(target, synthetic_workload(3, 5, 3), 1)
    assert (target.context_length, len(set(connections))) == (512, len(server.bodies))


def test_a_server_can_be_on_a_unix_socket(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    with ForeignServer(unix_socket="peer"):
        target = HttpTarget("http://localhost", unix_socket="peer")
        assert summarize(run_open_loop(target, synthetic_workload(1, 5, 3))).completed == 1


@pytest.mark.parametrize("kind", [HttpTarget, GrpcTarget])
def test_no_server_is_one_line_with_a_hint(kind):
    with pytest.raises(SetupError, match="splitserve up"):
        kind(f"{HOST}:{free_port(HOST)}")


@pytest.mark.parametrize(
    ("url", "base"),
    [
        ("host:1/", "http://host:1/v1"),
        ("https://host/v1/", "https://host/v1"),
        ("http://host/v1/chat/completions", "http://host/v1"),
        ("http://host/v3", "http://host/v3"),
    ],
)
def test_a_url_can_be_spelled_in_the_usual_ways(url, base):
    assert api_base(url) == base


def test_idle_time_is_skipped_but_never_while_a_request_is_open(server):
    async def answer_slowly(request, body):
        await asyncio.sleep(0.3)
        return await answer_plainly(request, body)

    target, server.answer = HttpTarget(server.url), answer_slowly
    hours_apart = synthetic_workload(3, 4, 2, burstiness=float("inf")).with_time_scale(3600)
    records = run_open_loop(target, hours_apart, skips_idle_time=True).records
    assert [record.scheduled_s for record in records] == [0, 3600, 7200]
    assert all(0.25 < record.ttft_s < 600 for record in records)
