"""A whole load test: warms each server up, puts it under each load, and notes any caveats."""

import itertools
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterator

from ..core.utils.errors import SetupError
from .load.limits import Goodput, Slo, find_goodput
from .load.prompts import SyntheticPrompt
from .load.records import RequestRecord, Run
from .load.summary import Summary, rounded, summarize
from .load.workload import Workload, fit_to_context, synthetic_workload
from .plan import Findings, Load, Plan, Result, Search
from .runs import OnRecord, run_closed_loop, run_open_loop
from .targets.target import Target

Stage = Callable[[str, int], OnRecord]
"""Called with a stage's name and number of requests. Returns a callback for each request's end."""

_WARM_UP_TOKENS = 8
_TEMPLATE_ALLOWANCE = 64  # tokens that a server may put around text
_SIZING_CLIENTS = 8
_LOWEST_SHARE_OF_START = 1 / 16
_LATE_MS = 50
_FEWEST_REQUESTS = 30
_KEEPING_UP = 0.8  # of the offered rate. The last requests' own time takes some of the rest.


class Experiment:
    def __init__(self, plan: Plan, stage: Stage = lambda what, total: lambda record: None) -> None:
        self.findings = Findings(plan, plan.workload, notes=list(plan.notes))
        self._stage = stage
        self._first_seed = secrets.randbits(48)  # a server may have cached an earlier test

    def measure(self, server: str, target: Target) -> None:
        """Every server is sent the same requests, fitted to the first one's context."""
        findings, plan = self.findings, self.findings.plan
        if settings := [s for spec in plan.workload.requests if (s := spec.settings(0))]:
            target.try_settings(settings)
        lengths = list(filter(None, (plan.context_length, target.context_length)))
        if lengths and not findings.results:
            max_len = min(lengths)
            max_len -= min(_TEMPLATE_ALLOWANCE, max_len // 4) if target.needs_text else 0
            findings.workload, notes = fit_to_context(plan.workload, max_len, plan.too_long)
            findings.notes += notes
        findings.notes += [note for note in target.notes if note not in findings.notes]
        trial = _Trial(findings, self._stage, server, target, itertools.count(self._first_seed))
        trial.warm_up()
        for load in plan.loads:
            if isinstance(load, Search):
                trial.search(load)
            else:
                trial.apply(load)


class _Trial:
    """All the runs against one server. No two of them have the same prompts."""

    def __init__(
        self, findings: Findings, stage: Stage, server: str, target: Target, seeds: Iterator[int]
    ) -> None:
        self._findings, self._plan, self._workload = findings, findings.plan, findings.workload
        self._stage, self._server, self._target, self._seeds = stage, server, target, seeds

    def warm_up(self) -> None:
        if short := self._workload.first(self._plan.num_warm_ups).with_max_tokens(_WARM_UP_TOKENS):
            self._run("warming up", short, Load(concurrency=len(short)))

    def apply(self, load: Load) -> None:
        ended: list[RequestRecord] = []
        try:
            self._keep(load, self._run(str(load), self._workload, load, ended=ended))
        except KeyboardInterrupt:
            if ended:
                ended.sort(key=lambda record: record.scheduled_s)
                self._keep(load, Run(ended, len(self._workload), max(r.ended_s for r in ended)))
            raise

    def search(self, search: Search) -> None:
        limits, runs = self._plan.limits, dict[float, Run]()
        assert limits is not None

        def probe(rate: float) -> float:
            if runs:  # the server may still be cleaning up the last probe's requests
                self._run("settling", synthetic_workload(1, 1, 2), Load(concurrency=1))
            what = f"probe {len(runs) + 1} at {Load(rate)}"
            runs[rate] = self._run(what, self._workload, Load(rate), give_up_on=limits)
            return limits.share_met(runs[rate])

        start_rate = search.start_rate or self._rough_capacity()
        goodput = find_goodput(
            probe,
            start_rate,
            max_probes=search.max_probes,
            precision=search.precision,
            min_rate=start_rate * _LOWEST_SHARE_OF_START,
            stride=search.stride,
        )
        rate = goodput.rate or min(runs)
        self._keep(Load(rate), runs[rate], goodput)
        self._findings.results[-1].notes.extend(goodput_caveats(goodput, runs[rate], search))

    def _rough_capacity(self) -> float:
        sample = self._workload.first(2 * _SIZING_CLIENTS)
        run = self._run("finding a rate to start at", sample, Load(concurrency=_SIZING_CLIENTS))
        if rate := summarize(run).requests_per_s:
            return rate
        raise SetupError(f"{self._server} completed no request: {run.records[0].error}")

    def _run(
        self,
        what: str,
        workload: Workload,
        load: Load,
        give_up_on: Slo | None = None,
        ended: list[RequestRecord] | None = None,
    ) -> Run:
        target, timeout_s = self._target, self._plan.timeout_s
        workload = workload.with_new_content(next(self._seeds))
        advance = self._stage(f"{self._server}: {what}", len(workload))

        def on_record(record: RequestRecord) -> None:
            advance(record)
            if ended is not None:
                ended.append(record)

        if load.concurrency:
            return run_closed_loop(
                target, workload, load.concurrency, timeout_s=timeout_s, on_record=on_record
            )
        workload = workload.at_rate(load.rate) if load.rate else workload
        return run_open_loop(
            target, workload, timeout_s=timeout_s, give_up_on=give_up_on, on_record=on_record
        )

    def _keep(self, load: Load, run: Run, goodput: Goodput | None = None) -> None:
        summary = summarize(run, self._plan.limits)
        notes = list(run_caveats(run, summary, self._workload))
        result = Result(self._server, self._target.model, load, run, summary, goodput, notes)
        self._findings.results.append(result)


def run_caveats(run: Run, summary: Summary, workload: Workload) -> Iterator[str]:
    errors = defaultdict[str, list[str]](list)
    for record in run.records:
        if record.error is not None:
            errors[record.outcome.replace("_", " ")].append(record.error)
    for outcome, messages in errors.items():
        yield f"{len(messages)} {outcome}. The first: {messages[0]}"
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
    num_chunks = len(done) + (summary.gap_ms.count if summary.gap_ms else 0)
    if summary.output_tokens > 1.05 * num_chunks:
        yield (
            f"A streamed chunk had {summary.output_tokens / num_chunks:.1f} tokens on average. "
            "Gaps are between chunks, so they are longer than the time per token."
        )
        if any(isinstance(spec.prompt, SyntheticPrompt) for spec in workload.requests):
            yield (
                "If those are drafts, real traffic gains far less: a greedy answer to random "
                """tokens repeats itself. Try --prompts, or --extra-body '{"temperature": 1}'."""
            )
    if num_recomputed := summary.transports.get("recompute"):
        yield f"Pulls that failed, so that the prompt was computed again: {num_recomputed}."
    if summary.send_delay_ms and summary.send_delay_ms.p99 > _LATE_MS:
        yield (
            f"This client sent requests up to {rounded(summary.send_delay_ms.max)} ms late, which "
            "counts in their latency. It is short of CPU."
        )


def goodput_caveats(goodput: Goodput, run: Run, search: Search) -> Iterator[str]:
    """Yields the caveats of a search. `run` is the probe at the goodput's rate."""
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
