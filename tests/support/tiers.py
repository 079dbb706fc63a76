"""A pytest plugin that puts each test in one tier: the one it is marked with, or its path's."""

import pytest

TIERS = {
    "unit": "fakes, and the CPU's kernels",
    "integration": "tiny models in one process, and interpreted Triton",
    "e2e": "real processes and UCX",
    "system": "published models, packaging, Helm, a browser, namespaces and one chip's code",
    "release": "all chips, chaos, a Ray cluster, and the long sweeps",
}
_PATHS = {
    "unit": "core gpu_kit kernels router worker",
    "integration": "cuda engine kvtransfer models planner pretend",
    "e2e": "cuda/test_fleet.py planner/test_command.py pretend/test_fleet.py",
    "system": """
        cuda/test_compiling.py deploy fleet/observability/test_page.py
        fleet/models/test_real_encoders.py fleet/kv_cache/test_two_hosts.py
        models/test_real_model.py test_packaging.py
    """,
}
_TIER_OF = {f"tests/{path}": tier for tier, paths in _PATHS.items() for path in paths.split()}


def pytest_configure(config):
    for name, holds in TIERS.items():
        config.addinivalue_line("markers", f"{name}: the tier of {holds}")
    assert all((config.rootpath / path).exists() for path in _TIER_OF)


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if not any(map(item.get_closest_marker, TIERS)):
            file = item.nodeid.partition("::")[0]
            item.add_marker(_TIER_OF.get(file) or _TIER_OF.get(file.rpartition("/")[0], "e2e"))
