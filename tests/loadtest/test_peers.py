"""The arithmetic and the verdicts of `make bench-peers`. No peer is started."""

import contextlib
import json
from dataclasses import asdict
from types import SimpleNamespace

import plot
import pytest
import vs_peers
from peers import goodput, speed
from peers.comparison import Comparison, Race
from peers.contenders import DEFAULT, MIXED, Contender
from peers.prose import workload_of
from peers.rows import MEMORY_BASE, START_BASE, Figure, format_table, read_rows
from peers.sizes import FAST_MODEL, QUICK

from splitserve.core.utils.errors import SetupError
from splitserve.loadtest.load.records import RequestRecord

pytestmark = pytest.mark.unit

PEERS = {"llama.cpp": 40, "vLLM": 50, "OpenVINO": 20}


def figure(values):
    made = Figure("", "")
    made.add({name: [value] for name, value in values.items()})
    return made


def verdict(key, values):
    return read_rows({key: figure(values)})[key].verdict


def test_speeds_count_tokens_and_gaps_are_between_chunks():
    record = RequestRecord(0, 9, token_times_s=[1, 1, 4, 4, 4, 5, 7, 7, 9], num_output_tokens=9)
    assert speed.decode_rate(record) == 7 / 8
    assert speed.first_gap_ratio(record) == 3 / 2
    assert speed.gaps_during([record], 4.5, 6) == [1, 2]


def test_the_best_peer_is_the_fastest_or_the_steadiest():
    assert verdict("stream", {"default": 100, **PEERS}) == "met"
    assert verdict("stream", {"default": 99, **PEERS}) == "MISSED"
    assert verdict("gap", {"default": 2.5, "mixed, chunks of 32": 3, **PEERS}) == "met"
    assert verdict("gap", {"default": 2.6, "mixed, chunks of 32": 3, **PEERS}) == "MISSED"


def test_a_row_is_not_met_while_a_server_is_left_out():
    assert verdict("stream", {"default": 100, "vLLM": 50}) == "incomplete"
    assert verdict("stream", {"default": 99, "vLLM": 50}) == "MISSED"
    assert verdict("prefill", {"default": 100, **PEERS}) == "incomplete"
    rows = read_rows({}).values()
    assert [row.verdict for row in rows] == ["not measured"] * 10
    assert len(format_table(rows, are_judged=True).splitlines()) == 12


def test_ratios_of_the_rows_that_have_baselines_of_their_own():
    ours = {"default": 10, "default, int8": 10.1, "default, int4": 11}
    rows = read_rows(
        {
            "prefill": figure({"default": 100, "default, int8": 160}),
            "int4": figure({"default, int4": 60, "llama.cpp, Q4_0": 40}),
            "perplexity": figure({**ours, "llama.cpp": 20, "llama.cpp, Q4_0": 25}),
            "memory": figure({"default": 3, MEMORY_BASE: 2}),
            "start": figure({"default": 2, START_BASE: 8}),
        }
    )
    ratios = [c.ratio for key in ("int8", "int4", "memory", "start") for c in rows[key].checks]
    assert ratios == pytest.approx([1.6, 1.01, 1.5, 0.88, 1.5, 0.25])


class TwoAtATime:
    capacity = 2

    def __init__(self):
        self.up = set()

    @contextlib.contextmanager
    def turn(self, contender):
        self.up.add(contender)
        assert len(self.up) <= self.capacity
        yield SimpleNamespace(contender=contender, start_s=1, memory_bytes=1)

    def stop(self, *contenders):
        self.up -= set(contenders)


def test_rivals_meet_the_default_fleet_in_groups_and_one_may_fail(capsys):
    servers, broken, peer = TwoAtATime(), Contender("OpenVINO"), Contender("vLLM")

    def measure(server, workload):
        if server.contender == broken:
            raise SetupError("it crashed")
        drift = 0.5 if peer in servers.up else 1
        return drift * {DEFAULT: 100, MIXED: 80, peer: 25}[server.contender]

    comparison = Comparison(servers, QUICK, ["stream"], [], lambda figures: None)
    race = Race("stream", [MIXED, broken, peer], 2, lambda: workload_of([], 1), measure)
    comparison._hold(DEFAULT, [race])
    assert comparison.figures["stream"].ratios == {"mixed": 1.25, "vLLM": 4}
    assert comparison.failed == {broken}
    assert "FAILED: OpenVINO: it crashed" in capsys.readouterr().out


@pytest.mark.parametrize("best_size", [16, 32, 64])
def test_goodput_finds_the_largest_chunks_that_keep_gaps_short(monkeypatch, best_size):
    def probe(contender, rate):
        is_uneven = contender.chunk_size > best_size
        return float(not is_uneven and rate <= 2.5 * contender.chunk_size / best_size), is_uneven

    speeds, servers = goodput.Unloaded(150, 3000), SimpleNamespace(stop=lambda *each: None)
    search = goodput.GoodputSearch(servers, FAST_MODEL, speeds)
    monkeypatch.setattr(search, "_probe", probe)
    assert search.limits.itl_ms == pytest.approx(20)
    tuned, found = search.run(MIXED, speeds)
    assert tuned.chunk_size == best_size
    assert found.rate <= 2.5 < found.bad_rate <= 1.2 * found.rate


def test_the_plot_shows_each_server_against_the_best_peer():
    figures = {
        key: asdict(figure({"default": 10, **PEERS})) for key in ("stream", "gap", "goodput")
    }
    figures["goodput"]["rounds"]["OpenVINO"] = [0]
    scores = [list(plot.against_best_peer(*item).values()) for item in figures.items()]
    assert scores == [[0.2, 0.8, 1, 0.4], [0.5, 2, 2.5, 1], [0.2, 0.8, 1, 0]]
    assert plot.draw("model", figures).count('class="bar"') == 12


@pytest.mark.parametrize("content", ["[1]", "not JSON", json.dumps({"model": [{"title": ""}]})])
def test_a_file_from_elsewhere_is_not_overwritten(tmp_path, content):
    (path := tmp_path / "peers.json").write_text(content)
    with pytest.raises(SetupError, match="not from this benchmark"):
        vs_peers.read_results(path)
