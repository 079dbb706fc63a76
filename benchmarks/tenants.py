"""One tenant's short requests, and the fleet's memory, while another asks for all it can get.

Exits with 1 if a target is missed.
"""

import argparse
import asyncio
import contextlib
import functools
import multiprocessing
import resource
import secrets
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import uvloop
from report import Targets, describe_machine

from splitserve.core.config.settings import DEFAULT_MODEL
from splitserve.core.utils.network import allow_many_connections
from splitserve.loadtest.chaos.fleet import memory_mb
from splitserve.loadtest.chaos.greedy import (
    LOADS,
    GreedyTenant,
    Load,
    TenantAccess,
    at_once,
    connect,
)
from splitserve.loadtest.fleet import Fleet, start_fleet
from splitserve.loadtest.load.records import percentile
from splitserve.loadtest.load.summary import summarize
from splitserve.loadtest.load.workload import synthetic_workload
from splitserve.loadtest.runs import run_closed_loop, run_open_loop
from splitserve.loadtest.targets.http_target import HttpTarget

SHORT, SHORT_PER_S = (16, 4), 3  # tokens of prompt and output
ORDINARY, NUM_ORDINARY = (512, 64), 8
TEN_TIMES, WITH_FEW_FILES = "ten times capacity", "idle connections"
NUM_FILES = 1024
SETTLING_S = 3


async def send_ordinary(tenant: GreedyTenant) -> None:
    await tenant.post(tenant.endless(ORDINARY[1]) | {"prompt": tenant.ids(ORDINARY[0])})


async def send_ordinary_at(rate: float, tenant: GreedyTenant) -> None:
    async with asyncio.TaskGroup() as tasks:
        next_s = time.monotonic()
        while True:
            tasks.create_task(send_ordinary(tenant))
            await asyncio.sleep((next_s := next_s + 1 / rate) - time.monotonic())


async def keep_ordinary_clients(tenant: GreedyTenant) -> None:
    async def client() -> None:
        while True:
            await send_ordinary(tenant)

    await at_once(client() for _ in range(NUM_ORDINARY))


@functools.cache
def one_loop() -> asyncio.Runner:
    """gRPC goes on calling into the first loop that used it."""
    return asyncio.Runner(loop_factory=uvloop.new_event_loop)


def send_for(
    access: TenantAccess, load: Load, duration_s: float
) -> tuple[Counter[str], dict[str, int]]:
    """In a process of its own, so that its work delays none of the other tenant's timings."""

    async def send() -> tuple[Counter[str], dict[str, int]]:
        async with connect(access, secrets.randbits(32)) as tenant, tenant.sending([load]):
            await asyncio.sleep(duration_s)
            return tenant.statuses.copy(), tenant.failures

    return one_loop().run(send())


@contextlib.contextmanager
def peak_of(measure: Callable[[], float]) -> Iterator[list[float]]:
    """Its one item is the highest value so far."""
    peak, is_over = [measure()], threading.Event()

    def watch() -> None:
        while not is_over.wait(0.05):
            peak[0] = max(peak[0], measure())

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield peak
    finally:
        is_over.set()
        watcher.join()


@dataclass
class Rig:
    fleet: Fleet
    short_target: HttpTarget
    greedy: TenantAccess
    other_process: ProcessPoolExecutor
    duration_s: float

    def fill_pools(self) -> float:
        """A CPU's pool becomes resident only as it is used. Returns requests per second."""
        num_tokens = 32 * max(worker["blocks"]["total"] for worker in self.fleet.workers)
        workload = synthetic_workload(num_tokens // ORDINARY[0] + 16, *ORDINARY)
        target = HttpTarget(self.fleet.url, api_key=self.greedy.key)
        return summarize(run_closed_loop(target, workload, 32)).requests_per_s

    def memory_mb(self) -> float:
        return sum(map(memory_mb, (self.fleet.pid, *(w["pid"] for w in self.fleet.workers))))

    def measure(self, targets: Targets, name: str, load: Load) -> tuple[float, float]:
        """The short requests' p99 time to a first token in ms, and the fleet's peak in MB."""
        workload = synthetic_workload(int(SHORT_PER_S * self.duration_s), *SHORT)
        workload = workload.with_new_content().at_rate(SHORT_PER_S)
        with peak_of(self.memory_mb) as peak_mb:
            sending_s = workload.requests[-1].time_s + 1
            sending = self.other_process.submit(send_for, self.greedy, load, sending_s)
            records = run_open_loop(self.short_target, workload).records
            statuses, failures = sending.result()
            time.sleep(SETTLING_S)
        waits_ms = sorted(1000 * (r.token_times_s[0] - r.sent_s) for r in records if r.is_completed)
        median_ms, p99_ms = (percentile(waits_ms or [0], share) for share in (50, 99))
        print(f"{name}: median {median_ms:.0f} ms, p99 {p99_ms:.0f} ms. It got {dict(statuses)}.")
        for error, count in Counter(r.error for r in records if not r.is_completed).items():
            targets.fail(f"{count} short requests beside {name}: {error}")
        if failures:
            targets.fail(f"{name} got {failures}")
        return p99_ms, peak_mb[0]


@contextlib.contextmanager
def start_rig(model: str, process: ProcessPoolExecutor, duration_s: float) -> Iterator[Rig]:
    """Each load has a new fleet, so that it can reuse no memory that an earlier one took."""
    short_key, greedy_key = keys = [secrets.token_urlsafe() for _ in range(2)]
    with start_fleet("1P1D", model, ["device=cpu"], api_keys=keys) as fleet:
        greedy = TenantAccess(fleet.url, fleet.grpc_address, greedy_key)
        yield Rig(fleet, HttpTarget(fleet.url, api_key=short_key), greedy, process, duration_s)


def main() -> int:
    every_name = [TEN_TIMES, *LOADS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--seconds", type=float, default=20, help="for each load")
    parser.add_argument("--loads", nargs="+", choices=every_name, default=every_name)
    options = parser.parse_args()

    print(describe_machine())
    targets = Targets()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(allow_many_connections).result()
        with start_rig(options.model, process, options.seconds) as rig:
            print(f"Capacity: {(capacity := rig.fill_pools()):.2f} ordinary requests a second")
            ordinary_ms, _ = rig.measure(targets, "an ordinary load", keep_ordinary_clients)
        loads = LOADS | {TEN_TIMES: functools.partial(send_ordinary_at, 10 * capacity)}
        for name in sorted(options.loads, key=WITH_FEW_FILES.__eq__):
            if name == WITH_FEW_FILES:  # last, since a hard limit cannot be raised again
                resource.setrlimit(resource.RLIMIT_NOFILE, (NUM_FILES, NUM_FILES))
            with start_rig(options.model, process, options.seconds) as rig:
                rig.fill_pools()
                start_mb = rig.memory_mb()
                p99_ms, peak_mb = rig.measure(targets, name, loads[name])
            targets.at_most(f"  p99 beside {name}", p99_ms / ordinary_ms, 3, "x")
            targets.at_most(f"  Growth beside {name}", peak_mb - start_mb, 500, "MB")
    return min(1, targets.num_missed + len(targets.problems))


if __name__ == "__main__":
    sys.exit(main())
