import json
import re
import subprocess

import psutil
import pytest
from fleets import SPLITSERVE, TRANSPORT, wait_until

from splitserve.cluster.local import count_workers
from splitserve.core.config.loading import load_settings
from splitserve.core.utils.errors import SetupError
from splitserve.loadtest.fleet import parse_fleet, parse_fleets, start_fleet


def test_a_spec_sets_counts_and_each_groups_own_settings():
    text = "1p1d, 2M,2P:max_num_tokens=64+1D:cuda_graph_config={batch_sizes: [1,2]}:tp1"
    shared = ["context_servers.max_num_tokens=128"]
    split, mixed, tuned = (load_settings(sets=[*shared, *s.sets]) for s in parse_fleets(text))
    counts = [tuple(count_workers(settings).values()) for settings in (split, mixed, tuned)]
    assert counts == [(1, 1, 0, 0), (0, 0, 2, 0), (2, 1, 0, 0)]
    assert [worker.max_num_tokens for worker in tuned.workers.values()][:2] == [64, 512]
    assert tuned.workers["generation"].cuda_graph_config.batch_sizes == (1, 2)


def test_parallelism_is_spelled_as_its_settings():
    assert parse_fleet("2P:tp4pp2+1D:tp8").sets[:3] == (
        "context_servers.tensor_parallel_size=4",
        "context_servers.pipeline_parallel_size=2",
        "generation_servers.tensor_parallel_size=8",
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" ", "names no fleet"),
        ("1X", "Cannot read '1X'"),
        ("2P", "needs both a P and a D, or an M"),
        ("1M+1M", "has M twice"),
        ("1M,1M", "names 1M twice"),
        ("1M:fast", "'fast' in the fleet 1M:fast is not tpN, ppN or PATH=VALUE"),
    ],
)
def test_a_bad_spec_is_refused(text, message):
    with pytest.raises(SetupError, match=re.escape(message)):
        parse_fleets(text)


def test_a_fleet_that_cannot_start_says_why(tmp_path):
    with (
        pytest.raises(SetupError, match=r"The fleet 1M did not start: .*config\.json"),
        start_fleet("1M", tmp_path),
    ):
        pass


class Bench:
    """The real command, and every process that it has been seen to start."""

    def __init__(self, *arguments):
        command = [SPLITSERVE, "bench", *map(str, arguments)]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        self.children = []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.communicate()

    def look_for_children(self):
        self.children += (found := psutil.Process(self.process.pid).children(recursive=True))
        return found

    def running_children(self):
        def is_running(child):
            try:
                return child.status() != psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return False

        return list(filter(is_running, self.children))


def test_fleets_run_in_turn_on_the_same_requests_and_leave_nothing(tiny_model, tmp_path):
    names, report = ["1P1D", "1M:max_seq_len=100"], tmp_path / "report.json"
    flags = ["--requests", 6, "--input-length", "40-160", "--output-length", 8, "--json", report]
    with Bench(tiny_model, "--fleets", ",".join(names), "--max-num-tokens", 64, *flags) as bench:
        for line in bench.process.stderr:
            if "starting" in line:
                assert not bench.running_children()
            if "warming up" in line:
                bench.look_for_children()
        assert bench.process.wait() == 0
        assert len(bench.children) >= 2 and not bench.running_children()
    found = json.loads(report.read_text())
    split, mixed = found["results"]
    assert (found["completed"], found["failed"]) == (12, 0)
    assert [split["server"], mixed["server"]] == names
    assert (split["transports"], mixed["transports"]) == ({TRANSPORT: 6}, {"local": 6})
    lengths = [[r["num_prompt_tokens"] for r in result["requests"]] for result in (split, mixed)]
    assert lengths[0] == lengths[1] and max(lengths[0]) == 100 - 8


def test_no_process_outlives_a_bench_that_is_killed(tiny_model):
    with Bench(tiny_model, "--fleets", "1M") as bench:
        wait_until(lambda: len(bench.look_for_children()) >= 2, 60)
        bench.process.kill()
        wait_until(lambda: not bench.running_children(), 60)
