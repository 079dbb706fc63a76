"""What a worker's steps and pulls cost, and the profile that saves that for later plans."""

import json
import math
from bisect import bisect_left
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from ...core.config.parallel import ParallelConfig
from ...core.config.settings import WorkerSettings
from ...core.utils.errors import SetupError
from ...engine.kv_cache.recurrent_states import NUM_SPARE

Source = Literal["measured", "profile", "estimate"]
Device = Literal["cpu", "cuda"]
StepSize = tuple[int, int, float, float]
"""The arguments of `WorkerCosts.step_s`."""

# The values of `max_num_tokens` that are worth trying, in rising order.
CHUNK_SIZES: dict[Device, tuple[int, ...]] = {
    "cpu": (8, 16, 32, 64, 128, 256, 512),
    "cuda": (128, 256, 512, 1024, 2048, 4096, 8192),
}
FORMAT_VERSION = 1

_VERSION_KEY = "splitserve_profile"
_MOST_BYTES = 16 << 20


@dataclass(frozen=True)
class Curve:
    """Piecewise-linear seconds by count, extrapolated past the last point. Zero costs nothing."""

    counts: tuple[int, ...]  # two or more, rising
    seconds: tuple[float, ...]

    @classmethod
    def line(cls, fixed_s: float, each_s: float) -> "Curve":
        return cls((1, 2), (fixed_s + each_s, fixed_s + 2 * each_s))

    def at(self, count: int) -> float:
        if not count:
            return 0.0
        counts, seconds = self.counts, self.seconds
        high = bisect_left(counts, count, 1, len(counts) - 1)
        slope = (seconds[high] - seconds[high - 1]) / (counts[high] - counts[high - 1])
        return seconds[high] - slope * (counts[high] - count)


NO_COST = Curve.line(0, 0)


@dataclass(frozen=True)
class WorkerCosts:
    """One worker of one parallel layout. A device is a GPU, or a CPU's core."""

    by_tokens: Curve
    """The time for a step's tokens to pass through the layers, without attention."""
    by_sampled_rows: Curve
    """The time of the LM head and the sampler, and of any output work that delays the worker."""
    key_s: float
    """The time for each key that a decoding sequence reads."""
    pair_s: float
    """The time for each query-key pair of a prompt's chunk."""
    by_pulled_tokens: Curve
    """The time of a hand-off, from the context server's answer until this worker can decode."""
    kv_tokens: int
    """The size of its pool, over all ranks."""
    max_seq_len: int
    request_s: float = 0.0
    """What the client, the router and the hops add to the time to a first token."""
    jitters_s: tuple[float, ...] = ()
    """By how much steps, one after another, were slower or quicker than their mean."""
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    num_threads: int | None = None
    """On a CPU, the threads of all its ranks together. Each has a core."""
    window: int = 0
    windowed_share: float = 0.0
    """The share of the layers that see only the last `window` keys."""
    num_states: int | None = None
    """The size of its pool of recurrent states, if the model has any."""

    @property
    def layout(self) -> ParallelConfig:
        return ParallelConfig(self.tensor_parallel_size, self.pipeline_parallel_size)

    @property
    def num_devices(self) -> int:
        return self.num_threads or self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def settings(self) -> dict[str, int]:
        """The worker settings that make this layout."""
        return {
            "tensor_parallel_size": self.tensor_parallel_size,
            "pipeline_parallel_size": self.pipeline_parallel_size,
        } | ({"num_threads": self.num_threads} if self.num_threads else {})

    @property
    def name(self) -> str:
        """As `bench --fleets` spells it: `tp4`, `tp8pp2`, `num_threads=2`."""
        stages = f"pp{self.pipeline_parallel_size}" if self.pipeline_parallel_size > 1 else ""
        ranks, threads = f"tp{self.tensor_parallel_size}{stages}", f"num_threads={self.num_threads}"
        if self.num_threads is None:
            return ranks
        return f"{ranks}:{threads}" if self.layout.num_ranks > 1 else threads

    def batch_size(self, given: WorkerSettings) -> int:
        """The most sequences that run at once. Each takes a state, if the model has any."""
        if self.num_states is None:
            return given.max_batch_size
        num_states = min(given.kv_cache_config.max_states or self.num_states, self.num_states)
        return min(given.max_batch_size, num_states - NUM_SPARE)

    def step_s(
        self, num_tokens: int, num_sampled_rows: int, num_keys: float, num_pairs: float
    ) -> float:
        """A step's time through all pipeline stages, each of which is busy for an equal part.

        `num_keys` is the sum of `keys` over the sequences that decode, and `num_pairs` that of
        `pairs` over the prompts' chunks.
        """
        return (
            self.by_tokens.at(num_tokens)
            + self.by_sampled_rows.at(num_sampled_rows)
            + self.key_s * num_keys
            + self.pair_s * num_pairs
        )

    def keys(self, position: int) -> float:
        """How many keys the token at this position reads, on average over the layers."""
        return position + 1 - self.windowed_share * max(0, position + 1 - self.window)

    def pairs(self, position: int, num_tokens: int) -> float:
        """The sum of `keys` over a chunk that starts at this position."""
        end = position + num_tokens
        unseen = _triangle(end - self.window) - _triangle(position - self.window)
        return _triangle(end) - _triangle(position) - self.windowed_share * unseen

    def pull_s(self, num_tokens: int) -> float:
        """The time to pull the tokens that the cache lacks. A claim is made even for none."""
        return self.by_pulled_tokens.at(max(1, num_tokens))


@dataclass(frozen=True)
class Costs:
    """One model on one kind of device, in every layout that can be planned with."""

    model: str
    hardware: str  # a description, for reports
    device: Device
    source: Source
    layouts: tuple[WorkerCosts, ...]  # fewest devices first
    notes: tuple[str, ...] = ()  # what was assumed or left out
    num_cores: int = 0  # of the machine whose CPU was measured, if that is known
    phase_cpu_s: float = 0.0
    """The CPU time that the router, the client and the event loops take for a request's phase."""
    router_cpu: Curve = NO_COST
    """The CPU time that the router takes to pass on one step's tokens, by their number."""
    pull_delays_s: tuple[float, ...] = ()
    """How much longer pulls took, one after another, while steps had all of the cores."""


def _triangle(count: int) -> int:
    return count * (count + 1) // 2 if count > 0 else 0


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
    if not costs.layouts or not all(_is_sound(each, costs) for each in costs.layouts):
        raise SetupError(
            f"{path} needs layouts, with sizes above 0, times from 0 and rising counts."
        )
    return costs if costs.source == "estimate" else replace(costs, source="profile")


def _is_sound(c: WorkerCosts, costs: Costs) -> bool:
    curves = (c.by_tokens, c.by_sampled_rows, c.by_pulled_tokens, costs.router_cpu)
    times_s = [
        c.key_s,
        c.pair_s,
        c.request_s,
        costs.phase_cpu_s,
        *costs.pull_delays_s,
        *map(abs, c.jitters_s),
    ]
    times_s += [time_s for curve in curves for time_s in curve.seconds]
    sizes = (c.kv_tokens, c.max_seq_len, c.tensor_parallel_size, c.pipeline_parallel_size)
    return (
        all(2 <= len(curve.counts) == len(curve.seconds) for curve in curves)
        and all(a < b for curve in curves for a, b in pairwise(curve.counts))
        and all(0 <= time_s < math.inf for time_s in times_s)
        and min(*sizes, c.num_devices, *c.by_tokens.seconds) > 0
        and (c.num_states is None or c.num_states > NUM_SPARE)
        and 0 <= c.windowed_share <= 1
    )
