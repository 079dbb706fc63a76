"""The layouts and chunk sizes that suit one role. What the settings have is kept."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..core.config.settings import Role
from .cells import Cell, make_cell
from .costs.model import CHUNK_SIZES, WorkerCosts
from .fleet import Fleet
from .guess import Shape, guess_rate
from .problem import Problem
from .simulation.traffic import prompt_len

_LAYOUT_KEYS = ("tensor_parallel_size", "pipeline_parallel_size", "num_threads")
_NUM_LAYOUTS = 2  # that are simulated
_LEAST_GAIN = 1.04  # for another chunk size to be worth a search


@dataclass(frozen=True)
class ShapeSearch:
    """One layout's part in a search, which may run in a process of its own."""

    problem: Problem
    fleets: list[Fleet]
    """By rising chunk size."""
    guesses: list[float]

    def run(self) -> Cell:
        """From the likeliest chunk size, each way while that helps. Most lose after one run."""
        start = self.guesses.index(max(self.guesses))
        (best := make_cell(self.fleets[start], self.problem)).search(self.guesses[start])
        for others in (self.fleets[start + 1 :], reversed(self.fleets[:start])):
            for cell in (make_cell(fleet, self.problem) for fleet in others):
                if not cell.beats(_LEAST_GAIN * best.rate_per_worker or self.guesses[start] / 8):
                    break
                best = cell
        return best


def likeliest_shapes(problem: Problem, role: Role, budget: int) -> list[ShapeSearch]:
    given, shape, searches = problem.settings.workers[role], Shape.of(problem.workload), []
    for costs in _layouts(problem, role, budget):
        count = budget // costs.num_devices
        fleets = [Fleet.of(role, count, costs, given, c) for c in _chunks(problem, role, costs)]
        guesses = [guess_rate(fleet, shape, problem.limits) for fleet in fleets]
        searches.append(ShapeSearch(problem, fleets, guesses))
    # The smallest layout is kept too if the others would leave the other fleet little choice.
    ranked = sorted(searches, key=lambda s: -max(s.guesses) * s.fleets[0].num_workers)
    chosen = ranked[:_NUM_LAYOUTS]
    is_coarse = role != "mixed" and all(each.fleets[0].num_workers < 4 for each in chosen)
    return chosen + [s for s in ranked[_NUM_LAYOUTS:] if is_coarse and s is searches[0]]


def _layouts(problem: Problem, role: Role, budget: int) -> Iterator[WorkerCosts]:
    given = problem.settings.workers[role]
    fixed = [key for key in _LAYOUT_KEYS if key in given.model_fields_set]
    longest = max(prompt_len(spec) + spec.max_tokens for spec in problem.workload.requests)
    for costs in problem.costs.layouts:
        is_allowed = all(getattr(costs, key) in (getattr(given, key), None) for key in fixed)
        holds_all = Fleet(role, 1, costs, given).kv_tokens >= longest
        if is_allowed and holds_all and costs.num_devices <= budget:
            yield costs


def _chunks(problem: Problem, role: Role, costs: WorkerCosts) -> tuple[int, ...]:
    given, chunks = problem.settings.workers[role], CHUNK_SIZES[problem.costs.device]
    if "max_num_tokens" in given.model_fields_set:
        return (given.max_num_tokens,)
    if role == "mixed" and (limit_ms := problem.limits.itl_ms):
        return tuple(c for c in chunks if 1000 * costs.by_tokens.at(c) < limit_ms) or chunks[:1]
    if role == "generation":  # it has no prompts
        return chunks[-1:]
    return chunks[-1:] if role == "context" and costs.pipeline_parallel_size == 1 else chunks
