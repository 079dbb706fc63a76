"""The parts of monitoring that need no fleet."""

import asyncio
import json
import socket
import sys
import time
from types import SimpleNamespace

import prometheus_client
import pytest
from prometheus_client.parser import text_string_to_metric_families

from splitserve.cluster.local import share_out
from splitserve.core.config.loading import load_settings
from splitserve.core.config.server import OtlpConfig
from splitserve.core.config.settings import ServerSettings
from splitserve.core.observability.metrics import Histogram, counter, gauge, write_metrics
from splitserve.core.observability.monitor import Monitor
from splitserve.core.observability.records import RequestRecord
from splitserve.core.observability.tracing import make_tracer
from splitserve.core.utils.errors import SetupError
from splitserve.v1.inference_pb2 import PerfMetrics, Request
from splitserve.v1.metrics_pb2 import Origin


def serve(monitor, request_id):
    metrics = PerfMetrics(arrival_time=time.time(), last_token_time=time.time())
    tracker = monitor.track(Origin(request_id=request_id), metrics.arrival_time, "model")
    tracker.end(RequestRecord(request_id, Request(), metrics, 0, 0, "stop"))


def test_a_bucket_includes_its_bound_and_tokens_share_a_gap():
    histogram = Histogram([1, 2])
    for total, count in ((1, 1), (6, 4), (9, 1)):
        histogram.observe(total, count)
    lines = write_metrics([({}, [histogram.metric("gap", "")])]).decode().splitlines()
    assert lines[2:7] == [
        'gap_bucket{le="1.0"} 1.0',
        'gap_bucket{le="2.0"} 5.0',
        'gap_bucket{le="+Inf"} 6.0',
        "gap_count 6.0",
        "gap_sum 16.0",
    ]


def test_a_scrape_is_the_text_that_prometheus_client_would_write():
    odd, histogram = 'a"\\\n{é},', Histogram([0.5])
    histogram.observe(1e9)
    metrics = [histogram.metric("gap", odd), counter("ends_total", "", ("kind", {odd: 1e9}))]
    metrics.append(gauge("level", "", float("inf")))
    text = write_metrics([({"role": role, "address": odd}, metrics) for role in "ab"])
    families = list(text_string_to_metric_families(text.decode()))[:3]
    assert [len(family.samples) for family in families] == [8, 2, 2]
    assert families[1].samples[1].labels == {"role": "b", "address": odd, "kind": odd}
    written = prometheus_client.generate_latest(SimpleNamespace(collect=lambda: families))
    assert text.startswith(written)


def test_only_the_latest_are_kept_even_if_an_observer_fails(caplog):
    monitor = Monitor(ServerSettings(perf_metrics_max_requests=2))
    monitor.observers.insert(0, lambda record: int("a private matter"))
    for request_id in (1, 2, 3):
        serve(monitor, request_id)
        asyncio.run(monitor.recent.to_json("1"))
    entries = json.loads(asyncio.run(monitor.recent.to_json(None)))
    assert [entry["request_id"] for entry in entries] == ["2", "3"]
    assert "ValueError" in caplog.text
    assert "private" not in caplog.text


@pytest.mark.parametrize("url", ["grpc://{}", "http://{}/v1/traces"])
def test_a_dead_collector_gets_one_line_in_the_log(url, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "0.05")
    for name in ("MAX_QUEUE_SIZE", "MAX_EXPORT_BATCH_SIZE"):
        monkeypatch.setenv(f"OTEL_BSP_{name}", "2")
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))  # and never listens
        config = OtlpConfig(otlp_traces_endpoint=url.format(f"127.0.0.1:{dead.getsockname()[1]}"))
        monitor = Monitor(ServerSettings(), make_tracer(config, "router"))
        for request_id in range(100):
            serve(monitor, request_id)
        monitor.close()
    (message,) = caplog.messages
    assert message.startswith("Spans may be lost")


def test_tracing_without_its_extra_says_what_to_install(monkeypatch):
    monkeypatch.delitem(sys.modules, "splitserve.core.observability.tracer", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    assert make_tracer(OtlpConfig(), "router") is None
    with pytest.raises(SetupError, match=r"pip install .*\[otlp\]"):
        make_tracer(OtlpConfig(otlp_traces_endpoint="localhost:4317"), "router")


@pytest.mark.parametrize("endpoint", ["''", "ftp://host", "host:port", "http://", "a b:1"])
def test_a_bad_collector_is_refused_by_name(endpoint):
    with pytest.raises(SetupError, match=r"otlp_config\.otlp_traces_endpoint cannot be"):
        load_settings(sets=[f"otlp_config.otlp_traces_endpoint={endpoint}"])


def test_up_gives_each_worker_a_metrics_port_of_its_own():
    settings = load_settings(sets=["metrics_port=9400", "mixed_servers.metrics_port=9500"])
    workers = share_out(settings, {"context": 2, "generation": 1, "mixed": 1, "encoder": 0}, [])
    assert [worker.settings.metrics_port for worker in workers] == [9400, 9401, 9402, 9500]
