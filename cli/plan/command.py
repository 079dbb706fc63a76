"""`splitserve plan`."""

from dataclasses import fields
from typing import Any

from ...core.config.loading import as_sets, load_settings
from ...core.config.settings import ROLES, Role, Settings, WorkerSettings
from ...core.utils.errors import SetupError
from ...core.utils.gpus import visible_gpus
from ...loadtest.load.workload import fit_to_context
from ...loadtest.plan import Plan
from ...planner.costs.hardware import GPUS_PER_HOST, find_gpu
from ...planner.costs.measure import Measurer
from ...planner.costs.model import Costs, read_profile, render_profile
from ...planner.problem import Problem, check_scope
from ...planner.report.files import render_config, render_json, svg_plot
from ...planner.report.text import caveats, render_text
from ...planner.search import search
from ..bench.options import BenchOptions, WorkloadOptions
from ..bench.output import BenchProgress, check_outputs, write_output
from ..bench.plan import check_options, make_plan
from ..serve.gpu_memory import check_gpu_memory
from .options import DEFAULT_ITL_MS, MOST_DEVICES, PlanOptions

_DEFAULT_REQUESTS = 2000
_HIGHEST_RATE = 1_000_000


def run_plan(options: PlanOptions, worker_flags: dict[str, Any]) -> int:
    """Returns the exit status. Every possible check runs before anything slow."""
    outputs = {"--output": options.output, "--plot": options.plot, "--json": options.json}
    inputs = [options.trace, options.prompts, options.profile, *(options.files or ())]
    check_outputs(outputs | {"--save-profile": options.save_profile}, inputs)
    _check_rate(options)
    plan = _read_workload(options)
    sets = [*as_sets(worker_flags), *(options.sets or ())]
    settings = load_settings(options.files or (), {"model": options.model}, sets)
    notes = [*plan.notes, *check_scope(settings)]
    profile = _read_profile(options, settings.workers["mixed"])

    with BenchProgress() as progress:
        workload = plan.workload
        if options.prompts:
            from ...planner.prompts import tokenize  # it imports transformers

            progress.stage("Counting the prompts' tokens")
            worker = settings.workers["mixed"]
            worker = worker.model_copy(update={"model": profile.model}) if profile else worker
            workload = tokenize(workload, worker, settings.router.chat_template)
        costs, num_devices = _find_costs(options, settings, sets, profile, progress)
        is_written = True
        if options.save_profile:  # now, so that an interrupted search loses no measurement
            is_written = write_output(options.save_profile, render_profile(costs))
        max_len = _longest_request(costs, settings, num_devices)
        flags = "--length-scale" if options.trace else "max_seq_len"
        workload, fitting = fit_to_context(workload, max_len, "clip", flags)
        notes += fitting
        assert plan.limits is not None
        problem = Problem(workload, plan.limits, num_devices, costs, settings, options.rate)
        result = search(problem, progress.show)
    notes += caveats(problem, result)

    config = render_config(result.winner, settings, costs.model)
    if options.plot:
        is_written &= write_output(options.plot, svg_plot(result))
    if options.json:
        is_written &= write_output(options.json, render_json(problem, result, notes))
    if options.output and result.is_solved:
        is_written &= write_output(options.output, config)
    print(render_text(problem, result, plan.source, notes))
    if result.is_solved:
        command = f"splitserve up -c {options.output or 'FILE'}"
        print(f"\n# To run it: `{command}`, with `--ray auto` on a cluster.\n{config}", end="")
    return int(not result.is_solved or not is_written)


def _check_rate(options: PlanOptions) -> None:
    if options.rate is None:
        return
    if not 0 < options.rate <= _HIGHEST_RATE:
        raise SetupError(
            f"--rate must be above 0 and at most {_HIGHEST_RATE:,}, not {options.rate:g}."
        )
    if options.devices is not None:
        raise SetupError("--rate cannot be used with --devices: give one, to find the other.")


def _read_workload(options: PlanOptions) -> Plan:
    names = ("ttft_ms", "itl_ms", "tpot_ms", *(field.name for field in fields(WorkloadOptions)))
    given = {name: getattr(options, name) for name in names}
    if options.itl_ms is None and options.tpot_ms is None:
        given["itl_ms"] = DEFAULT_ITL_MS
    given["chat"] = options.prompts is not None  # a ShareGPT file then gives messages
    bench = BenchOptions(**given, requests=options.requests or _DEFAULT_REQUESTS, goodput=True)
    check_options(bench, {})
    plan = make_plan(bench)
    if len(plan.workload) < 2:
        raise SetupError(f"{options.trace} has one request, and so no rate.")
    return plan


def _find_costs(
    options: PlanOptions,
    settings: Settings,
    sets: list[str],
    profile: Costs | None,
    progress: BenchProgress,
) -> tuple[Costs, int]:
    """Returns the costs, and the number of devices to plan for."""
    worker, num_devices = (
        settings.workers["mixed"],
        MOST_DEVICES if options.rate else options.devices,
    )
    if options.hardware is None and options.profile is None:
        measurer = Measurer(worker, options.files or (), sets, progress.show)
        _check_memory_for_hand_offs(settings)
        num_devices = num_devices or measurer.num_devices
        return measurer.measure(num_devices), num_devices
    if num_devices is None:
        raise SetupError("--hardware and --profile need --devices or --rate.")
    if profile is None:
        gpu = find_gpu(options.hardware or "")
        from ...planner.costs.estimate import estimate_costs  # it imports transformers

        return estimate_costs(worker, gpu, num_devices), num_devices
    return profile, num_devices


def _read_profile(options: PlanOptions, worker: WorkerSettings) -> Costs | None:
    if options.profile is None:
        return None
    if options.hardware is not None:
        raise SetupError("--hardware cannot be used with --profile: each gives the costs.")
    costs = read_profile(options.profile)
    if "model" in worker.model_fields_set and worker.model != costs.model:
        raise SetupError(f"{options.profile} is a profile of {costs.model}, not {worker.model}.")
    return costs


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
