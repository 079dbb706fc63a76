"""A pytest plugin that puts each test in one tier, and groups tests for a parallel run.

A test's tier is the one that it is marked with. Otherwise it is `system` if the test `requires` a
program, and otherwise that of the longest path below that holds it.
"""

from pathlib import PurePosixPath

import pytest

TIERS = {
    "unit": "fakes, virtual clocks and the CPU's kernels",
    "integration": "tiny models, fleets in one process, and interpreted Triton on small shapes",
    "e2e": "real processes and UCX, and the default model once",
    "system": "published models, packaging, system programs, emulated GPUs and whole load tests",
    "release": "all chips, chaos, a Ray cluster, and long sweeps",
    "gpu": "tests that only a real GPU can run",
}
_PATHS = {
    "unit": "core gpu_kit kernels router worker test_plugins.py",
    "integration": "cuda engine fleet/state kvtransfer models planner pretend",
    "e2e": ".",
    "system": """
        cuda/test_compiling.py cuda/test_fleet.py cuda/test_kernel_check.py
        cuda/test_kernel_check_coverage.py deploy fleet/generation/test_same_answer.py
        fleet/kv_cache/test_host_staging.py fleet/models/test_real_encoders.py
        fleet/models/test_towers.py
        kvtransfer/test_cuda_builds.py loadtest/test_fleets.py models/test_real_model.py
        planner/test_command.py pretend/test_budgets.py pretend/test_fleet.py
        pretend/test_memory.py test_packaging.py
    """,
}
_TIER_OF = {
    PurePosixPath("tests", path): tier for tier, paths in _PATHS.items() for path in paths.split()
}
_DEFAULT_FLEET = "real_fleet"  # which takes 3 GB, so only one process should start it


def pytest_configure(config):
    for name, holds in TIERS.items():
        config.addinivalue_line("markers", f"{name}: the tier of {holds}")


@pytest.hookimpl(tryfirst=True)  # before -m selects, and before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    for item in items:
        if not any(map(item.get_closest_marker, TIERS)):
            item.add_marker("system" if item.get_closest_marker("requires") else _path_tier(item))
    if getattr(config.option, "loadgroup", False):  # in a process of `--dist loadgroup`
        _group(items)


def _file(item):
    return PurePosixPath(item.nodeid.partition("::")[0])


def _path_tier(item):
    return next(_TIER_OF[path] for path in (_file(item), *_file(item).parents) if path in _TIER_OF)


def _group(items):
    """One process runs a whole file, and one runs all the files that use the default fleet.

    That group goes first and the unit tests last, so that no process is left with long work.
    """
    on_default_fleet = {_file(item) for item in items if _DEFAULT_FLEET in item.fixturenames}
    for item in items:
        name = _DEFAULT_FLEET if _file(item) in on_default_fleet else str(_file(item))
        item.add_marker(pytest.mark.xdist_group(name))
    ranks = {tier: -index for index, tier in enumerate(TIERS)}
    items.sort(key=lambda item: (_file(item) not in on_default_fleet, ranks[_path_tier(item)]))
