"""A search's result and its bottleneck, in words and tables for a terminal."""

import math
import textwrap
from collections.abc import Iterator, Sequence

from ...core.config.settings import Role
from ...loadtest.load.summary import rounded
from ..problem import Candidate, Problem, SearchResult, Usage

_SOURCES = {
    "measured": "measured on {}",
    "profile": "from a profile that was measured on {}",
    "estimate": "an ESTIMATE from the model's config and the data sheet of the {}",
}
_CANDIDATE_HEADER = ("fleet", "chunk", "devices", "simulated goodput", "for each device")
_LOAD_HEADER = (
    "load",
    "requests/s",
    "met",
    "p90 first token",
    "p90 gap",
    "cached",
    "devices for it",
)
_WIDTH = 100
_BAR_WIDTH = 44
_LEAST_SPAN = 10  # times the limit on a first token, for a growing queue to show


def render_text(problem: Problem, result: SearchResult, source: str, notes: Sequence[str]) -> str:
    costs, limits = problem.costs, problem.limits
    unit = "GPU" if costs.device == "cuda" else "CPU core"
    lines = [
        *_fact("Model", costs.model),
        *_fact("Workload", f"{len(problem.workload):,} requests, {source}"),
        *_fact("Limits", f"first token {limits.ttft_ms:g} ms, p99 gap {limits.itl_ms:g} ms"),
        *_fact("Budget", f"{problem.num_devices:,} {unit}{'s' * (problem.num_devices > 1)}"),
        *_fact("Costs", _SOURCES[costs.source].format(costs.hardware)),
        "",
        *textwrap.wrap(_verdict(result), _WIDTH),
        "",
        *_table(_CANDIDATE_HEADER, [_candidate_row(each) for each in result.candidates]),
        "",
        *_fact("Bottleneck", describe_bottleneck(result.winner)),
    ]
    if result.load_changes:
        lines += ["", *_table(_LOAD_HEADER, list(_load_rows(result)))]
        lines += ["", "Simulated goodput by split, in requests/s:", *_bars(result)]
    for note in (*notes, *costs.notes, *_caveats(problem, result)):
        lines += ["", *textwrap.wrap(f"Note: {note}", _WIDTH)]
    return "\n".join(lines)


def _verdict(result: SearchResult) -> str:
    winner = result.winner
    if not winner.goodput:
        return "No deployment meets these limits, at any rate."
    serves = f"{winner.name} serves {rounded(winner.goodput)} requests/s (simulated)"
    other = result.best(not winner.is_split)
    lead = "A split wins" if winner.is_split else "Mixed wins, so do not split"
    kind = "mixed fleet" if winner.is_split else "split"
    if other is None or not other.goodput:
        return f"{lead}: {serves}, and no {kind} fits the budget and meets the limits."
    times = f"{winner.goodput / other.goodput:.2f} times the {rounded(other.goodput)}"
    return f"{lead}: {serves}, {times} of the best {kind}, {other.name}."


def _candidate_row(each: Candidate) -> Sequence[str]:
    chunk, count = each.fleets[0].settings.max_num_tokens, each.num_devices
    return each.name, str(chunk), f"{count:,}", rounded(each.goodput), rounded(each.goodput / count)


def _load_rows(result: SearchResult) -> Iterator[Sequence[str]]:
    fleets = result.winner.fleets
    for share, point in result.load_changes.items():
        needed = sum(math.ceil(share * f.num_workers) * f.costs.num_devices for f in fleets)
        yield (
            "goodput" if share == 1 else f"{share - 1:+.0%}",
            rounded(point.rate),
            f"{point.share_met:.0%}",
            f"{rounded(point.p90_ttft_ms)} ms",
            f"{rounded(point.p90_itl_ms)} ms",
            f"{point.cached_share:.0%}",
            f"{needed:,}",
        )


def _bars(result: SearchResult) -> Iterator[str]:
    shown = [*result.splits, *filter(None, [result.best(is_split=False)])]
    highest, width = max(c.goodput for c in shown) or 1, max(len(c.name) for c in shown)
    for each in shown:
        bar = "#" * round(_BAR_WIDTH * each.goodput / highest)
        yield f"  {each.name:>{width}}  {bar:<{_BAR_WIDTH}}  {rounded(each.goodput)}"


def _caveats(problem: Problem, result: SearchResult) -> Iterator[str]:
    if any(each.is_scaled for each in (*result.candidates, *result.splits)):
        yield (
            "Large fleets, and splits that are only in the plot, are scaled up from one or two "
            "simulated workers of each role, which have the workload's prefixes to themselves."
        )
    point, ttft_s = result.load_changes.get(1.0), (problem.limits.ttft_ms or 0) / 1000
    if point and point.span_s < _LEAST_SPAN * ttft_s:
        yield (
            f"At that rate the workload lasts only {rounded(point.span_s)} s, so a lasting load "
            "may get less. Give it more --requests."
        )


def _fact(name: str, text: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH, initial_indent=f"{name:<12}", subsequent_indent=" " * 12)


def _table(header: Sequence[str], rows: list[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for first, *rest in (header, *rows):
        cells = (cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True))
        yield "   ".join((first.ljust(widths[0]), *cells))


def describe_bottleneck(candidate: Candidate) -> str:
    if (point := candidate.breaking_point) is None:
        return "None was found: the workload is too short to overload it. Give it more --requests."
    is_late = point.num_late_starts >= point.num_long_gaps
    if not candidate.goodput:
        return f"{'--ttft-ms' if is_late else '--itl-ms'} is missed even at a very low rate."
    if is_late:  # requests wait for whatever is fullest
        return max(cause for pair in point.usage.items() for cause in _waits(*pair))[1]
    if count := sum(usage.num_preemptions for usage in point.usage.values()):
        return f"KV room. Streams stall as they lose their blocks, which happens {count} times."
    if candidate.is_split:
        return (
            "Decode. As the generation servers' batches grow, gaps outlast --itl-ms. The one that "
            "spans the hand-off does first."
        )
    return "Prompts that hold streams up. A step with a chunk in it outlasts --itl-ms."


def _waits(role: Role, usage: Usage) -> Iterator[tuple[float, str]]:
    """Yields each resource that a request can wait for in this fleet, with its utilization."""
    late = "on average, and first tokens are late."
    if role != "generation":
        share = min(1.0, usage.prefill_share)
        yield share, f"Prefill. The {role} servers compute prompts {share:.0%} of the time {late}"
    if role != "context":
        share = usage.batch_share
        yield share, f"max_batch_size on the {role} servers. Batches are {share:.0%} full {late}"
        share = usage.kv_share
        yield share, f"KV room on the {role} servers. Pools are {share:.0%} full {late}"
