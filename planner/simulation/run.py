"""Sending a workload through a simulated deployment."""

import asyncio
import contextlib
import functools
import gc
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...core.config.settings import AutoBalanceConfig, Role, Settings
from ...core.serving.request_context import RequestContext
from ...loadtest.load.limits import Slo
from ...loadtest.load.records import RequestRecord, Run
from ...loadtest.load.workload import RequestSpec, Workload
from ...router.admin.balancing.balancer import Balancer
from ...router.admin.balancing.demand import DemandMeter
from ...router.dispatch.routed_request import RoutedRequest
from ..fleet import Fleet
from .assembly import Deployment
from .link import Flight
from .traffic import SimulatedRecord, render, render_blank
from .worker import SimulatedWorker


@dataclass(frozen=True)
class Simulation:
    run: Run
    """As `bench` would have recorded it, by the virtual clock."""
    workers: list[SimulatedWorker]
    role_changes: list[tuple[float, Role]]
    """When the balancer changed a worker's duty, and to what."""


def simulate(
    fleets: Sequence[Fleet],
    workload: Workload,
    settings: Settings,
    give_up: tuple[Slo, float] | None = None,
    is_exact: bool = False,
) -> Simulation:
    """`settings` are for the router. Every request must fit every worker.

    With `give_up`, it stops once more than that share of the requests has missed those limits.
    """
    with _undisturbed():
        return _Driver(Deployment(fleets, workload, settings, is_exact), workload, give_up).run(
            settings.router.auto_balance_config
        )


class _Driver:
    def __init__(
        self, deployment: Deployment, workload: Workload, give_up: tuple[Slo, float] | None
    ) -> None:
        self._deployment, self._loop, self._workload = deployment, deployment.loop, workload
        self._limits, share = give_up or (Slo(), 1)
        self._num_misses_left = int(share * len(workload) + 1e-9)
        self._num_left = len(workload)
        self._records: list[RequestRecord] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._role_changes: list[tuple[float, Role]] = []

    def run(self, balance: AutoBalanceConfig) -> Simulation:
        loop, links = self._loop, self._deployment.links
        delay_s = links[0].worker.fleet.costs.request_s
        for number, spec in enumerate(self._workload.requests, start=1):
            loop.at(spec.time_s + delay_s, functools.partial(self._arrive, number, spec))
        self._tasks.update(loop.create_task(link.forward_commands()) for link in links)
        if balance.enable:
            self._tasks.add(loop.create_task(self._balance(balance)))
        loop.run_until(lambda: not self._num_left or self._num_misses_left < 0)
        for task in self._tasks:
            task.cancel()
        duration_s = loop.now_s
        loop.run_until(lambda: True)
        for task in self._tasks:
            if not task.cancelled():
                task.result()
        run = Run(self._records, len(self._workload), duration_s)
        return Simulation(run, [link.worker for link in links], self._role_changes)

    def _arrive(self, number: int, spec: RequestSpec) -> None:
        self._tasks.add(self._loop.create_task(self._send(number, spec)))

    async def _send(self, number: int, spec: RequestSpec) -> None:
        deployment, seed = self._deployment, self._workload.content_seed
        request, prompt = render(spec, seed) if deployment.needs_content else render_blank(spec)
        record = SimulatedRecord(spec.time_s, spec.max_tokens, len(prompt), sent_s=spec.time_s)
        self._records.append(record)
        deployment.flights[number] = Flight(prompt, record)
        async for _ in deployment.dispatcher.run(RoutedRequest(RequestContext(number), request)):
            pass
        del deployment.flights[number]
        record.outcome, record.ended_s = "completed", self._loop.now_s
        record.num_output_tokens = len(record.token_times_s)
        self._num_left -= 1
        self._num_misses_left -= not self._limits.are_met_by(record)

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
