"""Checks the flags of `splitserve bench`, and turns them into a `Plan`."""

import math
import re
from typing import Any

from ...core.utils.errors import SetupError
from ...loadtest.load.limits import Slo
from ...loadtest.load.prompts import UserPrompt
from ...loadtest.load.workload import Lengths, Workload, synthetic_workload
from ...loadtest.plan import Load, Plan, Search
from .options import BenchOptions

_SYNTHETIC = ("input_length", "prefix_length", "prefixes")
_LIMITS = ("ttft_ms", "itl_ms", "tpot_ms")

# A flag, those that it excludes, and why.
_CONFLICTS: list[tuple[str, tuple[str, ...], str]] = [
    ("fleets", ("url", "api_key"), "it starts servers of its own"),
    ("grpc", ("chat", "extra_body"), "that is for HTTP"),
    ("trace", ("prompts", "output_length", *_SYNTHETIC), "a trace has its own lengths"),
    ("trace", ("burstiness", "seed"), "a trace has its own arrivals"),
    ("prompts", (*_SYNTHETIC, "text"), "the file has the prompts"),
    ("prompts", ("too_long", "context_length"), "only the server can count their tokens"),
    ("concurrency", ("rate", "goodput", "time_scale"), "a closed loop has no schedule"),
    ("time_scale", ("rate", "goodput"), "both set the speed"),
]
# A flag, and those of which it needs one.
_NEEDS = {
    "grpc": ("fleets",),
    "time_scale": ("trace",),
    "length_scale": ("trace",),
    "columns": ("trace", "prompts"),
    "prefixes": ("prefix_length",),
    "burstiness": ("rate", "goodput"),
    "goodput": _LIMITS,
    "max_probes": ("goodput",),
    "precision": ("goodput",),
}
_POSITIVE = ("length_scale", "burstiness", "timeout_s", *_LIMITS, "precision")
_SET_BY_BENCH = ("hostname", "port", "grpc_port", "num_instances", "urls")
_DEFAULT_CONCURRENCY = 4
_CLOSED_LOOP_REQUESTS = 20
_REQUESTS_PER_CLIENT = 4
_OPEN_LOOP_REQUESTS = 100
_MOST_ROWS = 10_000  # of a file, unless --requests says more. A public trace can have millions.


def check_options(options: BenchOptions, worker_flags: dict[str, Any]) -> None:
    given = {
        name for name, value in vars(options).items() if value is not None and value is not False
    }
    for name, others, reason in _CONFLICTS:
        if name in given and (other := next((o for o in others if o in given), None)):
            raise SetupError(f"{flag(name)} cannot be used with {flag(other)}: {reason}.")
    for name, needed in _NEEDS.items():
        if name in given and given.isdisjoint(needed):
            raise SetupError(f"{flag(name)} needs {' or '.join(map(flag, needed))}.")
    for name in _POSITIVE:
        value = getattr(options, name)
        is_even_arrivals = name == "burstiness" and value == math.inf
        if value is not None and not 0 < value < math.inf and not is_even_arrivals:
            raise SetupError(f"{flag(name)} must be a number above 0, not {value:g}.")
    if options.time_scale is not None and not 0 <= options.time_scale < math.inf:
        raise SetupError(f"--time-scale must be a number from 0 up, not {options.time_scale:g}.")
    used = [flag(path.rpartition(".")[2]) for path, v in worker_flags.items() if v is not None]
    used += ["--config"] * bool(options.files) + ["--set"] * bool(options.sets)
    if used and options.fleets is None:
        raise SetupError(f"{used[0]} needs --fleets: a running server has its own settings.")
    for pair in options.sets or ():
        path = pair.partition("=")[0].strip()
        if path.rpartition(".")[2] in _SET_BY_BENCH:
            raise SetupError(f"--set {path} has no place here: --fleets decides it.")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def make_plan(options: BenchOptions) -> Plan:
    loads = _loads(options)
    if options.trace is not None:
        source, workload, notes = _from_trace(options)
    elif options.prompts is not None:
        source, workload, notes = _from_prompt_file(options)
    else:
        source, workload, notes = _synthetic(options, loads)
    if options.rate is not None or options.goodput:
        workload.at_rate(1)  # refuses one that has no rate, before any fleet starts
    limits = Slo(options.ttft_ms, options.itl_ms, options.tpot_ms)
    return Plan(
        source,
        workload,
        loads,
        limits=limits if limits.given else None,
        num_warm_ups=options.warm_up,
        timeout_s=options.timeout_s,
        too_long=options.too_long.value if options.too_long else "clip",
        context_length=options.context_length,
        notes=tuple(notes),
    )


def _loads(options: BenchOptions) -> tuple[Load | Search, ...]:
    rates = [] if options.rate is None else _numbers("--rate", options.rate, float)
    if options.goodput:
        if len(rates) > 1:
            raise SetupError("--goodput takes one --rate, which its search starts from.")
        start_rate = next(iter(rates), None)
        return (Search(start_rate, options.max_probes or 8, options.precision or 0.1),)
    if options.concurrency is not None:
        counts = _numbers("--concurrency", options.concurrency, int)
        return tuple(Load(concurrency=int(count)) for count in counts)
    if rates:
        return tuple(map(Load, rates))
    return (Load() if options.trace else Load(concurrency=_DEFAULT_CONCURRENCY),)


