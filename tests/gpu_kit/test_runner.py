"""The runner, with made-up stages."""

import json
import os
import shutil
import subprocess
import sys
import time

import psutil
import pytest
from fleets import wait_until
from gpu_kit import log, plan
from gpu_kit.manifest import Manifest, this_python
from gpu_kit.paths import BENCHMARKS
from gpu_kit.plan import Stage
from gpu_kit.runner import Run

PRELUDE = """
import json, os, signal, subprocess, sys, time
from pathlib import Path
from report import Targets
targets = Targets(Path(sys.argv[1]))
def start(**options):
    return subprocess.Popen(["sleep", "600"], **options).pid
"""
LEAVES_TWO = "targets.note('in', start()); targets.note('out', start(start_new_session=True))"


def run_stages(folder, budget_s=60, **scripts):
    def command_of(stage, figures_file):
        return [sys.executable, "-c", PRELUDE + scripts[stage.name], str(figures_file)]

    environment = os.environ | {"SUMMARY": str(folder / "summary.json")}
    # Only the first is ever meant to run out of time.
    stages = [Stage(name, 60 if index else budget_s, "") for index, name in enumerate(scripts)]
    total_s = sum(stage.budget_s for stage in stages)
    Run(folder, folder / "work", command_of, environment, total_s).run(stages)
    return json.loads((folder / "summary.json").read_text())


def values(stage):
    return {name: figure["value"] for name, figure in stage["figures"].items()}


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_stage_that_fails_or_crashes_does_not_stop_the_next(tmp_path):
    summary = run_stages(
        tmp_path,
        raises="targets.note('before', 1); raise ValueError('no good')",
        crashes="os.kill(os.getpid(), signal.SIGKILL)",
        complains="targets.fail('wrong tokens')",
        slow="targets.at_least('speed', 1.0, 2, 'GB/s'); targets.skip('peer', 'not here')",
    )
    raises, crashes, complains, slow = summary["stages"]
    assert [stage["passed"] for stage in summary["stages"]] == [False, False, False, True]
    assert (summary["passed"], summary["rehearsal"]) == (False, False)
    assert raises["problems"] == ["It ended with status 1: ValueError: no good"]
    assert values(raises) == {"before": 1}
    assert "status -9" in crashes["problems"][0]
    assert (crashes["figures"], complains["problems"]) == ({}, ["wrong tokens"])
    figure = {"value": 1.0, "unit": "GB/s", "target": "at least 2", "met": False}
    assert (slow["figures"], slow["not_run"]) == ({"speed": figure}, {"peer": "not here"})
    assert "Traceback" in (tmp_path / "log.txt").read_text()


def test_a_stage_that_hangs_is_killed_with_all_that_it_started(tmp_path):
    hang = f"signal.signal(signal.SIGTERM, signal.SIG_IGN); {LEAVES_TWO}; time.sleep(600)"
    with subprocess.Popen(["sleep", "600"]) as bystander:
        hangs, after = run_stages(tmp_path, budget_s=3, hangs=hang, after="pass")["stages"]
        has_survived = bystander.poll() is None
        bystander.kill()
    assert has_survived
    assert hangs["problems"] == ["It was killed at its deadline of 3 s."]
    assert 3 <= hangs["seconds"] < 30
    assert (hangs["passed"], after["passed"]) == (False, True)
    wait_until(lambda: [*map(is_alive, values(hangs).values())] == [False, False], 2)


def test_a_stage_ends_with_its_own_process_though_others_hold_its_output(tmp_path):
    (stage,) = run_stages(tmp_path, leaves=LEAVES_TWO)["stages"]
    assert stage["passed"] and stage["seconds"] < 30
    wait_until(lambda: [*map(is_alive, values(stage).values())] == [False, False], 2)


def test_the_summary_is_replaced_before_the_first_stage_and_after_each(tmp_path):
    (path := tmp_path / "summary.json").write_text("an earlier run's")
    with path.open() as earlier:
        look = "targets.note('seen', Path(os.environ['SUMMARY']).read_text())"
        last = run_stages(tmp_path, a=look, b=look)
        assert earlier.read() == "an earlier run's"  # so no reader ever sees half of one
    summaries = [*(json.loads(values(stage)["seen"]) for stage in last["stages"]), last]
    assert [[stage["name"] for stage in s["stages"]] for s in summaries] == [[], ["a"], ["a", "b"]]
    assert [s["pending"] for s in summaries] == [["a", "b"], ["b"], []]
    assert [s["passed"] for s in summaries] == [False, False, True]


def test_the_log_keeps_the_ends_of_each_stage_and_never_outgrows_its_limit(tmp_path):
    for number in range(12):
        stage = log.StageLog(path := tmp_path / "log.txt", f"stage {number}")
        for data in (b"first words", *[b"." * (1 << 16)] * 40, b"last words"):
            stage.write(data)
        stage.close()
        assert path.stat().st_size <= log.LIMIT_BYTES < 16 << 20
    text = path.read_text()
    assert "stage 0 " not in text
    assert "stage 11 =====\nfirst words" in text and text.endswith("last words")
    assert "bytes are left out" in text


