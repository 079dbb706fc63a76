"""Sending a workload through a simulated deployment."""

import asyncio
import contextlib
import functools
import gc
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...core.config.settings import AutoBalanceConfig, Role, Settings
from ...core.serving.request_context import RequestContext
from ...loadtest.load.limits import Slo
from ...loadtest.load.records import RequestRecord, Run
from ...loadtest.load.workload import RequestSpec, Workload
from ...router.admin.balancing.balancer import Balancer
from ...router.admin.balancing.demand import DemandMeter
from ...router.dispatch.routed_request import RoutedRequest
from ..costs.model import Costs
from ..fleet import Fleet
from .assembly import Deployment
from .backlog import LAPS_TO_SEE_GROWTH, Backlog
from .cores import SharedCores, fills
from .link import Flight
from .traffic import SimulatedRecord, render, render_blank
from .worker import SimulatedWorker

_MOST_REQUESTS = 50_000  # to which a workload is lengthened
_TELLING_REQUESTS = 1500  # enough to show by how much an overload misses the limits
_LENGTHENING = 1 / 8  # at a time


class Goal(NamedTuple):
    """With one, the workload is sent again and again, until it is plain whether its rate lasts."""

    limits: Slo
    good_share: float
    may_give_up: bool = True
    """Whether to stop at once when too many have missed the limits."""


@dataclass(frozen=True)
class Simulation:
    run: Run
    """As `bench` would have recorded it, by the virtual clock."""
    workers: list[SimulatedWorker]
    role_changes: list[tuple[float, Role]]
    """When the balancer changed a worker's duty, and to what."""
    has_settled: bool
    unserved_share: float
    """See `Backlog`. These two are only known with a `Goal`."""


def simulate(
    fleets: Sequence[Fleet],
    workload: Workload,
    settings: Settings,
    goal: Goal | None = None,
    is_exact: bool = False,
    machine: Costs | None = None,
) -> Simulation:
    """`settings` are for the router. Every request must fit every worker.

    If the fleets fill the cores of `machine`, they share them as under `up`.
    """
    with _undisturbed():
        deployment = Deployment(fleets, workload, settings, is_exact)
        if machine is not None and fills(fleets, machine):
            SharedCores([link.worker for link in deployment.links], machine)
        return _Driver(deployment, workload, goal).run(settings.router.auto_balance_config)


class _Driver:
    def __init__(self, deployment: Deployment, workload: Workload, goal: Goal | None) -> None:
        self._deployment, self._loop, self._workload = deployment, deployment.loop, workload
        self._goal = goal
        self._delay_s = deployment.links[0].worker.fleet.costs.request_s
        self._lap_s = len(workload) / (workload.rate or math.inf)
        self._has_settled, self._unserved_share = False, 0.0
        self._num_planned, self._num_ended, self._num_missed = len(workload), 0, 0
        self._is_sending = True
        self._records: list[RequestRecord] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._role_changes: list[tuple[float, Role]] = []

    def run(self, balance: AutoBalanceConfig) -> Simulation:
        loop, links = self._loop, self._deployment.links
        self._schedule(0)
        self._tasks.update(loop.create_task(link.forward_commands()) for link in links)
        if balance.enable:
            self._tasks.add(loop.create_task(self._balance(balance)))
        loop.run_until(self._is_over)
        for task in self._tasks:
            task.cancel()
        duration_s = loop.now_s
        loop.run_until(lambda: True)
        for task in self._tasks:
            if not task.cancelled():
                task.result()
        run = Run(self._records, self._num_planned, duration_s)
        workers = [link.worker for link in links]
        return Simulation(run, workers, self._role_changes, self._has_settled, self._unserved_share)

    def _is_over(self) -> bool:
        if self._goal and self._goal.may_give_up and self._is_too_many(self._num_missed):
            return True
        return self._num_ended == self._num_planned and not self._is_sending

    def _is_too_many(self, num_missed: int) -> bool:
        assert self._goal is not None
        return num_missed > (1 - self._goal.good_share) * self._num_planned + 1e-9

    def _schedule(self, index: int) -> None:
        lap, position = divmod(index, len(self._workload))
        spec = self._workload.requests[position]
        time_s = lap * self._lap_s + spec.time_s
        arrive = functools.partial(self._arrive, index, spec, lap, time_s)
        self._loop.at(max(self._loop.now_s, time_s + self._delay_s), arrive)

    def _arrive(self, index: int, spec: RequestSpec, lap: int, time_s: float) -> None:
        if index == self._num_planned:
            if not self._needs_more():
                self._is_sending = False
                return
            self._num_planned += math.ceil(_LENGTHENING * self._num_planned)
        self._tasks.add(self._loop.create_task(self._send(index + 1, spec, lap, time_s)))
        if self._goal or index + 1 < self._num_planned:
            self._schedule(index + 1)
        else:
            self._is_sending = False

    def _needs_more(self) -> bool:
        goal = self._goal
        assert goal is not None
        enough = LAPS_TO_SEE_GROWTH * len(self._workload)
        backlog = Backlog(self._records, self._loop.now_s, len(self._workload), self._lap_s)
        self._has_settled = backlog.has_settled()
        self._unserved_share = 0.0 if self._has_settled else backlog.unserved_share()
        if self._has_settled or self._unserved_share:
            return False
        if self._num_planned < min(enough, _TELLING_REQUESTS) and not goal.may_give_up:
            return True
        running, now_s = self._deployment.flights.values(), self._loop.now_s
        num_overdue = sum(goal.limits.is_overdue(flight.record, now_s) for flight in running)
        is_bad = self._is_too_many(self._num_missed + num_overdue)
        return not is_bad and self._num_planned < max(enough, _MOST_REQUESTS)

    async def _send(self, number: int, spec: RequestSpec, lap: int, time_s: float) -> None:
        """Each lap has new tokens, so that it finds as much in the caches as the first did."""
        deployment, seed = self._deployment, self._workload.content_seed + lap
        request, prompt = render(spec, seed) if deployment.needs_content else render_blank(spec)
        record = SimulatedRecord(time_s, spec.max_tokens, len(prompt), sent_s=time_s)
        self._records.append(record)
        deployment.flights[number] = Flight(prompt, record)
        async for _ in deployment.dispatcher.run(RoutedRequest(RequestContext(number), request)):
            pass
        del deployment.flights[number]
        record.outcome, record.ended_s = "completed", self._loop.now_s
        record.num_output_tokens = len(record.token_times_s)
        self._num_ended += 1
        self._num_missed += bool(self._goal and not self._goal.limits.are_met_by(record))

    async def _balance(self, config: AutoBalanceConfig) -> None:
        links = {
            link.remote: link for link in self._deployment.links if link.remote.role != "mixed"
        }
        meter, balancer, workers = DemandMeter(config), Balancer(config), list(links)
        while True:
            await asyncio.sleep(config.interval_s)
            for remote, link in links.items():
                remote.work = link.worker.scheduler.totals.work()
            now_s = self._loop.now_s
            demand = meter.measure(now_s, workers, self._deployment.dispatcher.num_queued)
            for worker, role, is_lent in balancer.decide(now_s, workers, demand):
                duty = worker.duty
                links[worker].set_role(role, is_lent)
                if worker.duty != duty:
                    self._role_changes.append((now_s, worker.duty))


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """By the router's announcing each worker, or by collections of what is not garbage yet."""
    logger = logging.getLogger("splitserve.router")
    level = logger.level
    logger.setLevel(logging.WARNING)
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        logger.setLevel(level)
