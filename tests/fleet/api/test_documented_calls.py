"""The docs' own command lines, against the default fleet."""

import re
import subprocess
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[3] / "docs"


@pytest.mark.parametrize(
    ("page", "program", "expected"),
    [
        pytest.param(
            "grpc-and-python.md",
            "grpcurl",
            [
                '"is_final": true',
                '"max_seq_len": 8192',
                "19556",
                '"text": "Hello"',
                '"values"',
                '"num_aborted": 0',
                '"name": "clock"',
                '"session_id": "s"',
                '"num_blocks_per_cache_level"',
            ],
            marks=pytest.mark.requires("grpcurl"),
        ),
        pytest.param(
            "http-api.md", "curl", ['"output_token_logprobs"'], marks=pytest.mark.requires("curl")
        ),
    ],
)
def test_the_documented_commands_run(real_fleet, page, program, expected):
    script = "".join(re.findall(rf"```sh\n({program} .*?)```", (DOCS / page).read_text(), re.S))
    script = script.replace("127.0.0.1:8001", real_fleet.address)
    script = script.replace("127.0.0.1:8000", real_fleet.url)
    output = subprocess.check_output(["bash", "-ec", script], text=True, timeout=300)
    assert [words for words in expected if words not in output] == []
