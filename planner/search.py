"""Finds the deployment with the most goodput for its devices, or the fewest devices for a rate."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ..core.config.settings import Role
from ..core.utils.errors import SetupError
from .layouts import layouts_to_search
from .option import MOST_SIMULATED_WHOLE, Option
from .pool import Pool, Progress, open_pool
from .problem import Candidate, Point, Problem, SearchResult
from .sizing import fewest_workers
from .trial import Cell

_NUM_FINALISTS = 3  # of each kind
_NUM_SPLITS_SHOWN = 11
_LOAD_CHANGES = (0.7, 1.0, 1.3)

_Cells = dict[Role, list[Cell]]


def search(problem: Problem, progress: Progress = lambda *stage: None) -> SearchResult:
    with open_pool(problem.workload, progress) as pool:
        cells = _search_cells(problem, pool)
        finalists = _smallest(problem, cells, pool) if problem.rate else _fastest(problem, cells)
        if not finalists:
            room = "" if problem.rate else f" on {problem.num_devices} devices"
            remedy = "Leave" if problem.rate else "Raise --devices, or leave"
            raise SetupError(
                f"No worker with these settings holds the longest request{room}. "
                f"{remedy} the layout to be searched."
            )
        jobs = [partial(option.simulate_whole, problem) for option in finalists]
        options = pool.run("Simulating the best fleets", jobs)
        options.sort(key=partial(_score, rate=problem.rate), reverse=True)
        candidates, load_changes = _explain(problem, options, pool)
    known = {candidate.fleets: candidate for candidate in candidates}
    splits = _other_proportions(problem, options)
    return SearchResult(candidates, tuple(known.get(s.fleets, s) for s in splits), load_changes)


def _search_cells(problem: Problem, pool: Pool) -> _Cells:
    budget = problem.num_devices
    num_spare = budget - min(costs.num_devices for costs in problem.costs.layouts)
    budgets: dict[Role, int] = {"generation": num_spare, "mixed": budget, "context": num_spare}
    searches = [s for role, most in budgets.items() for s in layouts_to_search(problem, role, most)]
    # The slowest role comes first.
    cells = pool.run("Simulating each role's layouts", [each.run for each in searches])
    return {role: [cell for cell in cells if cell.fleet.role == role] for role in budgets}


def _fastest(problem: Problem, cells: _Cells) -> list[Option]:
    """The most promising mixed fleets and splits within the budget."""
    budget, pairs = problem.num_devices, itertools.product(cells["context"], cells["generation"])
    mixed = [Option.scale_up([(c, budget // c.fleet.costs.num_devices)]) for c in cells["mixed"]]
    ranges = list(filter(None, (list(_splits(budget, *pair)) for pair in pairs)))
    splits = max(ranges, key=lambda each: max(map(_score, each)), default=[])
    # Estimates for small fleets are rough, so the best one's neighbours get a chance too.
    are_all_wanted = len(splits) < MOST_SIMULATED_WHOLE
    best_splits = [max(r, key=_score) for r in ranges if not (r is splits and are_all_wanted)]
    return _best(mixed) + _best(best_splits + splits * are_all_wanted)


def _smallest(problem: Problem, cells: _Cells, pool: Pool) -> list[Option]:
    """The smallest mixed fleets and splits for the rate, and those just short of the best."""
    pairs = itertools.product(cells["context"], cells["generation"])
    jobs = [partial(fewest_workers, each, problem) for each in (*zip(cells["mixed"]), *pairs)]
    found, finalists = pool.run("Finding the fewest workers", jobs), list[Option]()

    def size(options: list[Option]) -> tuple[bool, int, float]:
        candidate = options[0].candidate
        return not candidate.goodput, candidate.num_devices, -candidate.goodput

    for is_split in (False, True):
        ranked = sorted((f for f in found if f[0].candidate.is_split == is_split), key=size)
        finalists += itertools.chain(*ranked[:1], (each[0] for each in ranked[1:_NUM_FINALISTS]))
    return finalists


def _explain(
    problem: Problem, options: list[Option], pool: Pool
) -> tuple[tuple[Candidate, ...], dict[float, Point]]:
    """Runs the winner under other loads, and each loser under a load that it cannot serve."""
    winner, goodput = options[0], options[0].candidate.goodput
    target = problem.rate or goodput
    shares = _LOAD_CHANGES if goodput and goodput >= target else ()
    jobs = [partial(winner.run, share * target) for share in shares]
    losers: list[int] = []
    for index, option in enumerate(options):
        own, point = option.candidate.goodput, option.candidate.breaking_point
        if point and (own < target or not own or (index and not problem.rate)):
            losers.append(index)
            jobs.append(partial(option.run, max(target, point.rate) if own else point.rate))
    points = pool.run("Trying other loads", jobs)
    shortfalls = dict(zip(losers, points[len(shares) :], strict=True))
    candidates = (replace(o.candidate, shortfall=shortfalls.get(i)) for i, o in enumerate(options))
    return tuple(candidates), dict(zip(shares, points, strict=False))


def _splits(budget: int, context: Cell, generation: Cell) -> Iterator[Option]:
    """Each number of context servers, with as many generation servers as are left."""
    for num_contexts in itertools.count(1):
        num_left = budget - num_contexts * context.fleet.costs.num_devices
        if (num_decoders := num_left // generation.fleet.costs.num_devices) < 1:
            return
        yield Option.scale_up([(context, num_contexts), (generation, num_decoders)])


def _other_proportions(problem: Problem, options: list[Option]) -> list[Candidate]:
    """Picks a few splits of the best one's layouts that are evenly apart, and the best one."""
    if (best := next((option for option in options if option.candidate.is_split), None)) is None:
        return []
    budget = best.candidate.num_devices if problem.rate else problem.num_devices
    splits = [option.candidate for option in _splits(budget, *(cell for cell, _ in best.parts))]
    stride, fleets = -(-len(splits) // _NUM_SPLITS_SHOWN), best.candidate.fleets
    return [s for i, s in enumerate(splits) if i % stride == stride // 2 or s.fleets == fleets]


def _score(option: Option, rate: float | None = None) -> tuple[bool, int, float, bool]:
    candidate = option.candidate
    serves = rate is not None and candidate.goodput >= rate
    return serves, -candidate.num_devices * serves, candidate.goodput, not candidate.is_split


def _best(options: list[Option]) -> list[Option]:
    return sorted(options, key=_score, reverse=True)[:_NUM_FINALISTS]
