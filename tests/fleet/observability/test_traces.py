"""Traces, as a real OTLP receiver gets them from a 1P1D fleet."""

import json
import os
import signal
import urllib.error
import urllib.request
from types import SimpleNamespace

import grpc
import pytest
from collector import start_collector
from fleets import TRANSPORT, Router, make_request, wait_until
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from splitserve.v1.inference_pb2 import AbortRequest
from splitserve.v1.inference_pb2_grpc import InferenceStub

PARENT = "00f067aa0ba902b7"
PROMPT = "a private matter"
NAMES = ("http", "grpc", "direct", "unsampled", "failed", "moved")
TRACE_IDS = {name: f"{number:032x}" for number, name in enumerate(NAMES, 1)}
MALFORMED = ("x", f"00-{'0' * 32}-{PARENT}-01", "\xff", "0" * 5000)


def parent(name, flags="01"):
    return {"traceparent": f"00-{TRACE_IDS[name]}-{PARENT}-{flags}"}


def post(fleet, headers, **body):
    """Returns the request's id."""
    body = {"prompt": PROMPT, "max_tokens": 5, "ignore_eos": True, "temperature": 0.5} | body
    request = urllib.request.Request(
        f"{fleet.url}/v1/completions", json.dumps(body).encode(), headers
    )
    try:
        response = urllib.request.urlopen(request, timeout=60)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        response.read()
        return response.headers["x-request-id"]


def call(stub, name, max_tokens=5, **fields):
    request = make_request(range(1, 9), max_tokens, streaming=True, **fields)
    return stub.Generate(request, metadata=parent(name).items(), timeout=60)


@pytest.fixture(scope="module")
def run(tiny_model, with_plugins):
    """One fleet's whole life. No span is due before it exits, so all come from the last flush."""
    run = SimpleNamespace(ids={})
    with start_collector() as collector:
        flags = ["--otlp-traces-endpoint", collector.grpc_url, "--served-model-name=tiny"]
        sets = [
            f"generation_servers.otlp_config.otlp_traces_endpoint={collector.http_url}",
            "conditional_disagg_config.max_local_prefill_length=2",
            "health_generate_timeout_s=0.5",
            "context_servers.enable_metrics=false",
        ]
        flags += [f"--set={pair}" for pair in sets]
        env = with_plugins | {"OTEL_BSP_SCHEDULE_DELAY": "999999"}
        with Router("up", tiny_model, *flags, env=env) as fleet:
            send_requests(fleet.ready(), run)
            check_health(fleet, run)
            move_a_request(fleet, run)
            run.log = fleet.log
    run.spans = collector.spans
    return run


def send_requests(fleet, run):
    ids, run.workers = run.ids, fleet.workers()
    ids["http"] = post(fleet, parent("http") | {"tracestate": "vendor=1"})
    ids["grpc"] = str(list(call(fleet.inference, "grpc"))[-1].request_id)
    with grpc.insecure_channel(run.workers[0]["address"]) as channel:
        ids["direct"] = str(list(call(InferenceStub(channel), "direct"))[-1].request_id)
    ids["unsampled"] = post(fleet, parent("unsampled", "00"))
    grammar = {"type": "regex", "regex": f"({PROMPT}"}
    ids["failed"] = post(fleet, parent("failed"), response_format=grammar, ignore_eos=False)
    for index, header in enumerate(MALFORMED):
        ids[header] = post(fleet, {"traceparent": header}, cache_salt=str(index))
    post(fleet, {"traceparent": f"00-{'f' * 32}-{PARENT}-00", "tracestate": "a private header"})


def check_health(fleet, run):
    run.healthy = wait_until(lambda: (reply := fleet.http("/health_generate"))[0] == 200 and reply)
    os.kill(pid := run.workers[1]["pid"], signal.SIGSTOP)
    try:
        run.frozen = fleet.http("/health_generate")
    finally:
        os.kill(pid, signal.SIGCONT)
    fleet.wait_until_clean()


def move_a_request(fleet, run):
    stream = call(fleet.inference, "moved", 4000, logits_post_processor_name="slow")
    run.ids["moved"] = str(next(stream).request_id)
    next(stream)
    wait_until(lambda: not fleet.workers("context")[0]["num_running"])
    assert fleet.http("/admin/drain", {"worker": run.workers[1]["id"]})[1]["ok"]
    wait_until(lambda: fleet.workers("context")[0]["num_running"])
    fleet.inference.Abort(AbortRequest(request_id=int(run.ids["moved"])))
    assert list(stream)[-1].result.perf_metrics.migrations == 1
    with urllib.request.urlopen(f"{fleet.url}/metrics") as response:
        run.metrics = response.read().decode()


