"""Simulated workers that lend each other their idle cores, by the real policy."""

import bisect
import functools
from collections.abc import Callable, Sequence

from ...cluster.lending import deal_cores
from ..costs.model import Costs, WorkerCosts
from ..fleet import Fleet
from .worker import SimulatedWorker


def lenders(fleets: Sequence[Fleet], machine: Costs) -> list[Fleet]:
    """`up` pins threads, and so lends cores, only if the workers have one for each core."""
    if sum(fleet.num_devices for fleet in fleets) != machine.num_cores:
        return []
    if not all(fleet.costs.num_threads for fleet in fleets):
        return []
    able = [f for f in fleets if f.settings.lend_cores and f.costs.layout.num_ranks == 1]
    return able if sum(fleet.num_workers for fleet in able) > 1 else []


def lend_cores(workers: Sequence[SimulatedWorker], fleets: Sequence[Fleet], machine: Costs) -> None:
    """Has the workers of these fleets lend to one another from now on."""
    workers = [worker for worker in workers if any(worker.fleet is fleet for fleet in fleets)]
    layouts = [each for each in machine.layouts if each.layout.num_ranks == 1]
    counts = [worker.fleet.costs.num_devices for worker in workers]
    owners = [index for index, count in enumerate(counts) for _ in range(count)]
    cost_with = functools.cache(functools.partial(_step_s_with, layouts))
    busy = set[int]()

    def set_busy(changed: int, is_busy: bool) -> None:
        (busy.add if is_busy else busy.remove)(changed)
        users = deal_cores(owners, order := sorted(busy))
        for index in order:
            if (count := users.count(index)) != counts[index]:
                counts[index] = count
                workers[index].change_speed(cost_with(count))

    for index, worker in enumerate(workers):
        worker.on_busy = functools.partial(set_busy, index)


def _step_s_with(layouts: list[WorkerCosts], num_cores: int) -> Callable[..., float]:
    """Speed is linear between the sizes that were measured, and stops at the largest."""
    index = bisect.bisect(layouts, num_cores, key=lambda layout: layout.num_devices)
    low, high = layouts[index - 1], layouts[min(index, len(layouts) - 1)]
    if low is high or low.num_devices == num_cores:
        return low.step_s
    weight = (num_cores - low.num_devices) / (high.num_devices - low.num_devices)
    return lambda *size: 1 / ((1 - weight) / low.step_s(*size) + weight / high.step_s(*size))
