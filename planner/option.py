"""A deployment that a search weighs: first scaled up from cells, and then simulated whole."""

import functools
from dataclasses import dataclass, replace
from typing import Self

from .problem import Candidate, Point, Problem
from .simulation.cores import fills
from .trial import Cell, Trial, join_phases

MOST_SIMULATED_WHOLE = 8  # workers. More take too long to fill.
_MOST_SHARING_CORES = 16  # since cells cannot show what lending gains

Part = tuple[Cell, int]
"""A fleet of this many workers like the cell's."""


@dataclass(frozen=True)
class Option:
    candidate: Candidate
    parts: list[Part]
    trial: Trial | None = None  # once it has been simulated whole

    @classmethod
    def scale_up(cls, parts: list[Part]) -> Self:
        weakest, count = min(parts, key=lambda part: part[0].rate_per_worker * part[1])
        if point := weakest.trial.breaking_point:
            role, rate = weakest.fleet.role, point.rate * count / weakest.fleet.num_workers
            point = replace(point, rate=rate, usage={role: point.usage[role]})
        fleets = tuple(replace(cell.fleet, num_workers=size) for cell, size in parts)
        return cls(Candidate(fleets, count * weakest.rate_per_worker, point, is_scaled=True), parts)

    def run(self, rate: float) -> Point:
        if self.trial is not None:
            return self.trial.run(rate)
        points = (cell.run_as_part_of(size, rate) for cell, size in self.parts)
        return functools.reduce(join_phases, points)

    def whole_trial(self, problem: Problem) -> Trial | None:
        """Returns None if it is too large."""
        fleets, costs = self.candidate.fleets, problem.costs
        own, shares_cores = self.parts[0][0].trial, fills(fleets, costs)
        most = _MOST_SHARING_CORES if shares_cores else MOST_SIMULATED_WHOLE
        if sum(fleet.num_workers for fleet in fleets) > most:
            return None
        if fleets == tuple(own.fleets) and (own.machine or not shares_cores):  # it is its own cell
            return replace(own, points=list(own.points))
        return Trial(fleets, problem.workload, problem.limits, problem.settings, costs)

    def simulate_whole(self, problem: Problem) -> Self:
        """Simulates the whole deployment in place of its cells, if it is small enough."""
        if (trial := self.whole_trial(problem)) is None:
            return self
        candidate = self.candidate
        # A whole deployment may miss twice as many as one phase, so it may do where that did not.
        start = candidate.goodput or (point.rate if (point := candidate.breaking_point) else 0)
        if problem.rate:  # its goodput must fall on the right side of that
            start = (max if trial.probe(problem.rate) else min)(start, problem.rate)
        trial.search(start)
        found = {"goodput": trial.goodput, "breaking_point": trial.breaking_point}
        return replace(self, candidate=replace(candidate, is_scaled=False, **found), trial=trial)
