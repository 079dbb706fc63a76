"""What must start quickly, or run where torch is not installed, loads nothing heavy."""

import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("splitserve.cli.main", {"torch", "grpc", "pydantic", "fastapi", "aiohttp"}),
        ("splitserve.cli.serve.up", {"torch"}),
        ("splitserve.cli.serve.worker", {"torch"}),
        (
            "splitserve.cli.bench.command",
            {"torch", "transformers", "babel", "dateutil", "matplotlib"},
        ),
        ("splitserve.client", {"torch", "transformers", "fastapi"}),
        ("splitserve.engine.scheduler.scheduler", {"torch"}),
    ],
)
def test_light_modules_stay_light(module, unwanted):
    code = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", code], text=True).split()
    assert unwanted.isdisjoint(loaded)
