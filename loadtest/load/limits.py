"""The latency that a request must keep to."""

from dataclasses import dataclass

from .records import RequestRecord, Run

GOOD_SHARE = 0.9
"""A rate is served well if this share of its requests meet the limits."""


@dataclass(frozen=True)
class Slo:
    ttft_ms: float | None = None
    itl_ms: float | None = None  # on each request's own 99th percentile of gaps

    def are_met_by(self, record: RequestRecord) -> bool:
        return (
            record.is_completed
            and (self.ttft_ms is None or 1000 * record.ttft_s <= self.ttft_ms)
            and (self.itl_ms is None or 1000 * record.p99_gap_s <= self.itl_ms)
        )

    def is_overdue(self, record: RequestRecord, now_s: float) -> bool:
        """Whether a request that is still running has missed already."""
        waited_s = record.ttft_s if record.token_times_s else now_s - record.scheduled_s
        return self.ttft_ms is not None and 1000 * waited_s > self.ttft_ms

    def share_met(self, run: Run) -> float:
        """Of all that were planned, so a run that stopped early has no more than it proved."""
        return sum(map(self.are_met_by, run.records)) / run.num_planned
