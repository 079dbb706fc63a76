"""KV across a TCP network, between two network namespaces, while each side is killed."""

import json
import os
import subprocess
import sys

import pytest
import two_hosts
from fleets import answer, make_request

NUM_ROUNDS = int(os.environ.get("SPLITSERVE_TEST_KILL_ROUNDS", "1"))


@pytest.mark.timeout(600 * NUM_ROUNDS)
@pytest.mark.requires("namespaces")
def test_default_takes_ucxx_and_each_side_survives_the_other_dying_mid_transfer(
    tiny_model, oracle, tmp_path
):
    file = tmp_path / "findings.json"
    command = [sys.executable, two_hosts.__file__, tiny_model, file, str(NUM_ROUNDS)]
    subprocess.run(command, check=True)
    findings = json.loads(file.read_text())
    one_round = [
        ["survivor", ""],
        ["new destination", "ucxx"],
        ["source killed", "recompute"],
        ["survivor", ""],
        ["new source", "ucxx"],
    ]
    assert [finding[:2] for finding in findings] == [["plain", "ucxx"], *one_round * NUM_ROUNDS]
    for _, _, prompt, given in findings:
        assert tuple(given) == answer(oracle.generate(make_request(prompt, 8)))
