"""Runs the balancer in a router. Other routers learn of its changes from the workers."""

import asyncio
import logging
import time
from collections.abc import Callable

from splitserve.v1.admin_pb2 import SetRoleRequest

from ....core.config.roles import OTHER_PHASE, PROTO_ROLES, effective_role
from ....core.config.settings import RouterSettings
from ....core.utils.errors import SetupError
from ..fan_out import FanOut
from ..roles import assign_role
from .balancer import Balancer, Change
from .demand import Demand, DemandMeter

logger = logging.getLogger(__name__)


class Balancing:
    def __init__(
        self, fan_out: FanOut, settings: RouterSettings, count_queued: Callable[[], int]
    ) -> None:
        self._fan_out, self._registry = fan_out, fan_out.registry
        self._config = settings.auto_balance_config
        if self._config.enable and not self._registry.listed_roles.issuperset(OTHER_PHASE):
            raise SetupError("--auto-balance needs context and generation servers to move between.")
        self._count_queued = count_queued
        self._last_problem = ""

    @property
    def is_in_charge(self) -> bool:
        """Whether no worker knows of a router that has been a balancer for longer."""
        known = {worker.balancer_id for worker in self._registry.workers} - {0}
        return self._config.enable and min(known, default=0) == self._registry.balancer_id

    async def run(self) -> None:
        """Runs until cancelled. A router that is not in charge measures too, to take over."""
        registry, config = self._registry, self._config
        meter, balancer = DemandMeter(config), Balancer(config)
        while self._config.enable:
            await asyncio.sleep(self._config.interval_s)
            workers = [w for w in registry.workers if w.is_ready and w.role in OTHER_PHASE]
            workers = [w for w in workers if w.balancer_id]  # those that have reported their work
            demand = meter.measure(time.monotonic(), workers, self._count_queued())
            if self.is_in_charge and registry.is_in_service and not registry.is_paused:
                changes = balancer.decide(time.monotonic(), workers, demand)
                await asyncio.gather(*(self._apply(change, demand) for change in changes))

    async def _apply(self, change: Change, demand: Demand) -> None:
        worker, role, is_lent = change
        request = SetRoleRequest(role=PROTO_ROLES[role], is_lent=is_lent)
        outcome = await assign_role(self._fan_out, worker, request)
        if not outcome.HasField("error"):
            verb, duty = "is lent to" if is_lent else "is now in", effective_role(role, is_lent)
            logger.info(
                "%s %s the %s fleet. Prefill could use %.1f workers, and decode %.1f.",
                *(worker.info.id, verb, duty, demand["context"], demand["generation"]),
            )
        elif outcome.error.message != self._last_problem:
            self._last_problem = outcome.error.message
            logger.warning("%s cannot change its role. %s", worker.info.id, self._last_problem)
