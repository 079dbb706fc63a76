"""NIXL registers the memory of the torch beside it. The driver is a stub, and NIXL is real."""

import os
import sys
import tomllib
from pathlib import Path

import pytest
import stub_driver
import torch

from splitserve.kvtransfer.backends import cuda_builds
from splitserve.kvtransfer.backends.nixl_agent import keep_ucx_on_loopback

pytestmark = pytest.mark.platform("linux")

ROOT = Path(__file__).parents[2]
CACHE = "UCX_MEMTYPE_CACHE"
CACHE_ON = {CACHE: "y"}  # as UCX has it by itself
CASES = {
    "neither cure": {"cuda": "13.0", "hidden": ["nixl_cu13"], "env": CACHE_ON},
    "both, after ucxx": {"cuda": "13.0", "ucxx": True},
    "cache off alone": {"cuda": "13.0", "hidden": ["nixl_cu13"]},
    "build 13 alone": {"cuda": "13.0", "env": CACHE_ON},
    "build 12 alone": {"cuda": "12.8", "env": CACHE_ON},
    "planted": {"cuda": "13.0", "env": CACHE_ON, "protection": 3},
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return stub_driver.try_registering(tmp_path_factory.mktemp("driver"), CASES)


def test_the_wrong_build_cannot_register_with_the_cache_that_a_user_has_turned_on(outcomes):
    outcome = outcomes["neither cure"]
    assert (outcome["builds"], outcome["env"][CACHE]) == (["nixl_cu12"], "y")
    assert outcome["problem"] == "NIXL failed: NIXL_ERR_BACKEND"
    assert outcome["mismatch"] == "NIXL is built for CUDA 12 and torch for CUDA 13.0"


@pytest.mark.parametrize(
    ("case", "build", "cache"),
    [
        ("both, after ucxx", "nixl_cu13", "n"),
        ("cache off alone", "nixl_cu12", "n"),
        ("build 13 alone", "nixl_cu13", "y"),
        ("build 12 alone", "nixl_cu12", "y"),
    ],
)
def test_either_cure_lets_it_register(outcomes, case, build, cache):
    outcome = outcomes[case]
    assert (outcome["problem"], outcome["builds"], outcome["env"][CACHE]) == (None, [build], cache)
    assert (
        outcome["env"]["UCX_CUDA_IPC_CACHE"] == "n"
    )  # or destinations would keep dead pools mapped
    assert "UCX_RNDV_THRESH" not in outcome["env"]  # which ucxx sets for itself


def test_the_check_fails_on_memory_that_ucx_cannot_know_for_a_gpus(outcomes):
    assert outcomes["planted"]["builds"] == ["nixl_cu13"]
    assert outcomes["planted"]["problem"] == "NIXL failed: NIXL_ERR_BACKEND"


@pytest.mark.parametrize(
    ("cuda", "hidden", "loaded", "advised", "extra", "is_mismatch"),
    [
        (None, [], 12, 12, "ucxx", False),
        (None, [12], 13, 12, "ucxx", False),
        ("12.8", [12], 13, 12, "ucxx", True),
        ("13.0", [12], 13, 13, "ucxx-cu13", False),
        ("13.0", [12, 13], None, 13, "ucxx-cu13", False),
        ("14.1", [], 13, 13, "ucxx-cu13", False),
    ],
)
def test_the_choice_and_the_advice_follow_torch(
    monkeypatch, cuda, hidden, loaded, advised, extra, is_mismatch
):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    for major in hidden:
        monkeypatch.setitem(sys.modules, f"nixl_cu{major}", None)
    assert cuda_builds.installed_nixl_major() == loaded
    assert bool(cuda_builds.nixl_mismatch()) == is_mismatch
    assert cuda_builds.how_to_install_ucxx() == f"pip install 'splitserve[{extra}]'"

    # Every install brings what the advice names, and the lock pins it.
    pin = cuda_builds.how_to_install_nixl().removeprefix("pip install ")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert pin.startswith(f"nixl-cu{advised}==")
    assert f"{pin}; sys_platform == 'linux'" in project["dependencies"]
    assert pin in (ROOT / "requirements.lock").read_text().split()
    assert project["optional-dependencies"][extra][0].startswith(f"ucxx-cu{advised}==")


def test_with_no_gpu_the_cache_is_left_alone(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(cuda_builds, "visible_gpus", list)
    monkeypatch.setattr(cuda_builds.os, "environ", environment := {})
    cuda_builds.turn_off_memtype_cache()
    assert environment == {}


@pytest.mark.parametrize(
    ("own", "is_on_host", "mode"),
    [({}, True, "none"), ({}, False, None), ({"UCX_NET_DEVICES": "mlx5_0:1"}, True, None)],
)
def test_ucx_keeps_its_memory_hooks_where_a_device_needs_them(monkeypatch, own, is_on_host, mode):
    monkeypatch.setattr(os, "environ", environment := dict(own))
    keep_ucx_on_loopback(is_on_host)
    assert environment.get("UCX_MEM_MMAP_HOOK_MODE") == mode
