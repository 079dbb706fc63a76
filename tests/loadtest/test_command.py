"""`splitserve bench` against servers that are already running."""

import asyncio
import json
import re
import shlex
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from fleets import SPLITSERVE, wait_until
from foreign_server import answer_plainly, begin_stream, chunk, refusal, sse
from hypothesis import example, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from splitserve.cli.main import app
from splitserve.core.utils.errors import SetupError
from splitserve.loadtest.charts import bar_chart, xy_chart


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Runs the command in this process. Returns its exit status, what it printed, and its JSON."""
    monkeypatch.chdir(tmp_path)

    def run(flags):
        arguments = ["bench", "--json", "out.json", *shlex.split(flags)]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        return result.exit_code, result.stdout, json.loads((tmp_path / "out.json").read_text())

    return run


def test_with_no_flags_it_measures_a_fleet(bench, tiny_fleet):
    status, table, report = bench(f"--url {tiny_fleet.url}")
    assert (status, report["format_version"], report["completed"], report["failed"]) == (
        0,
        1,
        20,
        0,
    )
    # The warm-up left no block to find. Random prompts can share a token or two by chance.
    assert {r["cached_tokens"] // 32 for r in report["results"][0]["requests"]} == {0}
    assert all(row in table for row in ("First token", "Hand-off gap", "KV transfer"))


def test_a_trace_is_replayed_over_grpc_scaled_and_fitted(bench, tiny_fleet, tmp_path):
    rows = [(0, 1024, 40, [0, 1]), (800, 40_000, 40, [0, *range(2, 80)])]
    keys = ("timestamp", "input_length", "output_length", "hash_ids")
    lines = (json.dumps(dict(zip(keys, row, strict=True))) for row in rows)
    (tmp_path / "trace").write_text("\n".join(lines))
    flags = "--trace trace --time-scale 0.25 --length-scale 0.125 --ttft-ms 60000 --itl-ms 60000"
    _, table, report = bench(f"--url grpc://{tiny_fleet.address} {flags} --warm-up 0")
    (result,) = report["results"]
    sent = [(r["scheduled_s"], r["num_prompt_tokens"], r["max_tokens"]) for r in result["requests"]]
    assert sent == [(0, 128, 5), (0.2, 4096 - 5, 5)]
    assert result["share_met"] == 1 and "1 of 2 requests need more than the 4,096" in table


def test_a_search_sends_new_content_in_the_same_pattern_for_each_probe(bench, server):
    async def answer(request, body):
        num_measured = sum(each["max_tokens"] == 9 for each in server.bodies)
        if body["max_tokens"] == 9 and 20 < num_measured <= 22:  # the third probe's first two
            return refusal(429, "Too fast.")
        return await answer_plainly(request, body)

    server.answer = answer
    flags = "--goodput --ttft-ms 60000 --rate 50 --max-probes 3 --html out.html"
    workload = "--requests 10 --input-length 20-900 --output-length 9"
    status, table, report = bench(f"--url {server.url} {flags} {workload}")
    (result,) = report["results"]
    assert (status, result["goodput"]["rate"], result["goodput"]["bad_rate"]) == (0, 100, 200)
    assert (result["rate"], report["completed"], report["failed"]) == (100, 10, 0)
    assert "met at 50.0, 100; missed at 200" in table and "chance decides" in table
    prompts = [body["prompt"] for body in server.bodies if len(body["prompt"]) >= 20]
    assert len({tuple(prompt[:16]) for prompt in prompts}) == len(prompts)
    assert sorted(map(len, prompts[2:12])) == sorted(map(len, prompts[12:22]))


def test_a_search_starts_from_the_throughput_and_says_when_it_finds_no_bound(bench, server):
    _, table, report = bench(
        f"--url {server.url} --goodput --itl-ms 6e4 --max-probes 2 --requests 9"
    )
    first, second = report["results"][0]["goodput"]["probes"]
    assert second["rate"] == 2 * first["rate"]
    assert "at least" in table and "only a lower bound" in table


def test_a_limit_on_the_time_per_token_stands_alone(bench, tiny_fleet):
    _, table, report = bench(f"--url {tiny_fleet.url} --tpot-ms 6e4 --requests 2 --warm-up 0")
    assert report["limits"] == {"ttft_ms": None, "itl_ms": None, "tpot_ms": 60_000}
    assert (report["results"][0]["share_met"], report["results"][0]["tpot_ms"]["count"]) == (1, 2)
    assert "time per token within 60000 ms" in table and "Time per token" in table


def test_prompts_and_extra_fields_reach_the_server_for_each_load(bench, server, tmp_path):
    (tmp_path / "mine").write_text('{"messages": [{"role": "user", "content": "Hi"}]}')
    extra = """--extra-body '{"top_k": 4, "temperature": null}'"""
    _, table, report = bench(f"--url {server.url} --prompts mine --chat --concurrency 1,2 {extra}")
    assert [(r["concurrency"], r["completed"]) for r in report["results"]] == [(1, 1), (2, 1)]
    body = server.bodies[-1]
    assert body["messages"][0]["content"].endswith("\nHi") and "2 clients" in table
    assert body["top_k"] == 4 and "temperature" not in body


def test_failures_and_short_outputs_are_told_and_a_servers_words_are_harmless(
    bench, server, tmp_path
):
    async def answer(request, body):
        if len(server.bodies) % 2 == 0:
            return refusal(503, "<script>[bold]\x1b[2J" + "long " * 50)
        response = await begin_stream(request)
        await response.write(sse(chunk("a", "stop")))
        return response

    server.answer, server.models = answer, [{"id": "<img src=x>" * 20}]
    status, table, report = bench(f"--url {server.url} --rate 200,400 --requests 4 --html out.html")
    assert (status, report["completed"], report["failed"]) == (0, 4, 4)
    assert "2 refused. The first: HTTP 503: <script>[bold]?[2J" in table
    assert "2 of 2 outputs ended before max_tokens" in table
    assert max(map(len, table.splitlines())) <= 100
    page = (tmp_path / "out.html").read_text()
    assert "&lt;script&gt;" in page and not re.search(r"<script|<img|<link|url\(|@import", page)
    charts = re.findall(r"<svg.*?</svg>", page, re.DOTALL)
    assert "Time to first token" in [ElementTree.fromstring(c).get("aria-label") for c in charts]


def test_a_server_that_completes_nothing_is_exit_status_1(bench, server):
    server.answer = lambda request, body: (
        answer_plainly(request, body)
        if len(server.bodies) == 1
        else asyncio.sleep(0, refusal(500, "No."))
    )
    status, _, report = bench(f"--url {server.url} --requests 3 --html out.html")
    assert (status, report["completed"], report["failed"]) == (1, 0, 3)


def test_ctrl_c_keeps_what_was_measured(server, tmp_path):
    server.answer = lambda request, body: (
        answer_plainly(request, body) if len(server.bodies) <= 3 else asyncio.Event().wait()
    )
    flags = f"--url {server.url} --concurrency 1 --warm-up 0 --json out.json"
    with subprocess.Popen([SPLITSERVE, "bench", *flags.split()], cwd=tmp_path) as process:
        try:
            wait_until(lambda: len(server.bodies) == 4, 60)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["completed"], report["failed"], report["is_complete"]) == (2, 0, False)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--url URL --fleets 1M", "--fleets cannot be used with --url"),
        ("--url URL --rate 1 --concurrency 2", "--concurrency cannot be used with --rate"),
        ("--url URL --trace t --input-length 5", "--trace cannot be used with --input-length"),
        ("--url URL --time-scale 0", "--time-scale needs --trace"),
        ("--url URL --goodput", "--goodput needs --ttft-ms or --itl-ms"),
        ("--url URL --goodput --itl-ms 1 --rate 1,2", "takes one --rate"),
        ("--url URL --max-num-tokens 64", "--max-num-tokens needs --fleets"),
        ("--url URL --ttft-ms nan", "--ttft-ms must be a number above 0"),
        ("--url URL --rate 0", "--rate takes numbers above 0"),
        ("--url URL --input-length 9-3", "--input-length takes tokens"),
        ("--url URL --prefix-length 129", "more than the shortest prompt's 128 tokens"),
        ("--url URL --extra-body [1]", "takes a JSON object"),
        ("""--url URL --extra-body '{"stream": false}'""", "cannot set stream"),
        ("--url URL --trace t --rate 1", "All 2 requests come at the same moment"),
        ("--url URL --trace missing", "Cannot read missing"),
        ("--url URL --prompts p", "has messages, which need --chat"),
        ("--url URL --html no/such.html", "Cannot write --html no/such.html"),
        ("--url URL --trace t --html t", "would overwrite"),
        ("--url grpc://nowhere --chat", "--chat is for HTTP only"),
        ("--url grpc://nowhere", "is not grpc://HOST:PORT"),
        ("--url http://127.0.0.1:port", "Give http://HOST:PORT"),
        ("--fleets 1M --set port=1", "--set port has no place here"),
        ("--fleets 1M,2P:tp0+1D:tp8", "2P:tp0+1D:tp8: tensor_parallel_size cannot be 0"),
        ("--fleets 1M,1M:max_tokenz=1", "Unknown setting mixed_servers.max_tokenz"),
    ],
)
def test_nonsense_is_refused_by_name_before_anything_runs(bench, server, tmp_path, flags, message):
    (tmp_path / "t").write_text("Timestamp,Request tokens,Response tokens\n1,1,1\n1,1,1\n")
    (tmp_path / "p").write_text('{"messages": [{"role": "user", "content": "Hi"}]}')
    with pytest.raises(SetupError, match=re.escape(message)):
        bench(flags.replace("URL", server.url))
    assert not server.bodies and not (tmp_path / "out.json").exists()


def points_of(group):
    """The vertices of the path in one of a chart's groups."""
    path = group.find("{*}path")
    steps = "" if path is None else path.get("d", "")
    return [(float(x), float(y)) for x, y in re.findall(r"[ML] (\S+) (\S+)", steps)]


