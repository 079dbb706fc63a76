"""The figures as text, for the terminal and the page alike."""

from collections.abc import Callable
from typing import NamedTuple

from ..load.limits import Goodput
from ..load.summary import LatencyStats, rounded
from ..plan import Findings, Result

_LATENCIES = {
    "ttft_ms": "First token",
    "gap_ms": "Gap",
    "request_p99_gap_ms": "Request's p99 gap",
    "tpot_ms": "Time per token",
    "hand_off_gap_ms": "Hand-off gap",
    "transfer_ms": "KV transfer",
    "latency_ms": "Whole request",
    "send_delay_ms": "Sent late by",
}
_NOTHING = "-"


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]
    num_labels: int = 1  # columns of words. The rest are figures.


def describe(findings: Findings) -> dict[str, str]:
    """Describes the test: its model, requests, load and limits."""
    plan, requests = findings.plan, findings.workload.requests
    lengths = f"{_lengths([spec.max_tokens for spec in requests])} out"
    if inputs := [spec.prompt.num_tokens for spec in requests if spec.prompt.num_tokens]:
        lengths = f"{_lengths(inputs)} in, {lengths}"
    loads = (
        "a search for goodput. Other figures are from the best probe"
        if result.goodput
        else str(result.load)
        for result in findings.results
    )
    facts = {
        "Model": ", ".join(dict.fromkeys(r.model for r in findings.results if r.model)),
        "Requests": f"{len(requests):,}, {plan.source}",
        "Tokens": lengths,
        "Load": "; ".join(dict.fromkeys(loads)),
    }
    if plan.limits:
        facts["Limits"] = str(plan.limits)
    return {name: fact for name, fact in facts.items() if fact}


def tables(findings: Findings) -> list[Table]:
    """Returns the tables that have rows, the most important first."""
    candidates = (_goodput(findings), _throughput(findings), _latency(findings), _cache(findings))
    return [table for table in candidates if table.rows]


def notes(findings: Findings) -> list[str]:
    """Lists the notes. One that holds for every result is given once."""
    results, lines = findings.results, list(findings.notes)
    for result in results:
        for note in result.notes:
            is_shared = all(note in other.notes for other in results)
            lines.append(note if is_shared else f"{findings.label(result)}: {note}")
    return list(dict.fromkeys(lines))


def _throughput(findings: Findings) -> Table:
    columns: dict[str, Callable[[Result], str]] = {
        "Throughput": findings.label,
        "completed": lambda r: f"{r.summary.completed:,}",
        "failed": lambda r: f"{r.summary.failed:,}",
        "in limits": lambda r: _percent(r.summary.share_met),
        "seconds": lambda r: rounded(r.summary.duration_s),
        "req/s": lambda r: rounded(r.summary.requests_per_s),
        "tok/s in": lambda r: rounded(r.summary.prompt_tokens_per_s),
        "tok/s out": lambda r: rounded(r.summary.output_tokens_per_s),
    }
    if findings.plan.limits is None:
        del columns["in limits"]
    return Table(list(columns), [[cell(r) for cell in columns.values()] for r in findings.results])


def _goodput(findings: Findings) -> Table:
    rows = [
        [findings.label(result), _probes(result.goodput), _goodput_rate(result.goodput)]
        for result in findings.results
        if result.goodput
    ]
    return Table(["Goodput", "probes, req/s", "req/s"], rows, num_labels=2)


def _latency(findings: Findings) -> Table:
    rows = []
    for field, title in _LATENCIES.items():
        for result in findings.results:
            latency_stats: LatencyStats | None = getattr(result.summary, field)
            if latency_stats and not (field == "send_delay_ms" and result.load.concurrency):
                figures = (
                    latency_stats.mean,
                    latency_stats.p50,
                    latency_stats.p90,
                    latency_stats.p99,
                    latency_stats.max,
                )
                label = findings.label(result) if len(findings.results) > 1 else ""
                cells = (f"{ms:,.0f}" if ms >= 99.95 else f"{ms:.1f}" for ms in figures)
                rows.append([title, label, *cells])
                title = ""
    return Table(["Latency, ms", "", "mean", "p50", "p90", "p99", "max"], rows, num_labels=2)


def _cache(findings: Findings) -> Table:
    rows = []
    for result in findings.results:
        summary, cached = result.summary, result.summary.cached_tokens
        if cached is not None or summary.transports:
            transports = ", ".join(f"{n:,} {name}" for name, n in summary.transports.items())
            share = None if cached is None else cached / max(1, summary.prompt_tokens)
            pulled = rounded(summary.transfer_bytes / 2**20) if summary.transports else _NOTHING
            rows.append([findings.label(result), transports or _NOTHING, pulled, _percent(share)])
    return Table(["KV cache", "transports", "MiB pulled", "prompt cached"], rows, num_labels=2)


def _goodput_rate(goodput: Goodput) -> str:
    if goodput.rate is None:
        return "none"
    return rounded(goodput.rate) if goodput.bad_rate else f"at least {rounded(goodput.rate)}"


def _probes(goodput: Goodput) -> str:
    parts = []
    for verdict, is_good in (("met", True), ("missed", False)):
        if rates := sorted(probe.rate for probe in goodput.probes if probe.is_good == is_good):
            parts.append(f"{verdict} at {', '.join(map(rounded, rates))}")
    return "; ".join(parts)


def _lengths(lengths: list[int]) -> str:
    low, high, mean = min(lengths), max(lengths), sum(lengths) / len(lengths)
    return f"{low:,}" if low == high else f"{low:,} to {high:,} (mean {mean:,.0f})"


def _percent(share: float | None) -> str:
    """Rounded down, so that a miss of 90% never reads as 90%."""
    return _NOTHING if share is None else f"{int(100 * share + 1e-9)}%"
