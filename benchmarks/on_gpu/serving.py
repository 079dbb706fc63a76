"""`splitserve bench` against `splitserve up`, split and mixed, on default settings."""

import json
import re
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from report import Targets

from splitserve.cluster.process import SPLITSERVE
from splitserve.loadtest.fleet import Fleet, start_fleet

from .card import Card
from .checkpoint import random_checkpoint

_SPLIT, _MIXED = "1P1D", "1M"


class Load(NamedTuple):
    concurrency: int
    input_length: int
    output_length: int
    requests: int


# The first is the one whose pulls are judged: nothing else runs beside them.
LOADS = (Load(1, 8192, 4, 8), Load(1, 128, 256, 3), Load(64, 1024, 128, 192))
TOY_LOADS = (Load(1, 40, 4, 2),)


def measure(card: Card, targets: Targets) -> None:
    loads = TOY_LOADS if card.is_toy else LOADS
    with random_checkpoint(card) as folder:
        for spec in (_SPLIT, _MIXED):
            sets = [f"device={card.device.type}"]  # so that no worker falls back to the CPU
            with targets.attempt(spec), start_fleet(spec, folder, sets) as fleet:
                try:
                    targets.note(f"{spec}: kernels", fleet.workers[0]["kernels"])
                    if spec == _MIXED and not card.is_toy:  # its kernels are compiled by now
                        targets.at_most("Checks at start-up", checks_s(fleet.log()), 10, "s")
                    for load in loads:
                        _report(targets, spec, load, _bench(fleet, load), load is loads[0])
                finally:
                    print(fleet.log(), flush=True)


def checks_s(log: str) -> float:
    """What a worker says that it took to check its kernels, and its graphs."""
    kernels_s, graphs_s = re.findall(r"passed \d+ checks against .* in ([\d.]+) s", log)
    return float(kernels_s) + float(graphs_s)


def _bench(fleet: Fleet, load: Load) -> dict[str, Any]:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in load._asdict().items()]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "bench.json")
        command = [*SPLITSERVE, "bench", f"--url={fleet.url}", *flags, f"--json={path}"]
        subprocess.run(command, check=True)
        (result,) = json.loads(path.read_text())["results"]
    return result


def _report(
    targets: Targets, spec: str, load: Load, result: dict[str, Any], judges_pulls: bool
) -> None:
    name = f"{spec}, {load.concurrency} x {load.input_length} + {load.output_length}"
    targets.note(f"{name}: output", float(result["output_tokens_per_s"]), "tokens/s")
    targets.note(f"{name}: median time to first token", result["ttft_ms"]["p50"], "ms")
    if gaps := result["gap_ms"]:
        targets.note(f"{name}: median gap", gaps["p50"], "ms")
        targets.note(f"{name}: p99 gap", gaps["p99"], "ms")
    else:
        targets.note(f"{name}: gaps", "none, since each answer came in one chunk")
    if result["completed"] != load.requests:
        targets.fail(f"{name}: the requests ended as {result['outcomes']}.")
    elif spec == _SPLIT and set(result["transports"]) != {"nixl"}:
        targets.fail(f"{name}: KV moved by {result['transports']}, and not only by NIXL.")
    elif spec == _SPLIT and judges_pulls:
        metrics = [request["perf_metrics"] for request in result["requests"]]
        prefill_s = statistics.median(
            each["first_token_time"] - each["first_scheduled_time"] for each in metrics
        )
        pull_s, name = result["transfer_ms"]["p50"] / 1e3, f"Pull of {load.input_length} tokens"
        speed = result["transfer_bytes"] / load.requests / pull_s
        targets.note(f"{name}: speed", speed / 1e9, "GB/s")
        targets.at_most(name, 100 * pull_s / prefill_s, 5, "% of their prefill's time")
