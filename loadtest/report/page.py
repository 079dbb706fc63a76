"""The HTML report and its charts, as one file with no script that loads nothing else."""

import bisect
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from importlib.metadata import version
from pathlib import Path

import jinja2

from ..charts import Points, bar_chart, xy_chart
from ..load.limits import GOOD_SHARE, Slo
from ..load.records import RequestRecord
from ..load.summary import LatencyStats
from ..plan import Findings, Result
from .tables import describe, notes, tables

_TEMPLATE = Path(__file__).with_name("page.html")
_MAX_DOTS = 2000  # for each result
_CURVE_POINTS = 200
_TIME_SLICES = 30
_PERCENTILES = ("p50", "p90", "p99", "max")


def render_page(findings: Findings) -> str:
    template = jinja2.Template(_TEMPLATE.read_text("utf-8"), autoescape=True, trim_blocks=True)
    return template.render(
        servers=", ".join(dict.fromkeys(result.server for result in findings.results)),
        facts=describe(findings),
        notes=notes(findings),
        tables=tables(findings),
        plots=list(plots(findings)),
        has_limits=findings.plan.limits is not None,
        version=version("splitserve"),
        created=datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
    )


def plots(findings: Findings) -> Iterator[str]:
    results = {findings.label(result): result for result in findings.results}
    limits = findings.plan.limits or Slo()
    if any(result.goodput for result in results.values()):
        yield from _goodput_plots(results)
    done = {name: [r for r in x.run.records if r.is_completed] for name, x in results.items()}
    if not any(done.values()):
        return

    def percentiles(title: str, stats_of: Callable[[Result], LatencyStats | None]) -> Iterator[str]:
        stats = {name: stats_of(result) for name, result in results.items()}
        if any(stats.values()):
            bars = {n: [s and getattr(s, p) for p in _PERCENTILES] for n, s in stats.items()}
            yield bar_chart(title, _PERCENTILES, bars, unit="ms")

    def shares(
        title: str, of: Callable[[RequestRecord], Iterable[float]], limit: float | None
    ) -> str:
        curves = {n: _cumulative(t for r in records for t in of(r)) for n, records in done.items()}
        unit = "% that are within"
        return xy_chart(title, curves, x_label="ms", unit=unit, is_log_x=True, x_limit=limit)

    def by_request(title: str, of: Callable[[RequestRecord], float], limit: float | None) -> str:
        dots = {
            name: [(r.scheduled_s, 1000 * of(r)) for r in records[:: 1 + len(records) // _MAX_DOTS]]
            for name, records in done.items()
        }
        label = "when the request was due, s"
        return xy_chart(title, dots, x_label=label, unit="ms", marks="dots", y_limit=limit)

    yield from percentiles("Time to first token", lambda r: r.summary.ttft_ms)
    yield from percentiles("Gaps between tokens", lambda r: r.summary.gap_ms)
    yield shares("All times to first token", lambda r: [r.ttft_s], limits.ttft_ms)
    yield shares("All gaps between tokens", lambda r: r.chunk_gaps_s, None)
    yield by_request("Each request's first token", lambda r: r.ttft_s, limits.ttft_ms)
    yield by_request("Each request's p99 gap", lambda r: r.p99_gap_s, limits.itl_ms)
    yield by_request("Each request's time per token", lambda r: r.tpot_s, limits.tpot_ms)
    yield from percentiles(
        "Hand-off gap, first token to second", lambda r: r.summary.hand_off_gap_ms
    )
    yield from percentiles("KV transfer", lambda r: r.summary.transfer_ms)
    if len(results) > 1:
        rates = {name: [result.summary.output_tokens_per_s] for name, result in results.items()}
        yield bar_chart("Throughput", [""], rates, unit="output tokens/s")
    curves = {name: _throughput(result) for name, result in results.items()}
    yield xy_chart("Throughput over the run", curves, x_label="s", unit="output tokens/s")


def _goodput_plots(results: dict[str, Result]) -> Iterator[str]:
    searches = {name: result.goodput for name, result in results.items() if result.goodput}
    rates = {name: [goodput.rate or 0] for name, goodput in searches.items()}
    yield bar_chart("Goodput", [""], rates, unit="requests/s at which 90% meet the limits")
    probes = {
        name: sorted((probe.rate, 100 * probe.share_met) for probe in goodput.probes)
        for name, goodput in searches.items()
    }
    yield xy_chart(
        "The search's probes",
        probes,
        x_label="requests/s",
        unit="% seen to meet the limits. A probe stops once it cannot reach 90",
        marks="dots",
        y_limit=100 * GOOD_SHARE,
    )


def _cumulative(times_s: Iterable[float]) -> Points:
    """Samples the CDF evenly by rank, and more densely in the last 1%, where the stalls are."""
    ordered = sorted(times_s)
    last = len(ordered) - 1
    fractions = [step / _CURVE_POINTS for step in range(_CURVE_POINTS + 1)]
    fractions += [0.99 + fraction / 100 for fraction in fractions]
    ranks = sorted({round(fraction * last) for fraction in fractions}) if ordered else []
    return [(1000 * ordered[rank], 100 * (rank + 1) / len(ordered)) for rank in ranks]


def _throughput(result: Result) -> Points:
    times_s = sorted(time_s for record in result.run.records for time_s in record.token_times_s)
    num_slices = max(2, min(_TIME_SLICES, len(result.run.records) // 2))
    slice_s = result.run.duration_s / num_slices
    counts = [bisect.bisect(times_s, index * slice_s) for index in range(num_slices + 1)]
    return [((i + 0.5) * slice_s, (counts[i + 1] - counts[i]) / slice_s) for i in range(num_slices)]
