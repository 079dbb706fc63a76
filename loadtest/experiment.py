"""A whole load test: each server in turn is warmed up, and then put under each load."""

import itertools
import secrets
from collections.abc import Callable, Iterator

from ..core.utils.errors import SetupError
from .caveats import goodput_caveats, run_caveats
from .load.fitting import fit_to_context
from .load.goodput import Goodput, find_goodput
from .load.limits import Slo
from .load.records import RequestRecord, Run
from .load.summary import summarize
from .load.workload import Workload, synthetic_workload
from .plan import Findings, Load, Plan, Result, Search
from .runs import OnRecord, run_closed_loop, run_open_loop
from .targets.target import Target

Stage = Callable[[str, int], OnRecord]
"""Told what begins, and how many requests it has. What it returns is told as each one ends."""

_WARM_UP_TOKENS = 8
_TEMPLATE_ALLOWANCE = 64  # tokens that a server may put around text
_SIZING_CLIENTS = 8
_LOWEST_SHARE_OF_START = 1 / 16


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
            room = min(lengths)
            room -= min(_TEMPLATE_ALLOWANCE, room // 4) if target.needs_text else 0
            findings.workload, notes = fit_to_context(plan.workload, room, plan.too_long)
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
            if runs:  # the server may still be letting go of the last probe's requests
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