@settings(max_examples=20, deadline=None)
@given(st.lists(st.none() | st.just(0) | st.floats(1e-6, 1e9), min_size=1, max_size=5))
@example([None])
@example([0])
@example([1e-6, None, 1e9])
def test_any_figures_make_a_standalone_chart_with_bars_in_proportion(values):
    known = [value for value in values if value is not None]
    svg = ElementTree.fromstring(bar_chart("a < b", ["&"] * len(values), {'"<': values}))
    bars = [points_of(bar) for bar in svg.iterfind(".//{*}g[{*}title]")]
    heights = [max(y for _, y in bar) - min(y for _, y in bar) for bar in bars]
    scale = max(heights, default=0) / (max(known, default=0) or 1)
    assert heights == pytest.approx([value * scale for value in known], abs=0.2)
    points = {"a": [(value, value) for value in known], "<b>": []}
    curves = ElementTree.fromstring(xy_chart("t", points, x_label="x", unit="y", is_log_x=True))
    assert len(points_of(curves.find(".//{*}g[@class='series']"))) == len(known)


def test_names_in_a_chart_stay_text_and_no_gui_backend_is_loaded():
    names = ["$a^$ and $\\b$", "_first", '<g id="bar"><b>&amp;', "模型"]
    svg = ElementTree.fromstring(bar_chart(names[0], names, dict.fromkeys(names, (1, 2, 3, 4))))
    texts = [text.text for text in svg.iterfind(".//{*}text")]
    assert [texts.count(name) for name in names] == [3, 2, 2, 2]
    assert "matplotlib.pyplot" not in sys.modules