def _from_trace(options: BenchOptions) -> tuple[str, Workload, list[str]]:
    # The readers need Babel and dateutil, which a synthetic load does without.
    from ...loadtest.inputs.dumps import is_dump, read_dump
    from ...loadtest.inputs.traces import read_trace

    assert options.trace is not None
    if options.columns is None and is_dump(options.trace):
        for name in ("length_scale", "chat", "text"):
            if getattr(options, name):
                raise SetupError(f"{flag(name)} cannot be used with a dump, which has its prompts.")
        trace = read_dump(options.trace, options.requests or _MOST_ROWS)
    else:
        trace = read_trace(
            options.trace,
            options.requests or _MOST_ROWS,
            options.length_scale or 1,
            options.columns,
        )
    workload, notes = trace.workload, trace.notes
    if options.requests is None and trace.has_more:
        notes.append(f"Only the trace's first {_MOST_ROWS:,} requests are used. See --requests.")
    if len(workload) < (options.requests or 0):
        notes.append(f"The trace has only {len(workload):,} of {options.requests:,} requests.")
    source = f"from the {trace.format} trace {options.trace.name}"
    if options.length_scale is not None:
        source += f", lengths x {options.length_scale:g}"
    if options.time_scale is not None:
        source += f", times x {options.time_scale:g}"
        workload = workload.with_time_scale(options.time_scale)
    return source, workload, notes


def _from_prompt_file(options: BenchOptions) -> tuple[str, Workload, list[str]]:
    from ...loadtest.inputs.prompt_files import read_prompts

    assert options.prompts is not None
    file = read_prompts(
        options.prompts,
        options.requests or _MOST_ROWS,
        _lengths("--output-length", options.output_length, 32),
        is_length_given=options.output_length is not None,
        columns=options.columns,
        as_chat=options.chat,
        repeat=options.requests is not None,
        burstiness=options.burstiness or 1,
        seed=options.seed or 0,
    )
    notes = file.notes
    if options.requests is None and file.has_more:
        notes.append(f"At most {_MOST_ROWS:,} of the file's prompts are used. See --requests.")
    source = f"from the {file.format} file {options.prompts.name}{_arrivals(options)}"
    return source, file.workload, notes


def check_prompts(workload: Workload, options: BenchOptions) -> None:
    """Refuses prompts that the chosen route cannot send."""
    prompts = [
        spec.prompt.content for spec in workload.requests if isinstance(spec.prompt, UserPrompt)
    ]
    if not options.chat and any(isinstance(prompt[0], dict) for prompt in prompts):
        raise SetupError(f"{options.prompts} has messages, which need --chat.")
    if options.chat and any(isinstance(prompt[0], int) for prompt in prompts):
        raise SetupError(f"{options.prompts} has token ids, which --chat cannot send.")


def _synthetic(
    options: BenchOptions, loads: tuple[Load | Search, ...]
) -> tuple[str, Workload, list[str]]:
    inputs = _lengths("--input-length", options.input_length, 128)
    source = f"synthetic with seed {options.seed or 0}{_arrivals(options)}"
    if options.prefix_length:
        shortest = inputs if isinstance(inputs, int) else inputs[0]
        if options.prefix_length > shortest:
            raise SetupError(
                f"--prefix-length {options.prefix_length} is more than the shortest prompt's "
                f"{shortest} tokens. --input-length includes the prefix."
            )
        which = f"one of {options.prefixes} prefixes" if options.prefixes else "the same prefix"
        source += f", each starting with {which} of {options.prefix_length:,} tokens"
    num_clients = max((load.concurrency or 0) if isinstance(load, Load) else 0 for load in loads)
    closed_loop_requests = max(_CLOSED_LOOP_REQUESTS, _REQUESTS_PER_CLIENT * num_clients)
    workload = synthetic_workload(
        options.requests or (closed_loop_requests if num_clients else _OPEN_LOOP_REQUESTS),
        inputs,
        _lengths("--output-length", options.output_length, 32),
        prefix_length=options.prefix_length or 0,
        num_prefixes=options.prefixes or 1,
        burstiness=options.burstiness or 1,
        seed=options.seed or 0,
    )
    return source, workload, []


def _arrivals(options: BenchOptions) -> str:
    if options.burstiness is not None:
        return f", arriving with burstiness {options.burstiness:g}"
    return ", Poisson arrivals" if options.rate or options.goodput else ""


def _lengths(name: str, text: str | None, default: int) -> Lengths:
    if text is None:
        return default
    match = re.fullmatch(r"\s*([0-9]{1,8})(?:\s*(?:-|:|\.\.)\s*([0-9]{1,8}))?\s*", text)
    if match is None or not 0 < int(match[1]) <= int(match[2] or match[1]):
        raise SetupError(f"{name} takes tokens, as in 256 or 128-2048, and not {text!r}.")
    return int(match[1]), int(match[2] or match[1])


def _numbers(name: str, text: str, kind: type[int | float]) -> list[float]:
    try:
        numbers = [kind(part) for part in text.split(",")]
    except ValueError:
        numbers = []
    if not numbers or not all(0 < number < math.inf for number in numbers):
        raise SetupError(f"{name} takes numbers above 0, as in 4 or 1,8,32, and not {text!r}.")
    return list(dict.fromkeys(numbers))
