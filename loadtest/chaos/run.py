"""One chaos run: the baseline answers, and then a round of the same requests for each fault."""

import asyncio
import contextlib
import itertools
import json
import re
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from splitserve.v1.inference_pb2 import Request

from ...cluster.local import Placement
from ...core.config.loading import load_settings
from ...core.config.settings import Role, Settings
from ..fleet import start_fleet
from . import greedy, network
from .faults import ENDINGS, PARTITIONS, SURVIVORS, Fault, inject, plan_faults, roll
from .fleet import COUNTS, NUM_WORKERS, ChaosFleet, Worker, memory_mb, start_chaos_fleet
from .traffic import Findings, Outcome, make_request, send_all

_DEFAULT_SETS = ("kv_cache_config.max_tokens=8192",)  # small, so that blocks are soon reused
_NUM_ROLLED = 200  # of the requests, which are sent over and over during a roll
_HEAD_START_S = 1
_CRASH = re.compile(r"^Traceback|^\S+ ERROR ", re.MULTILINE)


@dataclass(frozen=True)
class ChaosPlan:
    num_requests: int
    num_faults: int
    num_partitions: int
    concurrency: int
    seed: int
    num_greedy: int = 0
    roll_to: str | None = None


async def run_chaos(
    plan: ChaosPlan,
    sets: Sequence[str],
    log: Path,
    report: Callable[[str], None],
    place: Callable[[Settings, dict[Role, int]], Sequence[Placement]],
) -> Findings:
    """`sets` must name the model. With partitions, call `enter_own_network` first."""
    sets = (*_DEFAULT_SETS, *sets)
    settings = load_settings(sets=sets)
    placements, timeout_s = place(settings, COUNTS), settings.router.freeze_timeout_s
    faults = plan_faults(
        plan.seed, plan.num_faults, plan.num_partitions, plan.num_greedy, timeout_s
    )
    requests = [make_request(plan.seed, index) for index in range(plan.num_requests)]
    report("Taking the undisturbed answers from one mixed worker.")
    expected = await _baseline(sets, None, requests, plan.concurrency)
    rolled, expected_rolled = requests[:_NUM_ROLLED], list[Outcome]()
    if plan.roll_to is not None:
        expected_rolled = await _baseline(sets, plan.roll_to, rolled, plan.concurrency)

    findings, nowhere = Findings(), contextlib.nullcontext([None] * NUM_WORKERS)
    with network.make_hosts(NUM_WORKERS) if plan.num_partitions else nowhere as sites:
        async with start_chaos_fleet(sets, placements, sites, log) as fleet:
            rounds = _Rounds(fleet, plan, findings)
            for index, fault in enumerate(faults):
                victim, share = await rounds.find_victim(fault), slice(index, None, len(faults))
                beside = f", beside {', '.join(fault.loads)}" if fault.loads else ""
                report(f"{index + 1}/{len(faults)}: {fault.kind}, {victim['id']}{beside}")
                outcomes = await rounds.run_fault_round(fault, victim, requests[share])
                findings.add_round(_kind_of_round(faults, index), outcomes, expected[share])
            await rounds.check_workers(sum(fault.kind in ENDINGS for fault in faults))
            if plan.roll_to is not None:  # last, since it ends the workers that could show a leak
                report("Rolling every worker to the other checkpoint.")
                during, after = await rounds.run_roll(plan.roll_to, rolled)
                findings.add_roll(during, after, expected[:_NUM_ROLLED], expected_rolled)
                await rounds.check_workers(NUM_WORKERS)
    if num_crashes := len(_CRASH.findall(log.read_text(errors="replace"))):  # noqa: ASYNC240
        findings.problems["A server logged an error."] += num_crashes
    return findings


async def _baseline(
    sets: Sequence[str], model: str | None, requests: list[Request], concurrency: int
) -> list[Outcome]:
    sets = [*sets, "kv_cache_config.enable_block_reuse=false"]
    sets += [] if model is None else [f"model={json.dumps(model)}"]
    with start_fleet("1M", sets=sets) as oracle:
        return await send_all(oracle.grpc_address, None, requests, concurrency)


