"""Sizing a GPU's pool, and running out. The driver's figures and its failures are simulated."""

import pytest
import torch
from engines import load, worker_settings

from splitserve.core.utils.errors import SetupError
from splitserve.engine import build as assembly
from splitserve.engine.runner.pool_size import blocks_on_gpu, budget_on_gpu
from splitserve.kernels.paged_kv import PagedKv
from splitserve.kernels.reference import ReferenceKernels

GIB = 1 << 30


@pytest.fixture(autouse=True)
def card(monkeypatch):
    """80 GiB, of which this worker holds 19.25 and its CUDA context 0.75."""
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (60 * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: int(19.25 * GIB))


def count_blocks(sets, block_size_bytes):
    settings = worker_settings(*sets)
    return blocks_on_gpu(settings, block_size_bytes, budget_on_gpu(settings))


@pytest.mark.parametrize(
    ("sets", "num_blocks"),
    [
        ([], 54),
        (["free_gpu_memory_fraction=0.5"], 30),
        (["gpu_memory_share=0.5"], 18),
        (["kv_cache_config.max_tokens=100"], 4),
        (["kv_cache_config.max_tokens=100000"], 54),
    ],
)
def test_the_pool_takes_a_fraction_of_what_is_left_of_its_share(sets, num_blocks):
    assert count_blocks(sets, block_size_bytes=GIB) == num_blocks


def test_a_tiny_model_does_not_get_millions_of_blocks():
    assert count_blocks([], block_size_bytes=8192) == 2**18


def test_no_room_for_a_block_names_what_to_lower():
    with pytest.raises(SetupError, match=r"Lower max_num_tokens .* fewer workers on this GPU"):
        count_blocks(["gpu_memory_share=0.25"], block_size_bytes=GIB)


@pytest.mark.parametrize(
    ("owner", "name", "num_calls_before", "words"),
    [
        (ReferenceKernels, "pack", 3, "loading .* Set dtype to bfloat16"),
        (assembly, "warm_up", 0, "fullest step. Lower max_num_tokens, max_batch_size"),
        (PagedKv, "allocate", 1, "KV pool. Lower kv_cache_config.free_gpu_memory_fraction"),
        (assembly, "warm_up", 1, "warming up .* Lower kv_cache_config.free_gpu_memory_fraction"),
    ],
)
def test_running_out_names_the_setting_to_lower(
    tiny_model, monkeypatch, owner, name, num_calls_before, words
):
    monkeypatch.setattr(assembly, "warm_up", lambda *arguments: None)
    works, calls = getattr(owner, name), []

    def fail_in_time(*arguments):
        calls.append(None)
        if len(calls) > num_calls_before:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return works(*arguments)

    monkeypatch.setattr(owner, name, fail_in_time)
    settings = worker_settings()
    with pytest.raises(SetupError, match=f"The GPU ran out of memory while .*{words}"):
        model = load(tiny_model, ReferenceKernels(torch.device("meta")), "float32")
        assembly.build_engine(model, assembly.allocate_kv(model, settings), settings)