@pytest.mark.parametrize("stages", [plan.USUAL, plan.STAGES, plan.OPTIONAL])
def test_if_every_stage_hangs_each_has_a_turn_within_ten_minutes(stages):
    budgets_s, spent_s = [stage.budget_s for stage in stages], 0
    for index, budget_s in enumerate(budgets_s):
        allowed_s = plan.time_allowed_s(budgets_s[index:], plan.TOTAL_S - spent_s)
        assert allowed_s >= 0.4 * budget_s
        spent_s += allowed_s + 7  # the longest that killing it takes
    assert spent_s < 600


def test_time_that_a_stage_leaves_goes_to_the_next():
    assert plan.time_allowed_s([100, 50], left_s=150) == 100
    assert plan.time_allowed_s([100, 50], left_s=200) == 150
    assert plan.time_allowed_s([100], left_s=570) == 300


def test_stages_are_chosen_by_name_or_number_and_the_optional_ones_only_so():
    assert [stage.name for stage in plan.choose(["sanitizer", "4", "steps"])] == [
        "steps",
        "sanitizer",
    ]
    assert len(plan.choose([])) == 7


class TestTheCommand:
    @pytest.fixture
    def tree(self, tmp_path):
        """As much of a source tree as the runner reads, with a kit for another Python."""
        for folder in (".gpu-kit", "kernels/cpu/csrc", "benchmarks"):
            (tmp_path / folder).mkdir(parents=True)
        shutil.copytree(BENCHMARKS / "gpu_kit", tmp_path / "benchmarks/gpu_kit")
        shutil.copy(BENCHMARKS / "report.py", tmp_path / "benchmarks")
        shutil.copy(BENCHMARKS / "gpu_kit/run", tmp_path / ".gpu-kit")
        for name in ("requirements.lock", "kernels/cpu/csrc/tile.h"):
            (tmp_path / name).write_text("as it was")
        Manifest.of(tmp_path, "3.99", 13).write(tmp_path / ".gpu-kit")
        return tmp_path

    def run(self, tree, *arguments, python=(sys.executable,)):
        command = [*python, ".gpu-kit/run", "out", *arguments]
        process = subprocess.run(command, cwd=tree, capture_output=True, text=True, check=False)
        path = tree / "out/summary.json"
        return process, path.exists() and json.loads(path.read_text())

    def test_an_unknown_stage_is_refused_by_name_before_any_runs(self, tree):
        process, summary = self.run(tree, "steps", "stpes", "9")
        assert (process.returncode, summary) == (2, False)
        assert "no stage 'stpes', '9'. Choose from install, smoke" in process.stderr

    def test_a_later_stage_installs_first_and_says_why_it_cannot(self, tree):
        process, summary = self.run(tree, "layers")
        (stage,) = summary["stages"]
        assert (process.returncode, stage["name"], summary["warnings"]) == (1, "layers", [])
        assert f"make gpu-kit KIT_PYTHON={this_python()}" in stage["problems"][0]
        assert stage["problems"][0] in process.stdout
        assert sorted(path.name for path in (tree / "out").iterdir()) == ["log.txt", "summary.json"]

    def test_a_python_without_torch_is_told_so(self, tree):
        Manifest.of(tree, this_python(), 13).write(tree / ".gpu-kit")
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", tree / "bare"], check=True)
        process, _ = self.run(tree, "0", python=[tree / "bare/bin/python"])
        assert "lacks torch and pip" in process.stdout

    @pytest.mark.parametrize(
        ("changed", "words"),
        [
            ("requirements.lock", "requirements.lock"),
            ("kernels/cpu/csrc/tile.h", "the C++ kernels"),
        ],
    )
    def test_a_stale_kit_says_so(self, tree, changed, words):
        (tree / changed).write_text("changed")
        process, summary = self.run(tree, "0")
        (warning,) = summary["warnings"]
        assert f"stale: {words} changed" in warning and warning in process.stdout

    def test_a_rehearsal_says_that_it_is_no_gpu_run(self, tree):
        _, summary = self.run(tree, "0", "--rehearsal")
        assert summary["rehearsal"] and "not a GPU run" in summary["warnings"][0]

    def test_a_runner_that_is_stopped_takes_its_stage_with_it(self, tree):
        stage = "import os, time; print('pid', os.getpid(), 'waits'); time.sleep(600)"
        runner = (tree / "benchmarks/gpu_kit/runner.py").read_text()
        runner += f"\n_command = lambda *_: [sys.executable, '-c', {stage!r}]\n"
        (tree / "benchmarks/gpu_kit/runner.py").write_text(runner)
        with subprocess.Popen([sys.executable, ".gpu-kit/run", "out"], cwd=tree) as process:
            path = tree / "out/log.txt"
            wait_until(lambda: path.exists() and "waits" in path.read_text())
            start = time.monotonic()
            process.terminate()
        assert (process.returncode, time.monotonic() - start < 20) == (130, True)
        assert not is_alive(int(path.read_text().split()[-2]))
