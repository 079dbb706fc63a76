"""`splitserve bench`."""

import json
import re
from dataclasses import replace
from typing import Any

from ...cluster.local import check_transports, count_workers
from ...core.config.loading import as_sets, load_settings
from ...core.security.keys import read_key
from ...core.utils.errors import SetupError
from ...core.utils.logs import read_line
from ...core.utils.network import allow_many_connections
from ...loadtest.experiment import Experiment
from ...loadtest.fleet import FleetSpec, parse_fleets, start_fleet
from ...loadtest.plan import Findings
from ...loadtest.report.json_report import render_json
from ...loadtest.report.page import render_page
from ...loadtest.targets.grpc_target import SCHEMES, GrpcTarget
from ...loadtest.targets.http_target import HttpTarget
from ...loadtest.targets.target import Target
from ..common.options import DEFAULT_URL
from ..serve.gpu_memory import check_gpu_memory
from .options import BenchOptions
from .output import BenchProgress, check_outputs, show_findings, write_output
from .plan import check_options, check_prompts, flag, make_plan

_INTERRUPTED = 130


def run_bench(options: BenchOptions, worker_flags: dict[str, Any]) -> int:
    """Returns the exit status. Every possible check runs before anything slow."""
    check_options(options, worker_flags)
    inputs = [options.trace, options.prompts, *(options.files or ())]
    check_outputs({"--json": options.json, "--html": options.html}, inputs)
    plan, extra_body = make_plan(options), _extra_body(options)
    check_prompts(plan.workload, options)
    specs = [] if options.fleets is None else parse_fleets(options.fleets)
    sets = [*as_sets(worker_flags), *(options.sets or ())]
    lengths = [length for spec in specs for length in _check_fleet(spec, options, sets)]
    plan = replace(
        plan, context_length=min(filter(None, [plan.context_length, *lengths]), default=None)
    )
    allow_many_connections()

    progress = BenchProgress()
    experiment = Experiment(plan, progress.stage)
    findings = experiment.findings
    try:
        with progress:
            for spec in specs:
                progress.stage(f"{spec.name}: starting")
                _measure_fleet(experiment, spec, options, sets, extra_body)
            if not specs:
                url = options.url or DEFAULT_URL
                name = re.sub(r"[^/]*@", "", url)  # less any password
                progress.stage(f"{name}: connecting")
                experiment.measure(name, _open_url(url, options, extra_body))
        findings.is_complete = True
    except KeyboardInterrupt:
        return _INTERRUPTED
    finally:  # an error or Ctrl-C loses nothing that was measured before it
        is_written = _report(findings, options)
    is_dead = any(r.summary.failed and not r.summary.completed for r in findings.results)
    return int(is_dead or not is_written)


def _check_fleet(spec: FleetSpec, options: BenchOptions, sets: list[str]) -> list[int | None]:
    """Returns its workers' `max_seq_len`: every fleet gets the same requests, so all must fit."""
    try:
        settings = load_settings(options.files or (), {"model": options.model}, [*sets, *spec.sets])
        counts = count_workers(settings)
        check_transports(settings, counts)
        check_gpu_memory(settings, counts, "Take a fleet of fewer workers, such as 1M.")
    except SetupError as error:
        raise SetupError(f"The fleet {spec.name}: {error}") from None
    return [settings.workers[role].max_seq_len for role, count in counts.items() if count]


def _measure_fleet(
    experiment: Experiment,
    spec: FleetSpec,
    options: BenchOptions,
    sets: list[str],
    extra_body: dict[str, Any],
) -> None:
    with start_fleet(spec, options.model, sets, options.files or ()) as fleet:
        url = f"grpc://{fleet.grpc_address}" if options.grpc else fleet.url
        target = _open_url(url, replace(options, model=None), extra_body)
        target.model = target.model or options.model
        experiment.findings.workers[spec.name] = fleet.workers
        experiment.measure(spec.name, target)
        lines = map(read_line, fleet.log().splitlines())
        complaints = [message for level, message in lines if level in ("WARNING", "ERROR")]
        for line in list(dict.fromkeys(complaints))[:5]:
            experiment.findings.notes.append(f"{spec.name} logged: {line}")


def _open_url(url: str, options: BenchOptions, extra_body: dict[str, Any]) -> Target:
    api_key = options.api_key or read_key("API").first
    if url.startswith(SCHEMES):
        for name in ("model", "chat", "extra_body"):
            if getattr(options, name):
                raise SetupError(f"{'MODEL' if name == 'model' else flag(name)} is for HTTP only.")
        return GrpcTarget(url, text=options.text, api_key=api_key)
    return HttpTarget(
        url,
        model=options.model,
        api_key=api_key,
        chat=options.chat,
        text=options.text,
        extra_body=extra_body,
    )


def _extra_body(options: BenchOptions) -> dict[str, Any]:
    try:
        fields = json.loads(options.extra_body or "{}")
    except ValueError:
        fields = None
    if not isinstance(fields, dict):
        raise SetupError("""--extra-body takes a JSON object, as in '{"top_k": 40}'.""")
    for name in ("prompt", "messages", "max_tokens", "max_completion_tokens", "stream", "n"):
        if name in fields:
            raise SetupError(f"--extra-body cannot set {name}, which the measurements rest on.")
    return fields


def _report(findings: Findings, options: BenchOptions) -> bool:
    """Returns whether every file was written. They come first, in case stdout is closed."""
    if not findings.results:
        return True
    if not findings.is_complete:
        findings.notes.append("The test did not run to its end.")
    outputs = ((options.json, render_json), (options.html, render_page))
    written = [write_output(path, render(findings)) for path, render in outputs if path]
    show_findings(findings)
    return all(written)
