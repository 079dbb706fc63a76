"""The short form of `splitserve chaos`."""

import json
from dataclasses import replace

import pytest
from fleets import run_command

from splitserve.loadtest.chaos.faults import plan_faults
from splitserve.loadtest.chaos.greedy import LOADS
from splitserve.loadtest.chaos.traffic import Findings, Outcome


@pytest.mark.release
@pytest.mark.requires("namespaces")
def test_every_kind_of_fault_leaves_every_answer_as_it_was(tmp_path):
    num_partitions = 2
    files = ("--json", tmp_path / "findings.json", "--log", tmp_path / "log")
    sizes = ("--requests", 400, "--faults", 6, "--partitions", num_partitions, "--greedy", 5)
    run = run_command("chaos", *sizes, "--set=freeze_timeout_s=2", *files, timeout_s=550)
    print((tmp_path / "log").read_text())
    assert run.returncode == 0, run.stdout + run.stderr
    findings = json.loads((tmp_path / "findings.json").read_text())
    assert (findings["num_right"], findings["problems"]) == (400, {})
    assert findings["num_moved"] > 0
    assert sum(map(len, findings["waits_s"].values())) == 6 + num_partitions + 1  # the roll
    assert findings["greedy_statuses"]["200"] > 0
    assert findings["rolled"]["old"] > 0
    assert findings["rolled"]["new"] > 0


def test_a_changed_answer_and_a_failure_are_both_findings():
    findings, calm = Findings(), [Outcome(b"a")] * 3
    findings.add_round("kill", [Outcome(b"a"), Outcome(b"b"), Outcome(failure="Lost.")], calm)
    assert (findings.num_right, findings.problems.total()) == (1, 2)


def test_an_answer_is_either_checkpoints_during_a_roll_and_the_new_ones_after_it():
    findings, (a, b, x, y, mixed) = Findings(), (Outcome(bytes([n])) for n in range(5))
    findings.add_roll([a, y, x, mixed, b], [x, b], old=[a, b], new=[x, y])
    assert findings.rolled == {"old": 1, "new": 2}
    assert findings.problems == {
        "An answer differed. (roll)": 2,
        "An answer differed. (after the roll)": 1,
    }


def test_five_greedy_rounds_have_every_load_and_change_no_fault():
    calm, crowded = (plan_faults(0, 20, 0, num_greedy, 5) for num_greedy in (0, 5))
    assert sorted(name for fault in crowded for name in fault.loads) == sorted(LOADS)
    assert [replace(fault, loads=()) for fault in crowded] == calm
