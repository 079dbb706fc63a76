"""Goodput: the highest rate at which 90 % of requests meet the limits."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from .limits import GOOD_SHARE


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
        """The highest that was good. None if none was."""
        return max((probe.rate for probe in self.probes if probe.is_good), default=None)

    @property
    def bad_rate(self) -> float | None:
        """The lowest that was not. If None, `rate` is only a lower bound."""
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
) -> Goodput:
    """Double or halve the rate until a good and a bad rate are known, then bisect.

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
            rate = rate * 2 if found.rate else rate / 2
    return found
