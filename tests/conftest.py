"""Fleets are slow to start, so tests share them, and leave them clean."""

import gc
import os
import shutil

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
os.environ.setdefault("UCX_NET_DEVICES", "lo")
if not os.environ.get("SPLITSERVE_TEST_GPU"):  # `make test` is the same on every machine
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    # The interpreter's tl.dot is numpy's, whose AVX2 kernel rounds a row by its place in the tile.
    os.environ["OPENBLAS_CORETYPE"] = "Nehalem"
    # Several processes share the cores, so a thread that has no work must not spin.
    os.environ |= {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"}

import huggingface_hub.constants
import plugins
import pytest
import tiny
import torch
from fleets import Router, Worker
from hypothesis import HealthCheck, settings
from transformers import PreTrainedTokenizerFast

from splitserve.core.config.settings import DEFAULT_MODEL
from splitserve.models.config.checkpoint import find_checkpoint

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # imports leave little garbage, and would set off many full collections
    try:
        return (yield)
    finally:
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def weight_cache(tmp_path_factory):
    """Keeps the packed weights of hundreds of tiny models out of the user's own cache."""
    os.environ["SPLITSERVE_WEIGHT_CACHE"] = str(folder := tmp_path_factory.mktemp("weights"))
    os.environ["HF_ASSETS_CACHE"] = str(folder / "assets")  # and what describes their GGUF files
    huggingface_hub.constants.HF_ASSETS_CACHE = str(folder / "assets")
    yield
    shutil.rmtree(folder)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty weight cache for one test."""
    monkeypatch.setenv("SPLITSERVE_WEIGHT_CACHE", str(folder := tmp_path / "cache"))
    return folder


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Keeps the libraries' objects out of full collections, which would each take 0.3 s."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return tiny.write_tokenizer(tiny.write_model(folder, dtype=torch.bfloat16))


@pytest.fixture(scope="session")
def with_plugins(tmp_path_factory):
    """An environment in which support/plugins.py is an installed package."""
    folder = tmp_path_factory.mktemp("site")
    shutil.copy(plugins.__file__, folder)
    (info := folder / "plugins-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugins\nVersion: 1\n")
    entries = "".join(f"{name} = plugins:{name}\n" for name in plugins.__all__)
    (info / "entry_points.txt").write_text(f"[splitserve.logits_processors]\n{entries}")
    return {"PYTHONPATH": str(folder)}


@pytest.fixture(scope="session")
def real_tokenizer():
    return PreTrainedTokenizerFast.from_pretrained(find_checkpoint(DEFAULT_MODEL).folder)


@pytest.fixture(scope="session")
def running_real_fleet():
    """What `make run` starts, and started in the same way."""
    with Router("up", forks=False) as fleet:
        yield fleet.ready()


@pytest.fixture(scope="session")
def running_tiny_fleet(tiny_model, with_plugins):
    """1P1D, with leases that outlast any wait for a clean pool, so that a leak shows."""
    with Router("up", tiny_model, "--served-model-name", "tiny", env=with_plugins) as fleet:
        yield fleet.ready()


def flushed(fleet):
    """So that no file depends on which others have run before it."""
    fleet.wait_until_clean()  # a request that the last file hung up on would fill the cache again
    status, reply = fleet.http("/admin/flush_cache", {})
    assert (status, reply.get("ok")) == (200, True), reply
    return fleet


@pytest.fixture(scope="module")
def real_fleet(running_real_fleet):
    return flushed(running_real_fleet)


@pytest.fixture(scope="module")
def tiny_fleet(running_tiny_fleet):
    return flushed(running_tiny_fleet)


@pytest.fixture(scope="session")
def oracle(tiny_model, with_plugins):
    """One mixed worker with no cache. An answer is right if it equals this one's."""
    with Worker(
        "mixed", tiny_model, "kv_cache_config.enable_block_reuse=false", env=with_plugins
    ) as worker:
        yield worker.ready()
