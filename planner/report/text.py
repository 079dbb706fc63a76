"""A search's result and its bottleneck, in words and tables for a terminal."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...loadtest.load.records import percentile
from ...loadtest.load.summary import rounded
from ..problem import Candidate, Problem, SearchResult
from ..simulation.cores import fills
from .causes import describe_bottleneck, describe_shortfall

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
    "p90 TPOT",
    "cached",
    "devices for it",
)
_WIDTH = 100
_BAR_WIDTH = 44
_BUSY_JITTER = 0.5  # of a step


def render_text(problem: Problem, result: SearchResult, source: str, notes: Sequence[str]) -> str:
    costs, budget = problem.costs, _devices(problem, problem.num_devices)
    goal = ("Load", f"{problem.rate:g} requests/s") if problem.rate else ("Budget", budget)
    lines = [
        *_fact("Model", costs.model),
        *_fact("Workload", f"{len(problem.workload):,} requests, {source}"),
        *_fact("Limits", str(problem.limits)),
        *_fact(*goal),
        *_fact("Costs", _SOURCES[costs.source].format(costs.hardware)),
        "",
        *textwrap.wrap(_sizing(problem, result) if problem.rate else _verdict(result), _WIDTH),
        "",
        *_table(_CANDIDATE_HEADER, [_candidate_row(each) for each in result.candidates]),
        "",
        *_fact("Bottleneck", describe_bottleneck(result.winner)),
    ]
    if shortfalls := [(c.name, text) for c in result.candidates if (text := describe_shortfall(c))]:
        lines += ["", "What the losers miss:"]
        lines += [line for name, text in shortfalls for line in _item(f"{name}: {text}")]
    if result.load_changes:
        lines += ["", *_table(_LOAD_HEADER, list(_load_rows(problem, result)))]
        lines += ["", "Simulated goodput by split, in requests/s:", *_bars(result)]
    for note in notes:
        lines += ["", *textwrap.wrap(f"Note: {note}", _WIDTH)]
    return "\n".join(lines)


def _devices(problem: Problem, count: int) -> str:
    return f"{count:,} {'GPU' if problem.costs.device == 'cuda' else 'CPU core'}{'s' * (count > 1)}"


def _sizing(problem: Problem, result: SearchResult) -> str:
    winner, other = result.winner, result.best(not result.winner.is_split)
    if not result.is_solved:
        return (
            f"No deployment was found that serves {problem.rate:g} requests/s within these limits."
        )
    lead, kind = _lead(winner)
    rival = f"No {kind} was found that serves it."
    if other is not None and other.goodput >= (problem.rate or 0):
        rival = f"The smallest {kind}, {other.name}, takes {other.num_devices:,}."
    return (
        f"{lead}: {problem.rate:g} requests/s take {_devices(problem, winner.num_devices)}, as "
        f"{winner.name}, which serves up to {rounded(winner.goodput)} (simulated). {rival}"
    )


def _lead(winner: Candidate) -> tuple[str, str]:
    """The verdict's first words, and the kind of fleet that lost."""
    if winner.is_split:
        return "A split wins", "mixed fleet"
    return "Mixed wins, so do not split", "split"


def _verdict(result: SearchResult) -> str:
    winner = result.winner
    if not winner.goodput:
        return "No deployment meets these limits, at any rate."
    serves = f"{winner.name} serves {rounded(winner.goodput)} requests/s (simulated)"
    other = result.best(not winner.is_split)
    lead, kind = _lead(winner)
    if other is None or not other.goodput:
        return f"{lead}: {serves}, and no {kind} fits the budget and meets the limits."
    times = f"{winner.goodput / other.goodput:.2f} times the {rounded(other.goodput)}"
    return f"{lead}: {serves}, {times} of the best {kind}, {other.name}."


def _candidate_row(each: Candidate) -> Sequence[str]:
    chunk, count = each.fleets[0].settings.max_num_tokens, each.num_devices
    return each.name, str(chunk), f"{count:,}", rounded(each.goodput), rounded(each.goodput / count)


