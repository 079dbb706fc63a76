"""What the default fleet costs: time to start, memory, and CPU while idle.

Exits with 1 if a target is missed.
"""

import contextlib
import json
import random
import re
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import psutil
from report import Targets, describe_machine

from splitserve.core.config.settings import DEFAULT_MODEL
from splitserve.models.config.checkpoint import find_checkpoint
from splitserve.v1.worker_pb2 import GetInfoRequest
from splitserve.v1.worker_pb2_grpc import WorkerStub

IDLE_S = 20
PROMPT_LENGTHS = [2000, *[200] * 15]


@contextlib.contextmanager
def fleet() -> Iterator[tuple[psutil.Process, str]]:
    """`splitserve up` and its URL, once it is ready."""
    command = [sys.executable, "-P", "-m", "splitserve.cli", "up", "--port=0", "--grpc-port=0"]
    command.append("--device=cpu")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = next(
                m[1] for line in process.stdout or () if (m := re.search(r"(http:\S+)/v1", line))
            )
            yield psutil.Process(process.pid), url
        finally:
            process.terminate()


def call(url: str, body: Any = None) -> Any:
    with urllib.request.urlopen(url, body and json.dumps(body).encode()) as response:
        return json.load(response)


def exercise(url: str) -> None:
    """A batch of requests, so that every buffer and connection that serving needs exists."""

    def complete(length: int) -> None:
        prompt = random.choices(range(1000), k=length)
        call(f"{url}/v1/completions", {"prompt": prompt, "max_tokens": 64, "ignore_eos": True})

    with ThreadPoolExecutor(len(PROMPT_LENGTHS)) as pool:
        list(pool.map(complete, PROMPT_LENGTHS))


def pool_bytes(worker: dict[str, Any]) -> int:
    with grpc.insecure_channel(worker["address"]) as channel:
        (group,) = WorkerStub(channel).GetInfo(GetInfoRequest()).cache_state.groups
    per_token = sum(group.num_kv_heads_per_layer) * group.size_per_head * group.kv_factor
    item_bytes = 4 if group.dtype == "float32" else 2
    return worker["blocks"]["total"] * group.tokens_per_block * per_token * item_bytes


def cpu_time_s(processes: list[psutil.Process]) -> float:
    return sum(times.user + times.system for times in (p.cpu_times() for p in processes))


def main() -> int:
    weights_bytes = sum(p.stat().st_size for p in find_checkpoint(DEFAULT_MODEL).weight_files())
    with fleet():
        pass  # the first start reads the libraries from disk and compiles their bytecode
    start = time.perf_counter()
    with fleet() as (up, url):
        start_s = time.perf_counter() - start
        exercise(url)
        processes = [up, *up.children(recursive=True)]
        busy_s = cpu_time_s(processes)
        time.sleep(IDLE_S)
        idle_share = (cpu_time_s(processes) - busy_s) / IDLE_S
        resident = {process.pid: process.memory_info().rss for process in processes}
        fleets = call(f"{url}/cluster_info")["current_workers"]
        workers = [(worker, pool_bytes(worker)) for f in fleets.values() for worker in f]

    print(f"{DEFAULT_MODEL} on {describe_machine()}")
    print(f"Weights: {weights_bytes / 1e6:.0f} MB. Each pool: {workers[0][1] / 1e6:.0f} MB.")
    targets = Targets()
    targets.at_most("Second start, until ready", start_s, 20, "s")
    targets.at_most("CPU while idle, all processes", 100 * idle_share, 3, "% of a core")
    targets.at_most("Resident memory, all processes", sum(resident.values()) / 1e9, 4, "GB")
    for worker, size_bytes in workers:
        role = worker["id"].partition("-")[0]
        name = f"The {role} server, over weights + pool"
        extra_bytes = resident[worker["pid"]] - weights_bytes - size_bytes
        targets.at_most(name, extra_bytes / 1e6, 500, "MB")
    return min(1, targets.num_missed)


if __name__ == "__main__":
    sys.exit(main())