def attributes_of(span):
    values = {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in span.attributes}
    (values["outcome"],) = (v.string_value for v in values["gen_ai.response.finish_reasons"].values)
    return values


def trace_of(run, name):
    """Its spans, in the order in which they began."""
    spans = [s for s in run.spans if attributes_of(s.span)["gen_ai.request.id"] == run.ids[name]]
    return sorted(spans, key=lambda each: each.span.start_time_unix_nano)


@pytest.mark.parametrize("name", ["http", "grpc"])
def test_one_trace_joins_the_caller_the_router_and_both_workers(run, name):
    router, context, generation = trace = trace_of(run, name)
    assert [(each.service, each.protocol) for each in trace] == [
        ("splitserve-router", "grpc"),
        ("splitserve-context", "grpc"),
        ("splitserve-generation", "http"),
    ]
    assert {(s.span.name, s.span.trace_id.hex()) for s in trace} == {
        ("llm_request", TRACE_IDS[name])
    }
    assert router.span.parent_span_id.hex() == PARENT
    assert context.span.parent_span_id == generation.span.parent_span_id == router.span.span_id
    assert {s.span.trace_state for s in trace} == {"vendor=1" if name == "http" else ""}
    assert [attributes_of(s.span)["outcome"] for s in trace] == ["length", "handed_off", "length"]
    for span in (router.span, generation.span):
        start, end = span.events
        assert (start.name, end.name) == ("kv_cache_transfer_start", "kv_cache_transfer_end")
        times = [span.start_time_unix_nano, start.time_unix_nano, end.time_unix_nano]
        assert sorted(times) == times
        assert times[-1] < span.end_time_unix_nano


def test_a_span_has_the_gen_ai_attributes_and_no_text(run):
    values = attributes_of(trace_of(run, "http")[0].span)
    expected = {
        "gen_ai.request.model": "tiny",
        "gen_ai.request.max_tokens": 5,
        "gen_ai.request.temperature": 0.5,
        "gen_ai.usage.completion_tokens": 5,
        "splitserve.context_server": run.workers[0]["id"],
        "splitserve.generation_server": run.workers[1]["id"],
        "splitserve.transport": TRANSPORT,
    }
    assert expected.items() <= values.items()
    latencies = [
        values[f"gen_ai.latency.{n}"] for n in ("time_in_queue", "time_to_first_token", "e2e")
    ]
    assert 0 < latencies[0] < latencies[1] < latencies[2]
    assert not any(b"private" in each.span.SerializeToString() for each in run.spans)
    assert "private" not in run.log


def test_a_worker_that_is_called_directly_continues_the_trace(run):
    ((_, service, span),) = trace_of(run, "direct")
    assert (service, span.parent_span_id.hex()) == ("splitserve-context", PARENT)
    assert span.trace_id.hex() == TRACE_IDS["direct"]


def test_a_failure_is_marked(run):
    span = trace_of(run, "failed")[0].span
    assert span.status.code == Status.STATUS_CODE_ERROR
    assert attributes_of(span)["error.type"] == "INVALID_ARGUMENT"


def test_a_malformed_parent_starts_a_new_trace(run):
    for header in MALFORMED:
        router, *workers = (each.span for each in trace_of(run, header))
        assert not router.parent_span_id
        assert [(s.trace_id, s.parent_span_id) for s in workers] == [
            (router.trace_id, router.span_id)
        ] * 2


def test_unsampled_requests_and_health_checks_leave_no_span(run):
    traced = {attributes_of(each.span)["gen_ai.request.id"] for each in run.spans}
    assert traced == set(run.ids.values()) - {run.ids["unsampled"]}


def test_a_moved_request_keeps_its_trace_and_its_id(run):
    router, *attempts = trace_of(run, "moved")
    assert attributes_of(router.span)["splitserve.migrations"] == 1
    assert [attempt.service.split("-")[1] for attempt in attempts] == [
        "context",
        "generation",
        "context",
    ]
    assert {attempt.span.parent_span_id for attempt in attempts} == {router.span.span_id}
    assert "\nsplitserve_migrations_total 1.0\n" in run.metrics


def test_the_health_check_skips_no_fleet_and_fails_when_one_is_frozen(run):
    assert run.healthy[1]["transport"] == TRANSPORT  # short as its prompt is
    status, reply = run.frozen
    assert status == 503
    assert "health_generate_timeout_s (0.5)" in reply["error"]["message"]


def test_a_worker_with_metrics_off_has_no_port_and_no_figures(run):
    assert [bool(worker["metrics_url"]) for worker in run.workers] == [False, True]
    steps = [
        line for line in run.metrics.splitlines() if line.startswith("splitserve_worker_steps")
    ]
    assert ['role="generation"' in line for line in steps] == [True]
