"""`/metrics` and `/health_generate`, and deploy/ under a real Prometheus."""

import json
import math
import os
import re
import shutil
import signal
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import grpc
import pytest
import yaml
from fleets import HOST, TRANSPORT, make_request, wait_until
from ports import free_port
from prometheus_client.parser import text_string_to_metric_families
from tiny import random_prompt

ROOT = Path(__file__).parents[3]
DEPLOY = ROOT / "deploy"
RULES = [
    rule
    for group in yaml.safe_load((DEPLOY / "alerts.yml").read_text())["groups"]
    for rule in group["rules"]
]


def get(url):
    with urllib.request.urlopen(url, timeout=60) as response:
        return response.read().decode()


class Scrape:
    def __init__(self, url):
        self.families = list(text_string_to_metric_families(get(url)))
        self.samples = [sample for family in self.families for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum of the series that have these labels."""
        values = [
            sample.value
            for sample in self.samples
            if sample.name == f"splitserve_{name}" and labels.items() <= sample.labels.items()
        ]
        assert values, (name, labels)
        return sum(values)


def scrape(fleet):
    return Scrape(f"{fleet.url}/metrics")


def rises(fleet):
    """A function that gives how much a metric has risen by the time that it is first called."""
    fleet.wait_until_clean()
    scrapes = [scrape(fleet)]

    def rise(name, **labels):
        if len(scrapes) == 1:
            fleet.wait_until_clean()
            scrapes.append(scrape(fleet))
        return scrapes[1](name, **labels) - scrapes[0](name, **labels)

    return rise


@pytest.fixture(scope="module")
def prometheus(tiny_fleet, tmp_path_factory):
    """On the example's own config."""
    folder, address = tmp_path_factory.mktemp("prometheus"), f"{HOST}:{free_port(HOST)}"
    config = (DEPLOY / "prometheus.yml").read_text().replace("15s", "500ms")
    (folder / "prometheus.yml").write_text(config.replace(":8000", f":{tiny_fleet.port}"))
    shutil.copy(DEPLOY / "alerts.yml", folder)
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=warn"]
    command = ["prometheus", *flags, f"--web.listen-address={address}"]
    with subprocess.Popen(command, cwd=folder) as process:
        yield f"http://{address}/api/v1"
        process.kill()


def test_a_request_is_counted_once_by_the_router_and_by_each_worker(tiny_fleet):
    rise = rises(tiny_fleet)
    request = make_request(random_prompt(100, 8801), 40, cache_salt="counted")
    metrics = [tiny_fleet.generate(request).perf_metrics for _ in range(2)]

    assert rise("requests_total") == rise("requests_total", outcome="length") == 2
    assert rise("worker_requests_total", role="context", outcome="handed_off") == 2
    assert rise("worker_requests_total", role="generation", outcome="length") == 2
    assert (rise("prompt_tokens_total"), rise("output_tokens_total")) == (200, 80)
    assert rise("cached_tokens_total") == 96
    assert rise("worker_computed_prompt_tokens_total", role="context") == 104
    assert rise("worker_cache_lookups_total", role="context", result="hit") == 3
    assert rise("decodes_total", transport=TRANSPORT) == 2
    assert rise("inter_token_latency_seconds_count") == 78
    assert rise("inter_token_latency_seconds_bucket", le="+Inf") == 78
    # Its first result has two tokens: the one that it was handed, and its own.
    assert rise("worker_inter_token_latency_seconds_count", role="generation") == 76
    for name in ("time_to_first_token", "queue", "request_duration", "kv_transfer"):
        assert rise(f"{name}_seconds_count") == 2
    durations = sum(m.last_token_time - m.arrival_time for m in metrics)
    assert rise("request_duration_seconds_sum") == pytest.approx(durations)
    assert 0 < rise("time_to_first_token_seconds_sum") < durations
    assert 0 < rise("inter_token_latency_seconds_sum") < durations
    size_bytes = sum(m.kv_cache_size for m in metrics)
    assert rise("kv_transfer_bytes_total") == rise("worker_kv_transfer_bytes_total") == size_bytes
    assert rise("worker_busy_seconds_total", role="generation") > 0


def test_refusals_are_counted_and_no_client_adds_a_series(tiny_fleet):
    def series():
        return [(sample.name, sample.labels) for sample in scrape(tiny_fleet).samples]

    before, rise = series(), rises(tiny_fleet)
    assert tiny_fleet.http("/v1/completions", {"prompt": "a", "model": 'x"}\n'})[0] == 404
    assert tiny_fleet.http("/v1/completions", b"{")[0] == 400
    with pytest.raises(grpc.RpcError):
        tiny_fleet.generate(make_request([], 1))
    tiny_fleet.generate(make_request([1], 1, label="mine", cache_salt="mine", client_id=7))
    assert rise("refusals_total") == rise("refusals_total", reason="invalid") == 3
    assert rise("requests_total") == 1
    assert series() == before


def test_a_worker_serves_what_the_router_says_of_it(tiny_fleet):
    tiny_fleet.complete(prompt="Hello", max_tokens=3)
    tiny_fleet.wait_until_clean()
    whole, (entry,) = scrape(tiny_fleet), tiny_fleet.http("/perf_metrics?limit=1")[1]
    for worker in tiny_fleet.workers():
        url, address = worker["metrics_url"], worker["address"]
        assert url in tiny_fleet.log
        own = Scrape(url)
        for name in ("worker_requests_total", "worker_computed_tokens_total"):
            assert own(name, address=address) == whole(name, address=address) > 0
        assert own("worker_kv_blocks") == worker["blocks"]["total"]
        (own_entry,) = json.loads(get(url.replace("/metrics", "/perf_metrics?limit=1")))
        assert own_entry["request_id"] == entry["request_id"]
    for route, status in (("/v1/models", 404), ("/perf_metrics?limit=%ff", 400)):
        with pytest.raises(urllib.error.HTTPError) as refusal:
            get(url.replace("/metrics", route))
        with refusal.value as response:
            assert response.status == status


def test_a_frozen_worker_does_not_hang_a_scrape(tiny_fleet):
    (worker,) = tiny_fleet.workers("context")
    os.kill(worker["pid"], signal.SIGSTOP)
    try:
        stream = tiny_fleet.inference.Generate(make_request([1], 2))
        stream.initial_metadata()
        metrics = scrape(tiny_fleet)
    finally:
        os.kill(worker["pid"], signal.SIGCONT)
    assert metrics("worker_scraped", role="context") == 0
    assert metrics("worker_scraped", role="generation") == 1
    assert metrics("open_requests") == metrics("open_requests", state="dispatched") == 1
    assert next(stream).result.is_final
    tiny_fleet.wait_until_clean()


def test_the_health_check_crosses_both_fleets_and_is_nobodys_traffic(tiny_fleet):
    rise, recent = rises(tiny_fleet), tiny_fleet.http("/perf_metrics")
    status, reply = tiny_fleet.http("/health_generate")
    assert (status, reply["transport"]) == (200, TRANSPORT)
    ids = [worker["id"] for worker in tiny_fleet.workers()]
    assert [reply["context_server"], reply["generation_server"]] == ids
    for role in ("context", "generation"):
        assert rise("worker_computed_tokens_total", role=role) == 1
    for name in ("requests_total", "output_tokens_total", "time_to_first_token_seconds_count"):
        assert rise(name) == rise(f"worker_{name}") == 0
    assert tiny_fleet.http("/perf_metrics") == recent


def test_every_metric_is_documented(tiny_fleet):
    page = (ROOT / "docs" / "observability.md").read_text()
    for family in scrape(tiny_fleet).families:
        name = re.sub("^splitserve_(worker_)?", "", family.name)
        assert name.startswith("process_") or re.search(f"`{name}(_total)?`", page), name


@pytest.mark.requires("prometheus")
def test_promtool_takes_the_config_the_rules_and_the_metrics(tiny_fleet):
    def promtool(*arguments, **options):
        subprocess.run(["promtool", *arguments], check=True, text=True, **options)

    promtool("check", "config", DEPLOY / "prometheus.yml")
    promtool("check", "rules", DEPLOY / "alerts.yml")
    promtool("check", "metrics", input=get(f"{tiny_fleet.url}/metrics"))


@pytest.mark.requires("prometheus")
def test_every_dashboard_and_alert_query_returns_data(tiny_fleet, prometheus):
    def values(query, time=""):
        options = urllib.parse.urlencode({"query": query, "time": time})
        found = json.loads(get(f"{prometheus}/query?{options}"))["data"]["result"]
        return [float(series["value"][1]) for series in found]

    def time_of_a_full_scrape():
        """One that both workers answered, with traffic since an earlier one."""
        tiny_fleet.generate(make_request(random_prompt(50, 8802), 4))
        query = (
            "timestamp(splitserve_worker_max_sequences)"
            " and rate(splitserve_worker_queue_seconds_count[5m]) > 0"
            " and on () rate(splitserve_kv_transfer_seconds_count[5m]) > 0"
            " and on () rate(splitserve_time_to_first_token_seconds_count[5m]) > 0"
            " and on () rate(splitserve_inter_token_latency_seconds_count[5m]) > 0"
        )
        try:
            times = values(query)
        except urllib.error.URLError:  # it is starting
            return None
        return len(times) == 2 and times[0]

    time = wait_until(time_of_a_full_scrape, 60)
    dashboard = json.loads((DEPLOY / "grafana-dashboard.json").read_text())
    targets = [target for panel in dashboard["panels"] for target in panel.get("targets", ())]
    queries = [t["expr"].replace("$__rate_interval", "5m") for t in targets]
    queries = [query.replace("$job", "splitserve") for query in queries]
    # A healthy fleet sets off no alert, so this asks for what each compares with its threshold.
    queries += [re.fullmatch(r"(?s)(.*) (?:==|>) [\d.]+\s*", rule["expr"])[1] for rule in RULES]
    assert len(queries) > 40
    for query in queries:
        found = values(query, time + 0.001)
        assert found, query
        assert all(map(math.isfinite, found)), query
    variable = dashboard["templating"]["list"][-1]["query"]
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable).groups()
    jobs = json.loads(get(f"{prometheus}/label/{label}/values?match[]={metric}"))
    assert jobs["data"] == ["splitserve"]

    def healths():
        groups = json.loads(get(f"{prometheus}/rules"))["data"]["groups"]
        return [rule["health"] for group in groups for rule in group["rules"]]

    wait_until(lambda: healths() == ["ok"] * len(RULES))