def _load_rows(problem: Problem, result: SearchResult) -> Iterator[Sequence[str]]:
    fleets = result.winner.fleets
    for share, point in result.load_changes.items():
        scale = point.rate / result.winner.goodput
        needed = sum(math.ceil(scale * f.num_workers) * f.costs.num_devices for f in fleets)
        if share == 1:
            needed = result.winner.num_devices
        yield (
            f"{share - 1:+.0%}" if share != 1 else "given" if problem.rate else "goodput",
            rounded(point.rate),
            f"{point.share_met:.0%}" + (" at first" if point.unserved_share else ""),
            f"{rounded(point.p90_ttft_ms)} ms",
            f"{rounded(point.p90_itl_ms)} ms",
            f"{rounded(point.p90_tpot_ms)} ms",
            f"{point.cached_share:.0%}",
            f"{needed:,}",
        )


def _bars(result: SearchResult) -> Iterator[str]:
    shown = [*result.splits, *filter(None, [result.best(is_split=False)])]
    highest, width = max(c.goodput for c in shown) or 1, max(len(c.name) for c in shown)
    for each in shown:
        bar = "#" * round(_BAR_WIDTH * each.goodput / highest)
        yield f"  {each.name:>{width}}  {bar:<{_BAR_WIDTH}}  {rounded(each.goodput)}"


def caveats(problem: Problem, result: SearchResult) -> Iterator[str]:
    yield from problem.costs.notes
    costs = problem.costs.layouts[0]
    late_s, step_s = percentile(sorted(costs.jitters_s or [0]), 95), costs.step_s(1, 1, 0, 0)
    if late_s > _BUSY_JITTER * step_s:
        yield (
            f"One step in 20 was {rounded(1000 * late_s)} ms late or more, where a step takes "
            f"{rounded(1000 * step_s)}. If the machine was busy then, these goodputs are too low."
        )
    if problem.costs.device == "cpu":
        yield from _draft_caveats(problem, result.winner)
    if any(fills(each.fleets, problem.costs) for each in result.candidates if not each.is_scaled):
        yield (
            f"A fleet that fills the machine's {problem.costs.num_cores} cores shares them as "
            "under `up`: with the router, and by lend_cores among its workers."
        )
    if any(each.is_scaled for each in (*result.candidates, *result.splits)):
        yield (
            "Large fleets, and splits that are only in the plot, are scaled up from one or two "
            "simulated workers of each role, which have the workload's prefixes to themselves"
            + (", and borrow no cores." if problem.costs.num_cores else ".")
        )
    if (point := result.load_changes.get(1.0)) is None:
        return
    if not point.has_settled:
        yield (
            f"Even {point.num_requests:,} requests last only {rounded(point.span_s)} s at that "
            "rate, so a lasting load may get less. Give it more --requests."
        )
    elif point.num_requests >= 2 * len(problem.workload):
        yield (
            f"The workload was repeated with new tokens, to {point.num_requests:,} requests, to "
            "see that the rate lasts. A shorter run of `bench` may find a higher one."
        )


def _draft_caveats(problem: Problem, winner: Candidate) -> Iterator[str]:
    fleet = winner.fleets[-1]  # the one that decodes
    if fleet.may_draft:
        yield (
            "Drafts are not simulated. With few streams, tokens may come up to twice as fast as "
            "this. `bench`'s greedy answers to random tokens gain far more, so check the plan "
            """with --extra-body '{"temperature": 1}'."""
        )
    elif replace(fleet, settings=problem.settings.workers[fleet.role]).may_draft:
        yield (
            f"{winner.name} is planned with drafts off, since a step with them could outlast "
            "--itl-ms. They are on by default, and stay on if --tpot-ms is given instead."
        )


def _fact(name: str, text: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH, initial_indent=f"{name:<12}", subsequent_indent=" " * 12)


def _item(text: str) -> list[str]:
    return textwrap.wrap(
        text, _WIDTH, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False
    )


def _table(header: Sequence[str], rows: list[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    for first, *rest in (header, *rows):
        cells = (cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True))
        yield "   ".join((first.ljust(widths[0]), *cells))
