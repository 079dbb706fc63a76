"""Costs in a file, to plan again without measuring again."""

import json
import math
from dataclasses import asdict, replace
from itertools import pairwise
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from ...core.utils.errors import SetupError
from .model import Costs, Curve, WorkerCosts

FORMAT_VERSION = 1

_VERSION_KEY = "splitserve_profile"
_MOST_BYTES = 16 << 20


def render_profile(costs: Costs) -> str:
    return json.dumps({_VERSION_KEY: FORMAT_VERSION, **asdict(costs)}) + "\n"


def read_profile(path: Path) -> Costs:
    try:
        with path.open("rb") as file:
            fields = json.loads(file.read(_MOST_BYTES))
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict) or _VERSION_KEY not in fields:
        raise SetupError(f"{path} is not a whole profile. `plan --save-profile` writes one.")
    if (version := fields[_VERSION_KEY]) != FORMAT_VERSION:
        raise SetupError(f"{path} has format {version!r}, and this release reads {FORMAT_VERSION}.")
    try:
        costs = TypeAdapter(Costs).validate_python(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        raise SetupError(
            f"In {path}, {'.'.join(map(str, problem['loc']))}: {problem['msg']}."
        ) from None
    if not costs.layouts or not all(map(_is_sound, costs.layouts)):
        raise SetupError(
            f"{path} needs layouts, with sizes above 0, times from 0 and rising counts."
        )
    return costs if costs.source == "estimate" else replace(costs, source="profile")


def _is_sound(c: WorkerCosts) -> bool:
    curves = (c.by_tokens, c.by_sampled_rows, c.by_pulled_tokens)
    times_s = [c.key_s, c.pair_s, c.request_s, *map(abs, c.jitters_s)]
    times_s += [time_s for curve in curves for time_s in curve.seconds]
    sizes = (c.kv_tokens, c.max_seq_len, c.tensor_parallel_size, c.pipeline_parallel_size)
    return (
        all(map(_rises, curves))
        and all(0 <= time_s < math.inf for time_s in times_s)
        and min(*sizes, c.num_devices, *c.by_tokens.seconds) > 0
        and 0 <= c.windowed_share <= 1
    )


def _rises(curve: Curve) -> bool:
    counts = curve.counts
    return 2 <= len(counts) == len(curve.seconds) and all(a < b for a, b in pairwise(counts))
