"""The measurements of each request. Times are seconds from the start of its run."""

import operator
from dataclasses import dataclass, field
from typing import Any, Literal

Outcome = Literal["completed", "refused", "failed", "timed_out", "cut_short", "abandoned"]
"""`abandoned` means that the load tester stopped the run before the request ended."""


class RequestFailed(Exception):
    """A request did not complete."""

    def __init__(self, outcome: Outcome, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.outcome: Outcome = outcome
        self.status = status  # HTTP's


@dataclass(slots=True)
class RequestRecord:
    scheduled_s: float
    max_tokens: int
    num_prompt_tokens: int | None = None  # the server's count, or else the workload's
    sent_s: float = 0.0
    token_times_s: list[float] = field(default_factory=list)  # equal, for those that came together
    ended_s: float = 0.0
    num_output_tokens: int = 0
    cached_tokens: int | None = None
    perf_metrics: dict[str, Any] = field(default_factory=dict)
    outcome: Outcome = "abandoned"
    error: str | None = None

    @property
    def is_completed(self) -> bool:
        return self.outcome == "completed"

    @property
    def ttft_s(self) -> float:
        """Counts from the scheduled time, so that a client that falls behind hides no wait."""
        return self.token_times_s[0] - self.scheduled_s

    @property
    def gaps_s(self) -> list[float]:
        """The time from each token to the next, which is 0 within a streamed chunk."""
        return list(map(operator.sub, self.token_times_s[1:], self.token_times_s))

    @property
    def chunk_gaps_s(self) -> list[float]:
        """The inter-token latencies: the waits that a reader sees. The first has the hand-off."""
        return list(filter(None, self.gaps_s))

    @property
    def p99_gap_s(self) -> float:
        return percentile(sorted(self.chunk_gaps_s) or [0.0], 99)

    @property
    def tpot_s(self) -> float:
        """The time per output token after the first, however they were put into chunks."""
        times_s = self.token_times_s
        return (times_s[-1] - times_s[0]) / max(1, self.num_output_tokens - 1)

    @property
    def transfer_s(self) -> float | None:
        start = self.perf_metrics.get("kv_cache_transfer_start")
        end = self.perf_metrics.get("kv_cache_transfer_end")
        return end - start if start and end else None


@dataclass(frozen=True)
class Run:
    records: list[RequestRecord] = field(repr=False)  # in the order they were sent
    num_planned: int
    duration_s: float

    @property
    def was_stopped(self) -> bool:
        return sum(record.outcome != "abandoned" for record in self.records) < self.num_planned


def percentile(ordered: list[float], percent: int) -> float:
    """The nearest-rank percentile. Of fewer than 100 values, the 99th is the largest."""
    return ordered[max(0, -(-len(ordered) * percent // 100) - 1)]
