"""The cores of a machine that a fleet fills.

Its workers lend each other the idle ones, by the real policy. The router and the event loops have
none of their own, so their work holds up the steps, and the steps hold up the pulls.
"""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

from ...cluster.lending import deal_cores
from ..costs.model import Costs, StepSize, WorkerCosts
from ..fleet import Fleet
from .worker import SimulatedWorker


def fills(fleets: Sequence[Fleet], machine: Costs) -> bool:
    """Whether it has a thread for each core. Only then does `up` pin them, and lend cores."""
    counts = [fleet.num_workers * (fleet.costs.num_threads or 0) for fleet in fleets]
    return all(counts) and sum(counts) == machine.num_cores


class SharedCores:
    def __init__(self, workers: Sequence[SimulatedWorker], machine: Costs) -> None:
        """Workers of several ranks take no part."""
        self._workers = workers = [w for w in workers if w.fleet.costs.layout.num_ranks == 1]
        self._machine = machine
        self._counts = [worker.fleet.costs.num_devices for worker in workers]  # in use, if busy
        self._lenders = {i for i, worker in enumerate(workers) if worker.fleet.settings.lend_cores}
        self._owners = [i for i in sorted(self._lenders) for _ in range(self._counts[i])]
        self._busy = set[int]()
        self._cost_with = functools.cache(functools.partial(_cost_with, machine))
        self._jitters_with = functools.cache(functools.partial(_jitters_with, machine))
        for index, worker in enumerate(workers):
            worker.on_busy = functools.partial(self._set_busy, index)
            worker.on_submit = self._take_request
            worker.pull_delays_s = itertools.cycle(machine.pull_delays_s or [0.0])
            worker.change_speed(self._cost_with(self._counts[index]))

    def _set_busy(self, changed: int, is_busy: bool) -> None:
        (self._busy.add if is_busy else self._busy.remove)(changed)
        users = deal_cores(self._owners, borrowers := sorted(self._busy & self._lenders))
        for index in borrowers:
            if (count := users.count(index)) != self._counts[index]:
                self._counts[index] = count
                self._workers[index].change_speed(self._cost_with(count))
                self._workers[index].jitters_s = self._jitters_with(count)

    def _take_request(self) -> None:
        num_cores = self._machine.num_cores
        if sum(self._counts[index] for index in self._busy) == num_cores:
            for index in sorted(self._busy):
                self._workers[index].hold_up(self._machine.phase_cpu_s / num_cores)


def _nearest_layouts(machine: Costs, num_cores: int) -> tuple[WorkerCosts, WorkerCosts]:
    layouts = [each for each in machine.layouts if each.layout.num_ranks == 1]
    index = bisect.bisect(layouts, num_cores, key=lambda layout: layout.num_devices)
    return layouts[index - 1], layouts[min(index, len(layouts) - 1)]


def _jitters_with(machine: Costs, num_cores: int) -> Iterator[float]:
    return itertools.cycle(_nearest_layouts(machine, num_cores)[0].jitters_s or [0.0])


def _cost_with(machine: Costs, num_cores: int) -> Callable[[StepSize], float]:
    """Speed is linear between the sizes that were measured, and stops at the largest."""
    low, high = _nearest_layouts(machine, num_cores)
    weight = (num_cores - low.num_devices) / (high.num_devices - low.num_devices or float("inf"))

    def step_s(size: StepSize) -> float:
        own_s = low.step_s(*size)
        if weight:
            own_s = 1 / ((1 - weight) / own_s + weight / high.step_s(*size))
        return own_s + machine.router_cpu.at(size[1]) / num_cores

    return step_s
