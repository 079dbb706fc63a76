"""`splitserve plan`."""

from dataclasses import fields
from typing import Any

from ...core.config.loading import as_sets, load_settings
from ...core.config.settings import ROLES, Role, Settings, WorkerSettings
from ...core.utils.errors import SetupError
from ...core.utils.gpus import visible_gpus
from ...loadtest.load.limits import Slo
from ...loadtest.load.workload import fit_to_context
from ...loadtest.plan import Plan
from ...planner.costs.hardware import GPUS_PER_HOST, find_gpu
from ...planner.costs.measure import Measurer
from ...planner.costs.model import Costs, read_profile, render_profile
from ...planner.problem import Problem, check_scope
from ...planner.report.files import render_config, render_json, svg_plot
from ...planner.report.text import render_text
from ...planner.search import search
from ..bench.options import BenchOptions, WorkloadOptions
from ..bench.output import BenchProgress, check_outputs, write_output
from ..bench.plan import check_options, make_plan
from ..serve.gpu_memory import check_gpu_memory
from .options import PlanOptions

_DEFAULT_REQUESTS = 2000


def run_plan(options: PlanOptions, worker_flags: dict[str, Any]) -> int:
    """Returns the exit status. Every possible check runs before anything slow."""
    outputs = {"--output": options.output, "--plot": options.plot, "--json": options.json}
    inputs = [options.trace, options.profile, *(options.files or ())]
    check_outputs(outputs | {"--save-profile": options.save_profile}, inputs)
    plan = _read_workload(options)
    sets = [*as_sets(worker_flags), *(options.sets or ())]
    settings = load_settings(options.files or (), {"model": options.model}, sets)
    notes = [*plan.notes, *check_scope(settings)]

    with BenchProgress() as progress:
        costs, num_devices = _find_costs(options, settings, sets, progress)
        is_written = True
        if options.save_profile:  # now, so that an interrupted search loses no measurement
            is_written = write_output(options.save_profile, render_profile(costs))
        max_len = _longest_request(costs, settings, num_devices)
        workload, fitting = fit_to_context(plan.workload, max_len, "clip", "--length-scale")
        notes += fitting
        limits = Slo(options.ttft_ms, options.itl_ms)
        problem = Problem(workload, limits, num_devices, costs, settings)
        progress.stage("Simulating")
        result = search(problem)

    config = render_config(result.winner, settings, costs.model)
    if options.plot:
        is_written &= write_output(options.plot, svg_plot(result))
    if options.json:
        is_written &= write_output(options.json, render_json(problem, result, notes))
    if options.output and result.winner.goodput:
        is_written &= write_output(options.output, config)
    print(render_text(problem, result, plan.source, notes))
    if result.winner.goodput:
        command = f"splitserve up -c {options.output or 'FILE'}"
        print(f"\n# To run it: `{command}`, with `--ray auto` on a cluster.\n{config}", end="")
    return int(not result.winner.goodput or not is_written)


def _read_workload(options: PlanOptions) -> Plan:
    names = ("ttft_ms", "itl_ms", *(field.name for field in fields(WorkloadOptions)))
    given = {name: getattr(options, name) for name in names}
    bench = BenchOptions(**given, requests=options.requests or _DEFAULT_REQUESTS, goodput=True)
    check_options(bench, {})
    plan = make_plan(bench)
    if len(plan.workload) < 2:
        raise SetupError(f"{options.trace} has one request, and so no rate.")
    return plan


def _find_costs(
    options: PlanOptions, settings: Settings, sets: list[str], progress: BenchProgress
) -> tuple[Costs, int]:
    """Returns the costs, and the number of devices to plan for."""
    worker, num_devices = settings.workers["mixed"], options.devices
    if options.hardware is None and options.profile is None:
        measurer = Measurer(worker, options.files or (), sets, progress.stage)
        _check_memory_for_hand_offs(settings)
        num_devices = num_devices or measurer.num_devices
        return measurer.measure(num_devices), num_devices
    if options.hardware is not None and options.profile is not None:
        raise SetupError("--hardware cannot be used with --profile: each gives the costs.")
    if num_devices is None:
        raise SetupError("--hardware and --profile need --devices: how many there are to use.")
    if options.profile is None:
        gpu = find_gpu(options.hardware or "")
        from ...planner.costs.estimate import estimate_costs  # it imports transformers

        return estimate_costs(worker, gpu, num_devices), num_devices
    costs = read_profile(options.profile)
    if "model" in worker.model_fields_set and worker.model != costs.model:
        raise SetupError(f"{options.profile} is a profile of {costs.model}, not {worker.model}.")
    return costs, num_devices


def _check_memory_for_hand_offs(settings: Settings) -> None:
    """Two workers that do not fit when each is spread over all the GPUs fit in no layout."""
    counts: dict[Role, int] = {role: int(role in ("context", "generation")) for role in ROLES}

    def check(worker: WorkerSettings) -> None:
        fleet = settings.model_copy(update={"workers": dict.fromkeys(ROLES, worker)})
        check_gpu_memory(
            fleet, counts, "Estimate with --hardware, since timing a hand-off takes two."
        )

    given = settings.workers["mixed"]
    try:
        check(given)
    except SetupError:
        num_gpus = min(len(visible_gpus()) // given.pipeline_parallel_size, GPUS_PER_HOST)
        check(given.with_defaults(tensor_parallel_size=1 << max(0, num_gpus.bit_length() - 1)))


def _longest_request(costs: Costs, settings: Settings, num_devices: int) -> int:
    layouts = [each for each in costs.layouts if each.num_devices <= num_devices] or costs.layouts
    lengths = [max(min(each.max_seq_len, each.kv_tokens) for each in layouts)]
    for worker in settings.workers.values():
        lengths += filter(None, (worker.max_seq_len, worker.kv_cache_config.max_tokens))
    return min(lengths)