def _kind_of_round(faults: list[Fault], index: int) -> str:
    if faults[index].loads:
        return "any, beside greedy loads"
    # After a cut, TCP's backoff can hold a connection up for seconds more.
    follows_cut = index > 0 and faults[index - 1].kind in PARTITIONS
    return "any, just after a cut" if follows_cut else faults[index].kind


class _Rounds:
    def __init__(self, fleet: ChaosFleet, plan: ChaosPlan, findings: Findings) -> None:
        self._fleet, self._plan, self._findings = fleet, plan, findings
        self._worker_ids: set[str] = set()
        self._num_endings = 0

    async def find_victim(self, fault: Fault) -> Worker:
        return (await self._wait_until_ready([fault.victim], NUM_WORKERS - 1))[fault.victim]

    async def run_fault_round(
        self, fault: Fault, victim: Worker, requests: list[Request]
    ) -> list[Outcome]:
        is_time = asyncio.Event()

        def in_turn() -> Iterator[Request]:
            for index, request in enumerate(requests):
                if index >= int(fault.moment * len(requests)):
                    is_time.set()
                yield request

        async with self._under_greedy_load(fault.loads):
            traffic = asyncio.create_task(self._send(in_turn()))
            await is_time.wait()
            await inject(fault, victim, self._fleet)
            outcomes = await traffic
        workers, sizes_mb = await self._fleet.workers(), self._findings.memory_mb
        sizes_mb["router"].append(memory_mb(self._fleet.router_pid))
        for survivor in (workers[index] for index in SURVIVORS):
            sizes_mb[survivor["id"].partition("-")[0]].append(memory_mb(survivor["pid"]))
        return outcomes

    async def run_roll(
        self, model: str, requests: list[Request]
    ) -> tuple[list[Outcome], list[Outcome]]:
        """Returns the outcomes of repeating these requests during a roll, and of once after it."""
        rolling = asyncio.create_task(roll(self._fleet, model))
        endless = itertools.cycle(requests)
        during = await self._send(itertools.takewhile(lambda _: not rolling.done(), endless))
        self._worker_ids |= await rolling
        return during, await self._send(requests)

    async def check_workers(self, num_more_endings: int) -> None:
        await self._wait_until_ready((), NUM_WORKERS)
        if await self._fleet.wait_until(lambda workers: all(map(_is_clean, workers)), 10) is None:
            self._findings.problems["A pool did not end clean."] += 1
        self._num_endings += num_more_endings
        if len(self._worker_ids) > NUM_WORKERS + self._num_endings:
            self._findings.problems["A worker died by itself."] = 1

    async def _wait_until_ready(self, indices: Sequence[int], least: int) -> list[Worker]:
        workers = await self._fleet.wait_until_ready(indices, least)
        self._worker_ids |= {worker["id"] for worker in workers}
        return workers

    async def _send(self, requests: Iterable[Request]) -> list[Outcome]:
        tenant = self._fleet.checked_tenant
        return await send_all(tenant.grpc_address, tenant.key, requests, self._plan.concurrency)

    @contextlib.asynccontextmanager
    async def _under_greedy_load(self, names: Sequence[str]) -> AsyncIterator[None]:
        """The greedy tenant sends these loads from a little before the block until its end."""
        if not names:
            yield
            return
        async with greedy.connect(self._fleet.greedy_tenant, self._plan.seed) as tenant:
            async with tenant.sending([greedy.LOADS[name] for name in names]):
                await asyncio.sleep(_HEAD_START_S)
                yield
            self._findings.greedy_statuses.update(tenant.statuses)
            for status, count in tenant.failures.items():
                self._findings.problems[f"The greedy tenant got {status}."] += count


def _is_clean(worker: Worker) -> bool:
    blocks, num_sequences = worker["blocks"], worker["num_running"] + worker["num_waiting"]
    is_idle = worker["state"] == "ready" and num_sequences == 0
    return is_idle and blocks["free"] + blocks["cached"] == blocks["total"]
