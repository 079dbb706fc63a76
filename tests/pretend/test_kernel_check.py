"""On a CUDA device, loading a shard checks its kernels. tests/cuda has the check's own tests."""

import gc
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
from engines import worker_settings
from fleets import run_command
from pretend_cuda.card import NAME

from splitserve.core.utils.errors import SetupError
from splitserve.entrypoints.worker.rank_setup import init_kernels, load_shard
from splitserve.kernels.cuda.backend import TritonKernels
from splitserve.models.config.checkpoint import find_checkpoint

SUPPORT = Path(__file__).parents[1] / "support"
WORDS = f"The kernel for activations is wrong on this {NAME}: it is "
# For a worker's process, in which it takes the place of the pretend device's own.
SITE = f"""
import sys
exec(open({str(SUPPORT / "pretend_cuda/site/sitecustomize.py")!r}).read())
if "mixed" in sys.argv and any(word.startswith("--rank") for word in sys.argv) == IN_FOLLOWER:
    from splitserve.kernels.cuda.backend import TritonKernels
    activate = TritonKernels.activate
    TritonKernels.activate = lambda _, *given: activate(*given) * 1.1
"""


def load(folder, *sets):
    kernels, settings = init_kernels(worker_settings("device=cuda", *sets), rank=0)
    return load_shard(find_checkpoint(str(folder)), kernels, settings, None)


def test_a_wrong_kernel_stops_the_load_and_a_right_one_keeps_no_memory(
    card, llama, monkeypatch, caplog
):
    with mock.patch("splitserve.worker.kernel_check.run.check_kernels"):
        models = [load(llama)]
    size_bytes = torch.cuda.memory_allocated()
    with caplog.at_level("INFO", "splitserve"):
        models.append(load(llama, "enable_lora=true"))
    assert "The kernels passed" in caplog.text
    gc.collect()  # the interpreter leaves a launch's storages in a cycle
    assert torch.cuda.memory_allocated() == 2 * size_bytes

    activate = TritonKernels.activate
    monkeypatch.setattr(TritonKernels, "activate", lambda _, *given: activate(*given) * 1.1)
    with pytest.raises(SetupError, match=WORDS):
        load(llama)


@pytest.mark.release
@pytest.mark.parametrize("num_ranks", [1, 2])
def test_up_shows_a_wrong_kernel_of_any_rank_and_exits(llama, tmp_path, num_ranks):
    (tmp_path / "sitecustomize.py").write_text(f"IN_FOLLOWER = {num_ranks > 1}{SITE}")
    env = {"PYTHONPATH": os.pathsep.join(map(str, (tmp_path, SUPPORT)))}
    flags = ["--mixed", 1, "--port", 0, "--grpc-port", 0, f"--set=tensor_parallel_size={num_ranks}"]
    run = run_command("up", llama, *flags, env=env)
    assert run.returncode == 1
    assert WORDS in run.stderr
    assert "Restarting" not in run.stderr
