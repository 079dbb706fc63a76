"""Imports run one way."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BELOW_SERVERS = {"core", "kernels", "models", "engine", "kvtransfer", "ranks"}
BELOW_CLI = BELOW_SERVERS | {"context_server", "generation_server", "worker", "router", "cluster"}
MAY_IMPORT = {
    "core": set(),
    "kernels": {"core"},
    "models": {"core", "kernels"},
    "engine": {"core", "kernels", "models"},
    "kvtransfer": {"core", "kernels", "models"},
    "ranks": BELOW_SERVERS - {"ranks"},
    "context_server": BELOW_SERVERS,
    "generation_server": BELOW_SERVERS,
    "worker": BELOW_SERVERS | {"context_server", "generation_server"},
    "router": {"core"},
    "client": {"core"},
    "cluster": {"core"},
    "loadtest": {"core", "cluster"},
    "planner": BELOW_CLI | {"loadtest"},
    "cli": BELOW_CLI | {"loadtest", "planner"},
}


def imported_packages(path):
    depth = len(path.relative_to(ROOT).parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level == depth:
            yield node.module.split(".")[0]
        elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("splitserve."):
            assert node.module.startswith("splitserve.v1"), f"{path}: use a relative import"


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_a_package_imports_only_those_below_it(package):
    paths = list((ROOT / package).rglob("*.py"))
    assert paths
    assert {name for path in paths for name in imported_packages(path)} <= MAY_IMPORT[package]


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("splitserve.cli.main", {"torch", "grpc", "pydantic", "fastapi", "aiohttp"}),
        ("splitserve.cli.serve.up", {"torch"}),
        ("splitserve.cli.serve.worker", {"torch"}),
        ("splitserve.cli.bench.command", {"torch", "transformers"}),
        ("splitserve.client", {"torch", "transformers", "fastapi"}),
        ("splitserve.engine.scheduler.scheduler", {"torch"}),
    ],
)
def test_light_modules_stay_light(module, unwanted):
    code = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", code], text=True).split()
    assert unwanted.isdisjoint(loaded)
