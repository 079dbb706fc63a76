"""What a fleet completes at ten times its capacity, and how long huge bodies hold a stream up.

Exits with 1 if a target is missed.
"""

import argparse
import json
import sys
import tempfile
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from free_model import write_free_model
from report import Targets, describe_machine

from splitserve.core.config.settings import DEFAULT_MODEL
from splitserve.loadtest.fleet import start_fleet
from splitserve.loadtest.load.records import Run, percentile
from splitserve.loadtest.load.summary import summarize
from splitserve.loadtest.load.workload import Workload, synthetic_workload
from splitserve.loadtest.runs import run_closed_loop, run_open_loop
from splitserve.loadtest.targets.http_target import HttpTarget

BATCH_SIZE = 32
PROMPT_LENGTH, OUTPUT_LENGTHS = 32, (16, 48)
WARM_UP_S = 10
HUGE_BODIES = {
    "/tokenize, 4 million characters": ("/tokenize", {"prompt": "so it goes " * 380_000}),
    "A prompt of 15 MB": ("/v1/completions", {"prompt": "so it goes " * 1_400_000}),
    "A chat of 15 MB in 10,000 messages": (
        "/v1/chat/completions",
        {"messages": [{"role": "user", "content": "so it goes " * 140}] * 10_000},
    ),
    "A chat with 40,000 tool calls": (
        "/v1/chat/completions",
        {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "a"}}] * 40_000}]},
    ),
    "A prompt of 2 million token ids": ("/v1/completions", {"prompt": [7] * 2_000_000}),
}


def steady_rate(run: Run) -> float:
    """Completions a second, from the end of the warm-up until the last request is sent."""
    end_s = max(record.sent_s for record in run.records)
    done = [r for r in run.records if r.is_completed and WARM_UP_S <= r.ended_s <= end_s]
    return len(done) / (end_s - WARM_UP_S)


def measure_overload(targets: Targets, model: str, duration_s: float) -> None:
    sets = [f"max_batch_size={BATCH_SIZE}", f"max_queued_requests={BATCH_SIZE}"]
    with start_fleet("1P1D", model, sets) as fleet:
        target = HttpTarget(fleet.url)

        def workload(count: float) -> Workload:
            return synthetic_workload(int(count), PROMPT_LENGTH, OUTPUT_LENGTHS).with_new_content()

        estimate = summarize(run_closed_loop(target, workload(64), BATCH_SIZE)).requests_per_s
        count = estimate * duration_s + 2 * BATCH_SIZE
        peak = steady_rate(run_closed_loop(target, workload(count), 3 * BATCH_SIZE // 2))
        print(f"A closed loop that keeps the batch full: {peak:.2f} requests/s")
        rates = {}
        for factor in (1.5, 10):
            rate = factor * peak
            run = run_open_loop(target, workload(rate * duration_s).at_rate(rate))
            assert {r.outcome for r in run.records} <= {"completed", "refused"}
            refusals_ms = sorted(
                1000 * (r.ended_s - r.sent_s) for r in run.records if not r.is_completed
            )
            rates[factor] = steady_rate(run)
            print(
                f"At {factor} times that: {rates[factor]:.2f} requests/s, and {len(refusals_ms)} "
                f"refusals with a p99 of {percentile(refusals_ms or [0], 99):.0f} ms"
            )
    share = 100 * rates[10] / max(peak, *rates.values())
    targets.at_least("Completed at ten times capacity, of the peak", share, 90, "%")


def measure_huge_bodies() -> None:
    """On a model that costs nothing, so that whatever holds the router up shows."""
    with (
        tempfile.TemporaryDirectory() as folder,
        start_fleet("1P1D", write_free_model(Path(folder)), ["device=cpu"]) as fleet,
    ):
        target = HttpTarget(fleet.url)

        def longest_wait_ms() -> float:
            summary = summarize(run_closed_loop(target, synthetic_workload(2, 16, 500), 1))
            assert summary.gap_ms and summary.ttft_ms and not summary.failed
            return max(summary.gap_ms.max, summary.ttft_ms.max)

        alone_ms = max(longest_wait_ms() for _ in range(5))
        print(f"{'Longest wait of a stream, alone':<52}{alone_ms:>8.0f} ms")
        for name, (route, body) in HUGE_BODIES.items():
            data, waits_ms = json.dumps(body).encode(), []
            with ThreadPoolExecutor(1) as pool:
                posts = [pool.submit(_post, fleet.url + route, data) for _ in range(3)]
                while not posts[-1].done():
                    waits_ms.append(longest_wait_ms())
            print(f"{f'{name} ({posts[-1].result()})':<52}{max(waits_ms):>8.0f} ms")


def _post(url: str, data: bytes) -> int:
    try:
        with urllib.request.urlopen(url, data) as response:
            response.read()
            return response.status
    except urllib.error.HTTPError as error:
        return error.code


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--seconds", type=float, default=50, help="for each rate; 0 skips them")
    options = parser.parse_args()

    print(describe_machine())
    targets = Targets()
    measure_huge_bodies()
    if options.seconds:
        measure_overload(targets, options.model, options.seconds)
    return min(1, targets.num_missed)


if __name__ == "__main__":
    sys.exit(main())
