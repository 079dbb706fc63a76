"""What metrics and tracing cost: a fleet with all of it on, against one with all of it off.

The two take turns. The first is scraped every second, and traces every request to a live receiver.
Both of those run on the same cores, as does the load. Exits with 1 if the target is missed.
"""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
import threading
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
from collector import Collector, start_collector
from footprint import cpu_time_s
from free_model import write_free_model
from peers.rows import median_ratio
from report import Targets, describe_machine

from splitserve.core.config.settings import DEFAULT_MODEL
from splitserve.loadtest.fleet import Fleet, start_fleet
from splitserve.loadtest.load.summary import summarize
from splitserve.loadtest.load.workload import synthetic_workload
from splitserve.loadtest.runs import run_closed_loop
from splitserve.loadtest.targets.http_target import HttpTarget

NUM_STREAMS = 32
PROMPT_LENGTH = 16
OUTPUT_LENGTH = 64
OFF = ["enable_metrics=false", "perf_metrics_max_requests=0"]

_EXPORT_DELAY_MS = 250  # by default 5 s, which would leave a turn's exports to the other fleet's


class Turn(NamedTuple):
    tokens_per_s: float
    cpu_us: float  # for each token, in the router and the workers


def take_turn(fleet: Fleet, num_requests: int) -> Turn:
    processes = [psutil.Process(pid) for pid in (fleet.pid, *(w["pid"] for w in fleet.workers))]
    workload = synthetic_workload(num_requests, PROMPT_LENGTH, OUTPUT_LENGTH).with_new_content()
    before_s = cpu_time_s(processes)
    summary = summarize(run_closed_loop(HttpTarget(fleet.url), workload, NUM_STREAMS))
    assert summary.output_tokens == num_requests * OUTPUT_LENGTH, summary.outcomes
    time.sleep(2 * _EXPORT_DELAY_MS / 1000)  # for the last spans
    spent_s = cpu_time_s(processes) - before_s
    return Turn(summary.output_tokens_per_s, 1e6 * spent_s / summary.output_tokens)


@contextlib.contextmanager
def scraping(fleet: Fleet) -> Iterator[None]:
    is_over, sizes = threading.Event(), list[int]()

    def scrape() -> None:
        while not is_over.wait(0.5):
            with urllib.request.urlopen(f"{fleet.url}/metrics") as response:
                sizes.append(len(response.read()))
            is_over.wait(0.5)

    (thread := threading.Thread(target=scrape)).start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()
    assert sizes


def take_turns(
    fleet_name: str, model: str | Path, num_requests: int, num_rounds: int, collector: Collector
) -> tuple[list[Turn], list[Turn]]:
    """Those of the fleet with everything on, and those of the other."""
    sets = ["kv_cache_config.max_tokens=8192"]
    tracing = f"otlp_config.otlp_traces_endpoint={collector.grpc_url}"
    with (
        start_fleet(fleet_name, model, [*sets, tracing]) as on,
        start_fleet(fleet_name, model, [*sets, *OFF]) as off,
    ):
        turns = {on.url: list[Turn](), off.url: list[Turn]()}
        for index in range(1 + num_rounds):
            for fleet in (on, off) if index % 2 else (off, on):
                with scraping(on) if fleet is on else contextlib.nullcontext():
                    turns[fleet.url].append(take_turn(fleet, num_requests))
    num_traced = sum(each.service == "splitserve-router" for each in collector.spans)
    assert num_traced >= (1 + num_rounds) * num_requests  # the load tester sends a trial too
    return turns[on.url][1:], turns[off.url][1:]  # the first round warms up


def measure(
    name: str, fleet_name: str, model: str | Path, num_requests: int, num_rounds: int
) -> float:
    """Returns the share of tokens/s that is lost, in per cent."""
    with start_collector() as collector:
        on, off = take_turns(fleet_name, model, num_requests, num_rounds, collector)
    (speeds_on, cpu_on), (speeds_off, cpu_off) = zip(*on, strict=True), zip(*off, strict=True)
    costs = [100 * (1 - a / b) for a, b in zip(speeds_on, speeds_off, strict=True)]
    cost, median = 100 * (1 - median_ratio(speeds_on, speeds_off)), statistics.median
    print(
        f"{name}, {fleet_name}: {median(speeds_on):.0f} tokens/s on and {median(speeds_off):.0f} "
        f"off. It costs {cost:.1f} % (rounds: {min(costs):.1f} to {max(costs):.1f}). "
        f"CPU for each token: {median(cpu_on):.1f} µs on and {median(cpu_off):.1f} off."
    )
    return cost


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fleet", nargs="?", default="1P1D")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=12)
    options = parser.parse_args()

    os.environ["OTEL_BSP_SCHEDULE_DELAY"] = str(_EXPORT_DELAY_MS)
    print(f"{NUM_STREAMS} streams of {OUTPUT_LENGTH} tokens on {describe_machine()}")
    cost = measure(options.model, options.fleet, options.model, NUM_STREAMS, options.rounds)
    with tempfile.TemporaryDirectory() as folder:  # the worst case, which has no target
        model = write_free_model(Path(folder))
        measure("The free model", options.fleet, model, 16 * NUM_STREAMS, options.rounds)
    targets = Targets()
    targets.at_most(f"Metrics and tracing, {options.fleet}", cost, 2, "% of tok/s")
    return min(1, targets.num_missed)


if __name__ == "__main__":
    sys.exit(main())
