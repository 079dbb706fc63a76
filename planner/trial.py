"""One deployment under one workload: a run at a rate, and the highest rate that it serves well."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..core.config.settings import Role, Settings
from ..loadtest.load.limits import GOOD_SHARE, Slo
from ..loadtest.load.records import percentile
from ..loadtest.load.workload import Workload
from .fleet import Fleet
from .problem import Point, Usage
from .simulation.run import Simulation, simulate

_PRECISION = 0.04
_FIRST_STRIDE = 1.08
_WIDEST = 100  # the search ends this many times above or below where it began


@dataclass
class Trial:
    fleets: Sequence[Fleet]
    workload: Workload
    limits: Slo
    settings: Settings
    good_share: float = GOOD_SHARE
    must_keep_up: bool = False
    """Whether a run fails if its queue grows, even though it is short enough to meet the limits."""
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
        give_up = (self.limits, 1 - self.good_share) if may_give_up else None
        simulation = simulate(self.fleets, self.workload.at_rate(rate), self.settings, give_up)
        records = [record for record in simulation.run.records if record.is_completed]
        starts, gaps = Slo(ttft_ms=self.limits.ttft_ms), Slo(itl_ms=self.limits.itl_ms)
        share_met = self.limits.share_met(simulation.run)
        span_s = min(simulation.run.duration_s, len(self.workload) / rate)
        usage: dict[Role, Usage] = {
            fleet.role: _usage_of(fleet, simulation, span_s) for fleet in self.fleets
        }
        falls_behind = self.must_keep_up and any(u.prefill_share > 1 for u in usage.values())
        num_cached = sum(record.cached_tokens or 0 for record in records)
        return Point(
            rate=rate,
            share_met=share_met,
            is_good=share_met >= self.good_share and not falls_behind,
            num_late_starts=sum(not starts.are_met_by(record) for record in records),
            num_long_gaps=sum(not gaps.are_met_by(record) for record in records),
            p90_ttft_ms=1000 * percentile(sorted(record.ttft_s for record in records), 90),
            p90_itl_ms=1000 * percentile(sorted(record.p99_gap_s for record in records), 90),
            cached_share=num_cached / sum(record.num_prompt_tokens or 0 for record in records),
            span_s=span_s,
            usage=usage,
        )


def _usage_of(fleet: Fleet, simulation: Simulation, span_s: float) -> Usage:
    workers = [worker for worker in simulation.workers if worker.fleet is fleet]
    mean, duration_s = statistics.fmean, simulation.run.duration_s
    mean_batch_size = mean(worker.meter.row_s for worker in workers) / duration_s
    return Usage(
        prefill_share=mean(worker.scheduler.totals.prefill_s for worker in workers) / span_s,
        batch_share=mean_batch_size / fleet.settings.max_batch_size,
        kv_share=mean(w.meter.block_s / w.pool.num_blocks for w in workers) / duration_s,
        num_preemptions=sum(worker.scheduler.totals.num_preemptions for worker in workers),
    )
