"""Refusing flags of `splitserve bench` that would have no effect, or make no sense."""

import math
from typing import Any

from ...core.utils.errors import SetupError
from .options import BenchOptions

_SYNTHETIC = ("input_length", "prefix_length", "prefixes")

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
    "prefixes": ("prefix_length",),
    "burstiness": ("rate", "goodput"),
    "goodput": ("ttft_ms", "itl_ms"),
    "max_probes": ("goodput",),
    "precision": ("goodput",),
}
_POSITIVE = ("length_scale", "burstiness", "timeout_s", "ttft_ms", "itl_ms", "precision")
_SET_BY_BENCH = ("hostname", "port", "grpc_port", "num_instances", "urls")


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
    _check_numbers(options)
    _check_fleet_settings(options, worker_flags)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _check_numbers(options: BenchOptions) -> None:
    for name in _POSITIVE:
        value = getattr(options, name)
        is_even_arrivals = name == "burstiness" and value == math.inf
        if value is not None and not 0 < value < math.inf and not is_even_arrivals:
            raise SetupError(f"{flag(name)} must be a number above 0, not {value:g}.")
    if options.time_scale is not None and not 0 <= options.time_scale < math.inf:
        raise SetupError(f"--time-scale must be a number from 0 up, not {options.time_scale:g}.")


def _check_fleet_settings(options: BenchOptions, worker_flags: dict[str, Any]) -> None:
    used = [flag(path.rpartition(".")[2]) for path, v in worker_flags.items() if v is not None]
    used += ["--config"] * bool(options.files) + ["--set"] * bool(options.sets)
    if used and options.fleets is None:
        raise SetupError(f"{used[0]} needs --fleets: a running server has its own settings.")
    for pair in options.sets or ():
        path = pair.partition("=")[0].strip()
        if path.rpartition(".")[2] in _SET_BY_BENCH:
            raise SetupError(f"--set {path} has no place here: --fleets decides it.")
