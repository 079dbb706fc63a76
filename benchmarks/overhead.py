"""What the router and the workers cost for each token, with a model that costs next to nothing.

The load tester runs on the same cores. So many streams overload the router, which then has tokens
sent in rounds. Exits with 1 if a target is missed.
"""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

import psutil
from footprint import cpu_time_s
from free_model import write_free_model
from report import Targets, describe_machine

from splitserve.loadtest.fleet import Fleet, start_fleet
from splitserve.loadtest.load.summary import summarize
from splitserve.loadtest.load.workload import synthetic_workload
from splitserve.loadtest.runs import run_closed_loop
from splitserve.loadtest.targets.grpc_target import GrpcTarget
from splitserve.loadtest.targets.http_target import HttpTarget
from splitserve.loadtest.targets.target import Target

FLEETS = ("1P1D", "1M")
NUM_STREAMS = 256
PROMPT_LENGTH = 16
OUTPUT_LENGTH = 512


@dataclass(frozen=True)
class Overhead:
    tokens_per_s: float
    router_us: float  # of CPU for each token, with all of the requests' other work
    workers_us: float


def measure_overhead(fleet_name: str, num_runs: int, num_streams: int, over_grpc: bool) -> Overhead:
    """The medians of some runs on one fleet. HTTP's events carry both text and token ids."""
    sets = [f"kv_cache_config.max_tokens={(num_streams + 1) * 1024}", "device=cpu"]
    with (
        tempfile.TemporaryDirectory() as folder,
        start_fleet(fleet_name, write_free_model(Path(folder)), sets) as fleet,
    ):
        target = GrpcTarget(fleet.grpc_address) if over_grpc else HttpTarget(fleet.url)
        run_closed_loop(target, synthetic_workload(8, PROMPT_LENGTH, 16), 8)  # warm-up
        runs = [astuple(_run(fleet, target, num_streams)) for _ in range(num_runs)]
    return Overhead(*map(statistics.median, zip(*runs, strict=True)))


def _run(fleet: Fleet, target: Target, num_streams: int) -> Overhead:
    groups = ([psutil.Process(fleet.pid)], [psutil.Process(w["pid"]) for w in fleet.workers])
    workload = synthetic_workload(max(num_streams, 8), PROMPT_LENGTH, OUTPUT_LENGTH)
    before_s = [cpu_time_s(group) for group in groups]
    summary = summarize(run_closed_loop(target, workload.with_new_content(), num_streams))
    spent_s = [cpu_time_s(group) - start_s for group, start_s in zip(groups, before_s, strict=True)]
    assert summary.output_tokens == len(workload) * OUTPUT_LENGTH, summary.outcomes
    assert "recompute" not in summary.transports
    return Overhead(
        summary.output_tokens_per_s, *(1e6 * s / summary.output_tokens for s in spent_s)
    )


def run(
    targets: Targets,
    fleets: Sequence[str] = FLEETS,
    num_runs: int = 3,
    num_streams: int = NUM_STREAMS,
    over_grpc: bool = False,
) -> None:
    for name in fleets:
        overhead = measure_overhead(name, num_runs, num_streams, over_grpc)
        print(
            f"{name}: {overhead.tokens_per_s:.0f} tokens/s. CPU for each: "
            f"{overhead.router_us:.1f} µs in the router, {overhead.workers_us:.1f} in the workers."
        )
        if num_streams == NUM_STREAMS and not over_grpc:
            targets.at_least(f"Free model, {name}", overhead.tokens_per_s, 20_000, "tok/s")
            targets.at_most(f"Router CPU for each token, {name}", overhead.router_us, 40, "µs")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fleets", nargs="*", default=FLEETS)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--streams", type=int, default=NUM_STREAMS)
    parser.add_argument("--grpc", action="store_true")
    options = parser.parse_args()

    print(f"{options.streams} streams of {OUTPUT_LENGTH} tokens on {describe_machine()}")
    targets = Targets()
    run(targets, options.fleets, options.runs, options.streams, options.grpc)
    return min(1, targets.num_missed)


if __name__ == "__main__":
    sys.exit(main())
