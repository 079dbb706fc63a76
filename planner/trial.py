"""Finds a deployment's goodput by simulating it at several rates.

A large fleet is scaled up from a cell of one or two workers. A cell of one phase runs beside a
worker that does the other phase in no time. That makes the two fleets' searches independent, so
every proportion between them follows without a simulation of its own.
"""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from ..core.config.settings import ConditionalDisaggConfig, Role, Settings, WorkerSettings
from ..engine.scheduler.chunking import short_of_the_tail
from ..loadtest.load.limits import GOOD_SHARE, Limit, Slo
from ..loadtest.load.records import RequestRecord, percentile
from ..loadtest.load.workload import Workload
from .costs.model import Costs, Curve, WorkerCosts
from .fleet import Fleet
from .problem import Miss, Point, Problem, Usage
from .simulation.run import Goal, Simulation, simulate
from .simulation.traffic import prompt_len

_PRECISION = 0.04
_FIRST_STRIDE = 1.08
_WIDEST = 100  # the search ends this many times above or below where it began
# Two workers, so that routing matters. A decoder fills slowly, so one gets the whole workload.
_CELL_SIZES: dict[Role, int] = {"context": 2, "generation": 1, "mixed": 2}
_NO_TIME = Curve.line(1e-9, 0)


@dataclass
class Trial:
    fleets: Sequence[Fleet]
    workload: Workload
    limits: Slo
    settings: Settings
    machine: Costs | None = None
    """The costs with other numbers of cores, for workers that lend them."""
    good_share: float = GOOD_SHARE
    points: list[Point] = field(default_factory=list)

    @property
    def goodput(self) -> float:
        return max((point.rate for point in self.points if point.is_good), default=0.0)

    @property
    def breaking_point(self) -> Point | None:
        bad = [point for point in self.points if not point.is_good]
        return min(bad, key=lambda point: point.rate, default=None)

    def search(self, start_rate: float) -> float:
        """Finds the goodput by growing strides until it is bracketed, and then by bisection."""
        rate, stride = start_rate, _FIRST_STRIDE
        while start_rate / _WIDEST < rate < start_rate * _WIDEST:
            self.probe(rate)
            good, bad = self.goodput, self.breaking_point
            if good and bad:
                if bad.rate <= good * (1 + _PRECISION):
                    break
                rate = math.sqrt(good * bad.rate)
            else:
                rate = rate * stride if good else rate / stride
                stride = min(4, stride ** min(2, len(self.points)))
        return self.goodput

    def probe(self, rate: float) -> bool:
        if (point := self.run(rate, may_give_up=True)) not in self.points:
            self.points.append(point)
        return point.is_good

    def run(self, rate: float, may_give_up: bool = False) -> Point:
        for point in self.points:
            if point.is_good and math.isclose(point.rate, rate):
                return point
        goal, workload = (
            Goal(self.limits, self.good_share, may_give_up),
            self.workload.at_rate(rate),
        )
        simulation = simulate(self.fleets, workload, self.settings, goal, machine=self.machine)
        run = simulation.run
        records = [record for record in run.records if record.is_completed]
        span_s = min(run.duration_s, run.num_planned / rate)
        usage: dict[Role, Usage] = {
            fleet.role: _usage_of(fleet, simulation, span_s) for fleet in self.fleets
        }
        share_met, is_split = self.limits.share_met(run), len(self.fleets) > 1
        misses = {limit.name: _miss(limit, records, is_split) for limit in self.limits.given}
        num_cached = sum(record.cached_tokens or 0 for record in records)
        return Point(
            rate=rate,
            share_met=share_met,
            is_good=share_met >= self.good_share and not simulation.unserved_share,
            misses={name: miss for name, miss in misses.items() if miss},
            unserved_share=simulation.unserved_share,
            p90_ttft_ms=1000 * _p90(record.ttft_s for record in records),
            p90_itl_ms=1000 * _p90(record.p99_gap_s for record in records),
            p90_tpot_ms=1000 * _p90(record.tpot_s for record in records),
            cached_share=num_cached / sum(record.num_prompt_tokens or 0 for record in records),
            span_s=span_s,
            has_settled=simulation.has_settled,
            num_requests=run.num_planned,
            usage=usage,
        )


def _p90(values: Iterable[float]) -> float:
    return percentile(sorted(values), 90)


