"""Finds the deployment with the most goodput for a budget of devices, on several cores."""

import functools
import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace

from ..core.config.settings import Role
from ..core.utils import machine
from ..core.utils.errors import SetupError
from .layouts import ChunkSearch, layouts_to_search
from .problem import Candidate, Point, Problem, SearchResult
from .trial import Cell, Trial, join_phases

_MOST_SIMULATED_WHOLE = 8  # workers. A workload that loads more is over before they are full.
_NUM_FINALISTS = 3  # of each kind
_NUM_SPLITS_SHOWN = 11
_LOAD_CHANGES = (0.7, 1.0, 1.3)

_Part = tuple[Cell, int]
"""A fleet of this many workers like the cell's."""
_LEAST_REQUESTS = 500  # fewer are simulated sooner than a process starts
_MOST_PROCESSES = 6


@dataclass(frozen=True)
class _Option:
    candidate: Candidate
    run: Callable[[float], Point]
    """Simulates the candidate at another rate."""


def search(problem: Problem) -> SearchResult:
    with make_executor(len(problem.workload)) as executor:
        mixed, ranges = _scale_up_cells(problem, executor)
        splits = max(ranges, key=lambda each: _score(max(each, key=_score)), default=[])
        # Estimates for small fleets are rough, so the best one's neighbours get a chance too.
        are_all_wanted = len(splits) < _MOST_SIMULATED_WHOLE
        best_splits = [max(r, key=_score) for r in ranges if not (r is splits and are_all_wanted)]
        finalists = _best(mixed) + _best(best_splits + splits * are_all_wanted)
        if not finalists:
            raise SetupError(
                f"No worker with these settings holds the longest request on {problem.num_devices} "
                "devices. Raise --devices, or leave the layout to be searched."
            )
        options = list(executor.map(_simulate_whole, finalists, itertools.repeat(problem)))
        options.sort(key=_score, reverse=True)
        goodput = options[0].candidate.goodput
        points = executor.map(options[0].run, [s * goodput for s in _LOAD_CHANGES if goodput])
        load_changes = dict(zip(_LOAD_CHANGES, points, strict=False))
    known = {option.candidate.fleets: option.candidate for option in options}
    shown = tuple(known.get(each.fleets, each) for each in _spread(splits))
    return SearchResult(tuple(known.values()), shown, load_changes)


def _scale_up_cells(
    problem: Problem, executor: Executor
) -> tuple[list[_Option], list[list[_Option]]]:
    """The mixed fleets, and for each pair of layouts, the splits in every proportion."""
    budget = problem.num_devices
    num_spare = budget - min(costs.num_devices for costs in problem.costs.layouts)
    budgets: dict[Role, int] = {"generation": num_spare, "mixed": budget, "context": num_spare}
    searches = [s for role, most in budgets.items() for s in layouts_to_search(problem, role, most)]
    cells = list(executor.map(ChunkSearch.run, searches))  # the slowest role comes first
    decoders, mixed, contexts = ([c for c in cells if c.fleet.role == role] for role in budgets)
    ranges = (list(_splits(budget, *pair)) for pair in itertools.product(contexts, decoders))
    fleets = [_scale_up([(cell, budget // cell.fleet.costs.num_devices)]) for cell in mixed]
    return fleets, list(filter(None, ranges))


def _splits(budget: int, context: Cell, generation: Cell) -> Iterator[_Option]:
    """Each number of context servers, with as many generation servers as are left."""
    for num_contexts in itertools.count(1):
        num_left = budget - num_contexts * context.fleet.costs.num_devices
        if (num_decoders := num_left // generation.fleet.costs.num_devices) < 1:
            return
        yield _scale_up([(context, num_contexts), (generation, num_decoders)])


def _scale_up(parts: list[_Part]) -> _Option:
    weakest, count = min(parts, key=lambda part: part[0].rate_per_worker * part[1])
    if point := weakest.trial.breaking_point:
        point = replace(point, usage={weakest.fleet.role: point.usage[weakest.fleet.role]})
    fleets = tuple(replace(cell.fleet, num_workers=size) for cell, size in parts)
    candidate = Candidate(fleets, count * weakest.rate_per_worker, point, is_scaled=True)
    return _Option(candidate, functools.partial(_run_parts, parts))


def _run_parts(parts: list[_Part], rate: float) -> Point:
    return functools.reduce(join_phases, (cell.run_as_part_of(size, rate) for cell, size in parts))


def _simulate_whole(option: _Option, problem: Problem) -> _Option:
    """Simulates the whole deployment in place of its cells, if it is small enough."""
    candidate = option.candidate
    if sum(fleet.num_workers for fleet in candidate.fleets) > _MOST_SIMULATED_WHOLE:
        return option
    trial = Trial(candidate.fleets, problem.workload, problem.limits, problem.settings)
    # A whole deployment may miss twice as many as one phase, so it may do where that did not.
    lowest = candidate.breaking_point.rate if candidate.breaking_point else 0
    trial.search(candidate.goodput or lowest)
    found = {"goodput": trial.goodput, "breaking_point": trial.breaking_point}
    return _Option(replace(candidate, is_scaled=False, **found), trial.run)


def _score(option: _Option) -> tuple[float, bool]:
    return option.candidate.goodput, not option.candidate.is_split


def _best(options: list[_Option]) -> list[_Option]:
    return sorted(options, key=_score, reverse=True)[:_NUM_FINALISTS]


def _spread(splits: list[_Option]) -> list[Candidate]:
    """Picks a few splits that are evenly apart, and the best one."""
    stride, best = -(-len(splits) // _NUM_SPLITS_SHOWN), max(splits, key=_score, default=None)
    return [s.candidate for i, s in enumerate(splits) if i % stride == stride // 2 or s is best]


def make_executor(num_requests: int) -> Executor:
    count = min(machine.num_cores(), _MOST_PROCESSES)
    if count == 1 or num_requests < _LEAST_REQUESTS:
        return ThreadPoolExecutor(1)
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _prepare)


def _prepare() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it with no traceback
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
