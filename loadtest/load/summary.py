"""Summary statistics of a run's records."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from .limits import Slo
from .records import Run, percentile


@dataclass(frozen=True)
class LatencyStats:
    """A distribution of times, in milliseconds."""

    count: int
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


@dataclass(frozen=True)
class Summary:
    """Latencies and tokens cover completed requests. A latency with no samples is None."""

    completed: int
    failed: int  # refused, failed, timed out or cut short
    outcomes: dict[str, int]
    share_met: float | None  # None without limits
    duration_s: float
    requests_per_s: float
    prompt_tokens_per_s: float
    output_tokens_per_s: float
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None
    ttft_ms: LatencyStats | None
    gap_ms: LatencyStats | None  # every gap between chunks, of every request
    request_p99_gap_ms: LatencyStats | None  # one value a request: what `Slo.itl_ms` bounds
    tpot_ms: LatencyStats | None  # one value a request: what `Slo.tpot_ms` bounds
    hand_off_gap_ms: LatencyStats | None
    latency_ms: LatencyStats | None  # to the stream's end
    transfer_ms: LatencyStats | None
    transfer_bytes: int
    transports: dict[str, int]
    send_delay_ms: LatencyStats | None  # how late the client itself was


def summarize(run: Run, limits: Slo | None = None) -> Summary:
    done = [record for record in run.records if record.is_completed]
    gaps_s = [gaps for record in done if (gaps := record.chunk_gaps_s)]
    outcomes = Counter(record.outcome for record in run.records)
    prompt_tokens = sum(record.num_prompt_tokens or 0 for record in done)
    output_tokens = sum(record.num_output_tokens for record in done)
    cached = [record.cached_tokens for record in done if record.cached_tokens is not None]
    metrics = [record.perf_metrics for record in done]
    return Summary(
        completed=len(done),
        failed=len(run.records) - len(done) - outcomes["abandoned"],
        outcomes={str(outcome): count for outcome, count in outcomes.items()},
        share_met=limits.share_met(run) if limits else None,
        duration_s=run.duration_s,
        requests_per_s=len(done) / run.duration_s,
        prompt_tokens_per_s=prompt_tokens / run.duration_s,
        output_tokens_per_s=output_tokens / run.duration_s,
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
        cached_tokens=sum(cached) if cached else None,
        ttft_ms=latency_stats(record.ttft_s for record in done),
        gap_ms=latency_stats(gap for gaps in gaps_s for gap in gaps),
        request_p99_gap_ms=latency_stats(r.p99_gap_s for r in done if r.chunk_gaps_s),
        tpot_ms=latency_stats(r.tpot_s for r in done if r.num_output_tokens > 1),
        hand_off_gap_ms=latency_stats(gaps[0] for gaps in gaps_s),
        latency_ms=latency_stats(record.ended_s - record.scheduled_s for record in done),
        transfer_ms=latency_stats(r.transfer_s for r in done if r.transfer_s is not None),
        transfer_bytes=sum(m.get("kv_cache_size") or 0 for m in metrics),
        transports=dict(Counter(m["transport"] for m in metrics if m.get("transport"))),
        send_delay_ms=latency_stats(record.sent_s - record.scheduled_s for record in run.records),
    )


def latency_stats(times_s: Iterable[float]) -> LatencyStats | None:
    ordered = sorted(1000 * time_s for time_s in times_s)
    if not ordered:
        return None
    percentiles = (percentile(ordered, percent) for percent in (50, 90, 99, 100))
    return LatencyStats(len(ordered), sum(ordered) / len(ordered), *percentiles)


def rounded(value: float) -> str:
    """Formats a figure with three significant digits or as a whole number, with no exponent."""
    if abs(value) >= 99.95 or value == 0:
        return f"{value:,.0f}"
    decimals = min(2 - math.floor(math.log10(abs(value))), 4)
    return f"{value:.{decimals}f}"