def _miss(limit: Limit, records: list[RequestRecord], is_split: bool) -> Miss | None:
    if not (missed := [record for record in records if not limit.is_met_by(record)]):
        return None
    times_ms = [1000 * limit.measure_s(record) for record in records]
    num_from_hand_off = 0
    if is_split and limit.name == "itl_ms":
        later = (RequestRecord(0, 0, token_times_s=r.token_times_s[1:]) for r in missed)
        num_from_hand_off = sum(map(limit.is_met_by, later))
    share, hand_off_share = len(missed) / len(records), num_from_hand_off / len(missed)
    return Miss(limit.ms, share, _p90(times_ms), max(times_ms), hand_off_share)


def _usage_of(fleet: Fleet, simulation: Simulation, span_s: float) -> Usage:
    workers = [worker for worker in simulation.workers if worker.fleet is fleet]
    mean, duration_s = statistics.fmean, simulation.run.duration_s
    mean_batch_size = mean(worker.meter.row_s for worker in workers) / duration_s
    lacks_states = fleet.batch_size < fleet.settings.max_batch_size
    return Usage(
        prefill_share=mean(worker.scheduler.totals.prefill_s for worker in workers) / span_s,
        batch_share=mean_batch_size / fleet.batch_size,
        kv_share=mean(w.meter.block_s / w.pool.num_blocks for w in workers) / duration_s,
        num_preemptions=sum(worker.scheduler.totals.num_preemptions for worker in workers),
        batch_setting="kv_cache_config.max_states" if lacks_states else "max_batch_size",
    )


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
    is_whole = fleet.role == "mixed" and fleet.num_workers <= _CELL_SIZES["mixed"]
    machine = problem.costs if is_whole else None  # a larger fleet does not share its cores
    fleet = replace(fleet, num_workers=min(fleet.num_workers, _CELL_SIZES[fleet.role]))
    workload, settings = problem.workload, problem.settings
    fleets, good_share = [fleet], GOOD_SHARE
    if fleet.role != "mixed":
        good_share = (1 + GOOD_SHARE) / 2  # each phase may lose half of those that may be lost
        fleets.append(_instant("generation" if fleet.role == "context" else "context", fleet))
        always = {"conditional_disagg_config": ConditionalDisaggConfig()}  # always hand off
        settings = settings.model_copy(update={"router": settings.router.model_copy(update=always)})
    pulls_early = settings.router.schedule_style == "generation_first"
    if fleet.role == "context":  # a prompt with nothing to follow it is not chunked for pulling
        workload = workload.with_max_tokens(2 if pulls_early else 1)
    elif fleet.role == "generation" and pulls_early:
        fleets[0] = _pulling_only_tails(fleet, workload)
    trial = Trial(fleets, workload, problem.limits, settings, machine, good_share)
    return Cell(fleet, trial)


def _pulling_only_tails(fleet: Fleet, workload: Workload) -> Fleet:
    """A prefill in no time hides no pull, where a real one hides all but that of its last chunk."""
    length = round(statistics.fmean(map(prompt_len, workload.requests)))
    tail = length - short_of_the_tail(length, length) or length
    pulls = Curve.line(fleet.costs.pull_s(tail), 0)
    return replace(fleet, costs=replace(fleet.costs, by_pulled_tokens=pulls))


def join_phases(context: Point, generation: Point) -> Point:
    """Two cells' runs as one. It has the length of the one that took longer to settle."""
    share_met = max(0.0, context.share_met + generation.share_met - 1)
    misses = [*context.misses.items(), *generation.misses.items()]
    return replace(
        min(context, generation, key=lambda point: (point.has_settled, -point.num_requests)),
        share_met=share_met,
        is_good=context.is_good and generation.is_good,
        misses=dict(sorted(misses, key=lambda pair: pair[1].share_missed)),  # the worse one stays
        unserved_share=max(context.unserved_share, generation.unserved_share),
        p90_ttft_ms=max(context.p90_ttft_ms, generation.p90_ttft_ms),
        p90_itl_ms=generation.p90_itl_ms,
        p90_tpot_ms=generation.p90_tpot_ms,
        cached_share=context.cached_share,
        usage={"context": context.usage["context"], "generation": generation.usage["generation"]},
    )


def _instant(role: Role, beside: Fleet) -> Fleet:
    kv_tokens = 2 * beside.num_workers * beside.kv_tokens
    costs = WorkerCosts(_NO_TIME, _NO_TIME, 0, 0, _NO_TIME, kv_tokens, beside.costs.max_seq_len)
    given = {"max_batch_size": 4096, "kv_cache_config": {"enable_block_reuse": False}}
    return Fleet.of(role, 1, costs, WorkerSettings.model_validate(given), 1 << 20)
