"""How `up` shares out a machine. The GPU driver is a stand-in library that only counts."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from fleets import cores_by_thread

from splitserve.cluster.local import count_workers, share_out
from splitserve.cluster.process import WorkerProcess
from splitserve.core.config.loading import load_settings
from splitserve.core.utils import machine
from splitserve.core.utils.errors import SetupError
from splitserve.engine.build import with_defaults_for
from splitserve.entrypoints.worker.rank_setup import count_threads


def place(gpus, *sets):
    settings = load_settings(sets=sets)
    return [
        (worker.environment.get("CUDA_VISIBLE_DEVICES"), worker.settings.gpu_memory_share)
        for worker in share_out(settings, count_workers(settings), gpus)
    ]


def test_cores_and_memory_are_shared_out_unless_the_user_chose(monkeypatch):
    monkeypatch.setattr(machine, "num_cores", lambda: 7)
    own = ["mixed_servers.num_threads=5", "mixed_servers.kv_cache_config.cpu_memory_fraction=0.5"]
    counts = {"context": 1, "generation": 1, "mixed": 1, "encoder": 0}
    shares = share_out(load_settings(sets=own), counts, [])
    assert [worker.num_threads for _, worker, _ in shares] == [3, 2, 5]
    fractions = [worker.kv_cache_config.cpu_memory_fraction for _, worker, _ in shares]
    assert fractions == pytest.approx([0.1, 0.1, 0.5])


@pytest.mark.parametrize(
    ("sets", "pinned"),
    [
        ([], [(0, 2), (4,)]),
        (["pinned_cores=[]"], [(), ()]),
        (["num_threads=1"], [(), ()]),
        (["mixed_servers.num_instances=4"], [()] * 4),
        (["context_servers.pinned_cores=[4]"], [(4,), ()]),
    ],
)
def test_threads_are_pinned_only_if_there_is_one_for_each_core(monkeypatch, sets, pinned):
    monkeypatch.setattr(machine, "num_cores", lambda: 3)
    monkeypatch.setattr(machine, "own_cores", lambda: [0, 2, 4])
    settings = load_settings(sets=sets)
    shares = share_out(settings, count_workers(settings), [])
    assert [worker.pinned_cores for _, worker, _ in shares] == pinned


def test_each_worker_gets_a_gpu_of_its_own_and_still_sees_the_others():
    assert place(["4", "6", "7"]) == [("4,6,7", 1), ("6,7,4", 1)]


def test_each_rank_gets_a_gpu_of_its_own():
    sizes = (
        "context_servers.tensor_parallel_size=2",
        "generation_servers.pipeline_parallel_size=2",
    )
    assert place(list("0123"), *sizes) == [("0,1,2,3", 1), ("2,3,0,1", 1)]
    assert place(list("012"), *sizes) == [("0,1,2", 0.5), ("2,0,1", 0.5)]


def test_workers_that_outnumber_the_gpus_divide_their_memory():
    assert place(["0"]) == [("0", 0.5), ("0", 0.5)]
    three = place(["0", "1"], "generation_servers.num_instances=2")
    assert three == [("0,1", 0.5), ("1,0", 1), ("0,1", 0.5)]
    assert place(["0"], "context_servers.gpu_memory_share=0.3") == [("0", 0.3), ("0", 0.5)]
    assert place(["0"], "context_servers.gpu_memory_share=0.75") == [("0", 0.75), ("0", 0.25)]


def test_a_cpu_worker_takes_no_share():
    assert place(["0"], "context_servers.device=cpu") == [(None, 1), ("0", 1)]
    assert place([]) == [(None, 1), (None, 1)]


@pytest.mark.platform("linux")
@pytest.mark.parametrize(("variable", "names"), [(None, "0 1"), ("GPU-a, 3,-1,5", "GPU-a 3")])
def test_gpus_are_counted_by_the_driver(tmp_path, variable, names):
    source = "int cuInit(int f) { return 0; } int cuDeviceGetCount(int* n) { *n = 2; return 0; }"
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=source, text=True, check=True)
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": variable}
    code = "from splitserve.core.utils.gpus import visible_gpus; print(*visible_gpus())"
    env = {key: value for key, value in env.items() if value is not None}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == f"{names}\n"


def test_a_worker_is_told_what_the_user_set_even_if_that_is_a_cpus_default():
    settings = load_settings(sets=["context_servers.max_num_tokens=512", "cuda_graph_config=null"])
    told = []
    for worker in share_out(settings, count_workers(settings), []):
        sets = [a.removeprefix("--set=") for a in WorkerProcess(*worker).command if "--set" in a]
        received = load_settings(sets=sets).workers[worker.role]
        assert received == worker.settings
        told.append(with_defaults_for(SimpleNamespace(name="triton"), received))
    assert [s.max_num_tokens for s in told] == [512, 8192]
    assert [s.disable_overlap_scheduler for s in told] == [False, False]


@pytest.mark.platform("two_cores")
def test_a_real_worker_pins_one_thread_to_each_core_that_it_owns_or_may_borrow(tiny_fleet):
    for worker in tiny_fleet.workers():
        allowed = cores_by_thread(worker["pid"]).values()
        pinned = [core for cores in allowed if len(cores) == 1 for core in cores]
        assert sorted(pinned) == machine.own_cores()


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        (["pinned_cores=[1023]"], "must be distinct ones of"),
        (["pinned_cores=[0, 0]"], "must be distinct ones of"),
        (["pinned_cores=[0]", "num_threads=2"], "num_threads is 2, but pinned_cores has 1"),
    ],
)
def test_cores_that_cannot_be_pinned_to_are_refused(monkeypatch, sets, message):
    monkeypatch.setattr(machine, "usable_cpus", lambda: [0, 1])
    with pytest.raises(SetupError, match=message):
        count_threads(load_settings(sets=sets).workers["mixed"])
