"""Latency limits, and goodput: the highest rate at which 90% of requests meet them."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from .records import RequestRecord, Run

GOOD_SHARE = 0.9
"""A rate is served well if this share of its requests meet the limits."""


class Limit(NamedTuple):
    """One of an `Slo`'s limits."""

    name: str  # of its field
    title: str
    ms: float
    measure_s: Callable[[RequestRecord], float]

    def is_met_by(self, record: RequestRecord) -> bool:
        return 1000 * self.measure_s(record) <= self.ms


_MEASURES = {
    "ttft_ms": ("first token", attrgetter("ttft_s")),
    "itl_ms": ("each request's p99 gap", attrgetter("p99_gap_s")),
    "tpot_ms": ("time per token", attrgetter("tpot_s")),
}


@dataclass(frozen=True)
class Slo:
    ttft_ms: float | None = None
    itl_ms: float | None = None  # on each request's own 99th percentile of gaps
    tpot_ms: float | None = None  # on each request's own mean time per output token

    def __str__(self) -> str:
        return ", ".join(f"{limit.title} within {limit.ms:g} ms" for limit in self.given)

    @functools.cached_property
    def given(self) -> list[Limit]:
        return [
            Limit(name, title, ms, measure_s)
            for name, (title, measure_s) in _MEASURES.items()
            if (ms := getattr(self, name)) is not None
        ]

    def are_met_by(self, record: RequestRecord) -> bool:
        return record.is_completed and all(limit.is_met_by(record) for limit in self.given)

    def is_overdue(self, record: RequestRecord, now_s: float) -> bool:
        """Whether a request that is still running has already missed the TTFT limit."""
        waited_s = record.ttft_s if record.token_times_s else now_s - record.scheduled_s
        return self.ttft_ms is not None and 1000 * waited_s > self.ttft_ms

    def share_met(self, run: Run) -> float:
        """The SLO attainment. Planned requests that a stopped run never sent count as misses."""
        return sum(map(self.are_met_by, run.records)) / run.num_planned


class Probe(NamedTuple):
    rate: float
    share_met: float

    @property
    def is_good(self) -> bool:
        return self.share_met >= GOOD_SHARE


@dataclass(frozen=True)
class Goodput:
    probes: tuple[Probe, ...]  # in the order they were made

    @property
    def rate(self) -> float | None:
        """The highest rate that met the limits, or None."""
        return max((probe.rate for probe in self.probes if probe.is_good), default=None)

    @property
    def bad_rate(self) -> float | None:
        """The lowest rate that missed the limits. If None, `rate` is only a lower bound."""
        return min((probe.rate for probe in self.probes if not probe.is_good), default=None)

    def is_within(self, precision: float) -> bool:
        return bool(self.rate and self.bad_rate and self.bad_rate <= self.rate * (1 + precision))


def find_goodput(
    probe: Callable[[float], float],
    start_rate: float,
    *,
    max_probes: int = 8,
    precision: float = 0.1,
    min_rate: float = 0.0,
    stride: float = 2,
) -> Goodput:
    """Multiply or divide the rate by `stride` until a good and a bad one are known, then bisect.

    `probe(rate)` returns the share of requests that met the limits. It should send the same
    workload each time, `with_new_content`, and `give_up_on` the limits. A probe takes longer the
    lower its rate, so the search ends rather than go below `min_rate`.
    """
    found, rate = Goodput(()), start_rate
    while len(found.probes) < max_probes and rate >= min_rate and not found.is_within(precision):
        found = Goodput((*found.probes, Probe(rate, probe(rate))))
        if found.rate and found.bad_rate:
            rate = math.sqrt(found.rate * found.bad_rate)
        else:
            rate = rate * stride if found.rate else rate / stride
    return found
