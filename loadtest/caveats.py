"""What a reader must know before trusting the figures."""

from collections.abc import Iterator

from .load.goodput import Goodput
from .load.records import Run
from .load.summary import Summary, rounded
from .load.workload import Workload
from .plan import Search

_LATE_MS = 50
_FEWEST_REQUESTS = 30
_KEEPING_UP = 0.8  # of the offered rate. The last requests' own time takes some of the rest.


def run_caveats(run: Run, summary: Summary, workload: Workload) -> Iterator[str]:
    yield from _failures(run)
    done = [record for record in run.records if record.is_completed]
    if run.was_stopped:
        num_ended = summary.completed + summary.failed
        yield f"Stopped after {num_ended} of {run.num_planned} requests. Figures cover only those."
    if num_short := sum(record.num_output_tokens < record.max_tokens for record in done):
        yield (
            f"{num_short} of {len(done)} outputs ended before max_tokens, so the load was lighter "
            "than planned. The server may not honour ignore_eos."
        )
    planned = sum(spec.prompt.num_tokens or 0 for spec in workload.requests)
    if planned and len(done) == len(workload) and abs(summary.prompt_tokens / planned - 1) > 0.1:
        yield (
            f"The server counted {summary.prompt_tokens:,} prompt tokens where {planned:,} were "
            "planned: text goes as one word for each token, inside any chat template."
        )
    num_joined = sum(record.gaps_s.count(0) for record in done)
    if summary.gap_ms and num_joined > 0.05 * summary.gap_ms.count:
        share = num_joined / summary.gap_ms.count
        yield f"{share:.0%} of the gaps are 0, because several tokens arrived together."
    if num_recomputed := summary.transports.get("recompute"):
        yield f"Pulls that failed, so that the prompt was computed again: {num_recomputed}."
    if summary.send_delay_ms and summary.send_delay_ms.p99 > _LATE_MS:
        yield (
            f"This client sent requests up to {rounded(summary.send_delay_ms.max)} ms late, which "
            "counts in their latency. It is short of CPU."
        )


def goodput_caveats(goodput: Goodput, run: Run, search: Search) -> Iterator[str]:
    """`run` is the one at the goodput's rate."""
    rate, bad_rate = goodput.rate, goodput.bad_rate
    if rate is None:
        yield (
            f"No rate met the limits, down to {rounded(bad_rate or 0)} req/s. Loosen them, or "
            "start lower with --rate."
        )
        return
    if bad_rate is None:
        yield "Every probe met the limits, so the goodput is only a lower bound."
    elif not goodput.is_within(search.precision):
        yield (
            f"The probes ran out with the goodput between {rounded(rate)} and {rounded(bad_rate)} "
            "req/s. Raise --max-probes."
        )
    if run.num_planned < _FEWEST_REQUESTS:
        yield (
            f"With {run.num_planned} requests, chance decides whether 90% meet the limits, and "
            f"the goodput means little. Use at least {_FEWEST_REQUESTS}, and better 100."
        )
    served_rate = sum(record.is_completed for record in run.records) / run.duration_s
    if served_rate < _KEEPING_UP * rate:
        yield (
            f"Requests came at {rounded(rate)} a second but were completed at "
            f"{rounded(served_rate)}. They ran out before a backlog could show, so this goodput "
            "may not be sustained. Raise --requests."
        )


def _failures(run: Run) -> Iterator[str]:
    errors: dict[str, list[str]] = {}
    for record in run.records:
        if record.error is not None:
            errors.setdefault(record.outcome.replace("_", " "), []).append(record.error)
    for outcome, messages in errors.items():
        yield f"{len(messages)} {outcome}. The first: {messages[0]}"
