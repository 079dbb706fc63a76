"""One router before 256 real workers of a tiny model. Exits with 1 if a target is missed.

Each fleet's workers share one process, or they would not fit in memory.
"""

import asyncio
import contextlib
import json
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

import psutil
from footprint import cpu_time_s
from report import Targets, describe_machine

from splitserve.cluster.process import SPLITSERVE
from splitserve.cluster.supervisor import SupervisorChannel
from splitserve.core.config.loading import load_settings
from splitserve.core.utils.network import ListenAddress, available_port
from splitserve.entrypoints.worker.main import load_worker
from splitserve.loadtest.chaos.tiny_model import write_tiny_model
from splitserve.loadtest.fleet import child_process
from splitserve.loadtest.load.workload import synthetic_workload
from splitserve.loadtest.runs import run_closed_loop
from splitserve.loadtest.targets.http_target import HttpTarget
from splitserve.models.config.checkpoint import find_checkpoint
from splitserve.worker.state.access import read_access

_HOST = "127.0.0.1"
_FLEET_SIZE, _NUM_REQUESTS, _IDLE_S = 128, 1024, 5
_SETS = [
    "num_threads=1",
    "kv_cache_config.max_tokens=1024",
    "cache_transceiver_config.backend=GRPC",
]


def run_workers(role: Any, model: str, *ports: str) -> None:
    SupervisorChannel.inherit()
    settings, checkpoint = load_settings(sets=_SETS).workers[role], find_checkpoint(model)
    access = read_access(settings, _HOST, insecure=False)
    endpoints = [ListenAddress(_HOST, int(port)) for port in ports]
    servers = [
        load_worker(role, checkpoint, settings, e, access, lambda _: None) for e in endpoints
    ]

    async def serve() -> None:
        await asyncio.gather(*(server.serve() for server in servers))

    asyncio.run(serve())


def get(url: str, body: dict[str, str] | None = None) -> tuple[bytes, float]:
    start = time.perf_counter()
    with urllib.request.urlopen(url, body and json.dumps(body).encode(), timeout=60) as response:
        return response.read(), time.perf_counter() - start


def ready_workers(url: str) -> list[dict[str, Any]]:
    with contextlib.suppress(OSError):
        fleets = json.loads(get(f"{url}/cluster_info")[0])["current_workers"].values()
        return [worker for fleet in fleets for worker in fleet if worker["state"] == "ready"]
    return []


def measure(url: str, router: psutil.Process, targets: Targets) -> None:
    router.cpu_percent()
    time.sleep(_IDLE_S)
    print(f"Idle, the router takes {router.cpu_percent():.0f} % of a core.")
    run = run_closed_loop(HttpTarget(url), synthetic_workload(_NUM_REQUESTS, 64, 16), 16)
    served = [record.perf_metrics for record in run.records if record.is_completed]
    used = {metrics[key] for metrics in served for key in ("context_server", "generation_server")}
    router_s = cpu_time_s([router])
    (_, scrape_s), router_s = get(f"{url}/metrics"), cpu_time_s([router]) - router_s
    _, info_s = get(f"{url}/cluster_info")
    print(f"It takes {router.memory_info().rss / 1e6:.0f} MB.")
    print(f"/metrics takes {scrape_s:.2f} s, with {router_s:.2f} s of the router's CPU time.")
    print(f"/cluster_info takes {1e3 * info_s:.0f} ms.")
    targets.at_most("Failed requests", _NUM_REQUESTS - len(served), 0, "")
    targets.at_least("Workers that had some", len(used), 2 * _FLEET_SIZE, "")
    moves = [{"worker": worker["id"], "role": "mixed"} for worker in ready_workers(url)[::32]]
    replies = [get(f"{url}/admin/set_role", move) for move in moves]
    assert all(json.loads(reply)["ok"] for reply, _ in replies)
    targets.at_most("The slowest set_role", 1e3 * max(s for _, s in replies), 1000, "ms")


def main() -> int:
    print(describe_machine())
    targets, port = Targets(), available_port(_HOST)
    url, command = (
        f"http://{_HOST}:{port}",
        [*SPLITSERVE, "router", f"--port={port}", "--grpc-port=0"],
    )
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model, log = write_tiny_model(folder, 512), stack.enter_context((folder / "log").open("w"))
        children = []
        for role in ("context", "generation"):
            ports = [str(available_port(_HOST)) for _ in range(_FLEET_SIZE)]
            workers = [sys.executable, __file__, role, str(model), *ports]
            children.append(stack.enter_context(child_process(workers, log, {})))
            command += [f"--{role}={_HOST}:{each}" for each in ports]
        children.append(stack.enter_context(child_process(command, log, {})))
        while len(ready_workers(url)) < 2 * _FLEET_SIZE:
            assert all(child.poll() is None for child in children), (folder / "log").read_text()
            time.sleep(1)
        measure(url, psutil.Process(children[-1].pid), targets)
    return min(1, targets.num_missed)


if __name__ == "__main__":
    sys.exit(run_workers(*sys.argv[1:]) if sys.argv[1:] else main())
