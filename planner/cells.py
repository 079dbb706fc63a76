"""Finds one worker's goodput by simulating a cell: a small fleet whose result is scaled up.

A phase is tried beside a worker that does the other phase in no time. That makes the two fleets'
searches independent, so every proportion between them follows without a simulation of its own.
"""

from dataclasses import dataclass, replace

from ..core.config.settings import ConditionalDisaggConfig, Role, WorkerSettings
from ..loadtest.load.limits import GOOD_SHARE
from .costs.model import Curve, WorkerCosts
from .fleet import Fleet
from .problem import Point, Problem
from .trial import Trial

# Two workers, so that routing matters. A decoder fills slowly, so one gets the whole workload.
_CELL_SIZES: dict[Role, int] = {"context": 2, "generation": 1, "mixed": 2}
_NO_TIME = Curve.line(1e-9, 0)


@dataclass(frozen=True)
class Cell:
    fleet: Fleet
    trial: Trial

    @property
    def rate_per_worker(self) -> float:
        return self.trial.goodput / self.fleet.num_workers

    def search(self, estimate: float) -> None:
        """Searches for the goodput, starting from an estimated rate for each worker."""
        self.trial.search(estimate * self.fleet.num_workers)

    def beats(self, rate_per_worker: float) -> bool:
        """Whether the cell serves this rate well. If it does, its goodput is searched for too."""
        if self.trial.probe(rate_per_worker * self.fleet.num_workers):
            self.search(rate_per_worker)
        return self.rate_per_worker > 0

    def run_as_part_of(self, num_workers: int, rate: float) -> Point:
        return replace(self.trial.run(rate * self.fleet.num_workers / num_workers), rate=rate)


def make_cell(fleet: Fleet, problem: Problem) -> Cell:
    """Makes the cell that stands for `fleet`, which has the most workers that the budget allows."""
    fleet = replace(fleet, num_workers=min(fleet.num_workers, _CELL_SIZES[fleet.role]))
    workload, settings = problem.workload, problem.settings
    fleets, good_share = [fleet], GOOD_SHARE
    if fleet.role != "mixed":
        good_share = (1 + GOOD_SHARE) / 2  # each phase may lose half of those that may be lost
        fleets.append(_instant("generation" if fleet.role == "context" else "context", fleet))
        always = {"conditional_disagg_config": ConditionalDisaggConfig()}  # always hand off
        settings = settings.model_copy(update={"router": settings.router.model_copy(update=always)})
    if fleet.role == "context":
        workload = workload.with_max_tokens(1)
    return Cell(fleet, Trial(fleets, workload, problem.limits, settings, good_share, True))


def join_phases(context: Point, generation: Point) -> Point:
    share_met = max(0.0, context.share_met + generation.share_met - 1)
    return replace(
        context,
        share_met=share_met,
        is_good=context.is_good and generation.is_good,
        p90_ttft_ms=max(context.p90_ttft_ms, generation.p90_ttft_ms),
        p90_itl_ms=generation.p90_itl_ms,
        span_s=min(context.span_s, generation.span_s),
    )


def _instant(role: Role, beside: Fleet) -> Fleet:
    kv_tokens = 2 * beside.num_workers * beside.kv_tokens
    costs = WorkerCosts(_NO_TIME, _NO_TIME, 0, 0, _NO_TIME, kv_tokens, beside.costs.max_seq_len)
    given = {"max_batch_size": 4096, "kv_cache_config": {"enable_block_reuse": False}}
    return Fleet.of(role, 1, costs, WorkerSettings.model_validate(given), 1 << 20)
