"""Decides which workers change role. It has no clock and makes no calls, so it can be simulated.

A fleet's pressure is its demand divided by its workers. At 1 it is at its latency limit.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ....core.config.roles import OTHER_PHASE
from ....core.config.settings import AutoBalanceConfig, Role
from ...registry.remote_worker import RemoteWorker
from .demand import Demand

_HIGH = 0.7  # below this pressure, a fleet needs no help
_LOW = 0.5  # it is helped down to this, and gives loans back below it
_MIN_GAIN = 0.15  # in the higher of the two pressures, for a change to be worth it
_PATIENCE = 3  # intervals in a row that ask for the same, before a worker moves for good


class Change(NamedTuple):
    worker: RemoteWorker
    role: Role
    is_lent: bool = False


class Balancer:
    def __init__(self, config: AutoBalanceConfig) -> None:
        self._hold_s = config.hold_s
        self._minimum = {
            "context": config.min_context_servers,
            "generation": config.min_generation_servers,
        }
        self._needy: Role | None = None
        self._streak = 0  # intervals in a row in which that fleet has needed workers
        self._last_gain = dict.fromkeys(OTHER_PHASE, -math.inf)  # when each last got a worker

    def decide(self, now: float, workers: Sequence[RemoteWorker], demand: Demand) -> list[Change]:
        """`workers` are the ready ones of both fleets."""
        sizes: dict[Role, int] = {r: sum(w.duty == r for w in workers) for r in OTHER_PHASE}
        needy, count = _best_shift(demand, sizes)
        self._streak = self._streak + 1 if count and needy == self._needy else min(count, 1)
        self._needy = needy
        if not count:
            return list(self._end_loans(now, workers, demand))
        changes = list(self._help(now, needy, count, workers))
        if changes:
            self._last_gain[needy] = now
        return changes

    def _help(
        self, now: float, needy: Role, count: int, workers: Sequence[RemoteWorker]
    ) -> Iterator[Change]:
        """Take back lent workers first. Idle ones are lent at once; busy ones move after a wait."""
        donor = OTHER_PHASE[needy]
        is_empty = not any(worker.duty == needy for worker in workers)
        is_held = now - self._last_gain[donor] < self._hold_s and not is_empty
        num_movable = self._num_spare(donor, workers) if self._streak >= _PATIENCE else 0
        donors = [worker for worker in workers if worker.duty == donor]
        donors.sort(key=lambda worker: (not worker.is_lent, worker.num_requests))
        for worker in donors[:count]:
            if worker.is_lent:
                yield Change(worker, needy)
            elif is_held:
                return
            elif num_movable > 0:
                num_movable -= 1
                yield Change(worker, needy)
            elif not worker.num_requests:
                yield Change(worker, donor, is_lent=True)

    def _end_loans(
        self, now: float, workers: Sequence[RemoteWorker], demand: Demand
    ) -> Iterator[Change]:
        """End at most one loan: the worker returns if the borrower can spare it, or else stays."""
        for worker in workers:
            borrower = worker.duty
            if worker.is_lent and now - self._last_gain[borrower] >= self._hold_s:
                num_left = sum(each.duty == borrower for each in workers) - 1
                if _pressure(demand[borrower], num_left) < _LOW:
                    yield Change(worker, worker.role)
                    return
                if self._num_spare(worker.role, workers) > 0:
                    yield Change(worker, borrower)
                    return

    def _num_spare(self, role: Role, workers: Sequence[RemoteWorker]) -> int:
        return sum(worker.role == role for worker in workers) - self._minimum[role]


def _best_shift(demand: Demand, sizes: dict[Role, int]) -> tuple[Role, int]:
    """The fleet under more pressure, and how many workers it should get. Each keeps one."""
    needy = max(sizes, key=lambda role: _pressure(demand[role], sizes[role]))
    donor = OTHER_PHASE[needy]

    def worst_after(count: int) -> float:
        helped = _pressure(demand[needy], sizes[needy] + count)
        return max(helped, _pressure(demand[donor], sizes[donor] - count))

    best = min(range(max(1, sizes[donor])), key=lambda count: max(worst_after(count), _LOW))
    is_worth_it = worst_after(0) > _HIGH and worst_after(best) <= (1 - _MIN_GAIN) * worst_after(0)
    return needy, best if is_worth_it else 0


def _pressure(demand: float, num_workers: int) -> float:
    return demand / num_workers if num_workers else math.inf
