"""What a load test is to do, and what it found."""

from dataclasses import dataclass, field
from typing import Any

from .load.limits import Goodput, Slo
from .load.records import Run
from .load.summary import Summary, rounded
from .load.workload import TooLong, Workload
from .runs import DEFAULT_TIMEOUT_S


@dataclass(frozen=True)
class Load:
    """An open loop at a rate, a closed loop of clients, or with neither, the workload's times."""

    rate: float | None = None
    concurrency: int | None = None

    def __str__(self) -> str:
        if self.concurrency:
            return f"{self.concurrency} client{'s' * (self.concurrency > 1)}"
        return f"{rounded(self.rate)} req/s" if self.rate else "the trace's times"


@dataclass(frozen=True)
class Search:
    """The options of a search for goodput."""

    start_rate: float | None  # None starts from the throughput of a short closed loop
    max_probes: int
    precision: float
    stride: float = 2  # from one rate to the next, until the goodput is bracketed


@dataclass(frozen=True)
class Plan:
    source: str  # of the workload, in words
    workload: Workload
    loads: tuple[Load | Search, ...]
    limits: Slo | None = None
    num_warm_ups: int = 2
    timeout_s: float = DEFAULT_TIMEOUT_S
    too_long: TooLong = "clip"
    context_length: int | None = None  # if less than the server's, or that is not known
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Result:
    """One server under one load. After a search, the run is that of the highest good rate."""

    server: str  # a fleet's name, or a URL
    model: str | None
    load: Load
    run: Run
    summary: Summary
    goodput: Goodput | None = None
    notes: list[str] = field(default_factory=list)


@dataclass
class Findings:
    """Filled in as the test goes, so that one that is interrupted still has what it measured."""

    plan: Plan
    workload: Workload  # as it was sent, once fitted to the context
    results: list[Result] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    workers: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # by fleet
    is_complete: bool = False

    def label(self, result: Result) -> str:
        """The shortest label that tells this result from the others."""
        if len(self.plan.loads) == 1:
            return result.server
        has_one_server = len({other.server for other in self.results}) == 1
        return str(result.load) if has_one_server else f"{result.server}, {result.load}"
