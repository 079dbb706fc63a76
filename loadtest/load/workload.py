"""The requests that a run sends and when, and how they are fitted to a context length."""

import itertools
import math
import random
import secrets
from dataclasses import dataclass, replace
from typing import Literal, Self

from splitserve.v1.inference_pb2 import Request

from ...core.utils.errors import SetupError
from .prompts import RecordedPrompt, Segment, SyntheticPrompt, UserPrompt

Lengths = int | tuple[int, int]
"""A number of tokens, or the two ends of a uniform range."""
TooLong = Literal["clip", "skip", "send"]

_POLICY_WORDS: dict[TooLong, str] = {
    "clip": "were cut to fit",
    "skip": "were left out",
    "send": "were sent as they are",
}


@dataclass(frozen=True)
class RequestSpec:
    """One request of a workload."""

    prompt: SyntheticPrompt | UserPrompt | RecordedPrompt
    max_tokens: int
    time_s: float = 0.0  # when an open loop sends it

    def settings(self, content_seed: int) -> Request | None:
        """The sampling settings of a dumped request. Others have none, and are greedy."""
        if not isinstance(self.prompt, RecordedPrompt):
            return None
        settings = Request(cache_salt=f"bench/{content_seed}/{self.prompt.cache_scope}")
        settings.MergeFrom(self.prompt.settings)
        if settings.sampling_config.min_tokens > self.max_tokens:
            settings.sampling_config.min_tokens = self.max_tokens
        return settings


@dataclass(frozen=True)
class Workload:
    requests: tuple[RequestSpec, ...]  # in order of time
    content_seed: int = 0

    def __len__(self) -> int:
        return len(self.requests)

    @property
    def rate(self) -> float | None:
        """Requests a second, on average. None if they all come at once."""
        span_s = self.requests[-1].time_s - self.requests[0].time_s
        return (len(self) - 1) / span_s if span_s else None

    def at_rate(self, rate: float) -> Self:
        """The same pattern of arrivals, stretched to this many requests a second."""
        if self.rate is None and len(self) > 1:
            raise SetupError(
                f"All {len(self)} requests come at the same moment, so they have no rate to "
                "change. Take more of the trace with --requests."
            )
        return self.with_time_scale((self.rate or rate) / rate)

    def with_time_scale(self, scale: float) -> Self:
        scaled = (replace(spec, time_s=spec.time_s * scale) for spec in self.requests)
        return replace(self, requests=tuple(scaled))

    def with_max_tokens(self, limit: int) -> Self:
        cut = (replace(spec, max_tokens=min(spec.max_tokens, limit)) for spec in self.requests)
        return replace(self, requests=tuple(cut))

    def with_new_content(self, content_seed: int | None = None) -> Self:
        """Renews the tokens, by default at random. Lengths, times and shared prefixes stay."""
        seed = secrets.randbits(48) if content_seed is None else content_seed
        return replace(self, content_seed=seed)

    def first(self, num_requests: int) -> Self:
        return replace(self, requests=self.requests[:num_requests])


def synthetic_workload(
    num_requests: int,
    input_length: Lengths,
    output_length: Lengths,
    *,
    prefix_length: int = 0,
    num_prefixes: int = 1,
    burstiness: float = 1.0,
    seed: int = 0,
) -> Workload:
    """Makes random prompts, at one request a second. `input_length` includes the shared prefix.

    The content follows from the seed, so call `with_new_content` before a server sees it again.
    """
    inputs = draw_lengths(input_length, num_requests, f"{seed}/inputs")
    outputs = draw_lengths(output_length, num_requests, f"{seed}/outputs")
    prefixes = random.Random(f"{seed}/prefixes")
    requests = []
    for index, time_s in enumerate(arrival_times(num_requests, burstiness, seed)):
        shared = Segment(f"prefix {prefixes.randrange(num_prefixes)}", prefix_length)
        prompt = SyntheticPrompt((shared, Segment(f"request {index}", inputs[index])))
        requests.append(RequestSpec(prompt.clipped(inputs[index]), outputs[index], time_s))
    return Workload(tuple(requests), seed)


def draw_lengths(lengths: Lengths, count: int, seed: str) -> list[int]:
    low, high = (lengths, lengths) if isinstance(lengths, int) else lengths
    generator = random.Random(seed)
    return [generator.randint(low, high) for _ in range(count)]


def arrival_times(count: int, burstiness: float, seed: int) -> list[float]:
    """Times from 0 whose mean interval is exactly a second, so that a short run has its rate too.

    `burstiness` is the shape of the intervals' gamma distribution: 1 is Poisson, less is
    burstier, and infinity is even.
    """
    generator = random.Random(f"{seed}/arrivals")
    intervals = [
        1.0 if math.isinf(burstiness) else generator.gammavariate(burstiness, 1) or math.ulp(1)
        for _ in range(count - 1)
    ]
    total = sum(intervals)
    return [0.0, *(time * (count - 1) / total for time in itertools.accumulate(intervals))]


def fit_to_context(
    workload: Workload, max_len: int, policy: TooLong, flags: str = "--too-long and --length-scale"
) -> tuple[Workload, list[str]]:
    """Applies `policy` to requests over `max_len` tokens. A `UserPrompt`'s length is unknown."""

    def fits(spec: RequestSpec) -> bool:
        return spec.prompt.num_tokens is None or spec.prompt.num_tokens + spec.max_tokens <= max_len

    requests = workload.requests
    num_too_long = sum(not fits(spec) for spec in requests)
    if not num_too_long:
        return workload, []
    if policy == "clip":
        requests = tuple(spec if fits(spec) else _clipped(spec, max_len) for spec in requests)
    elif policy == "skip":
        kept = list(filter(fits, requests))
        if not kept:
            raise SetupError(f"No request fits in {max_len:,} tokens. Shorten them, or clip them.")
        requests = tuple(replace(spec, time_s=spec.time_s - kept[0].time_s) for spec in kept)
    note = (
        f"{num_too_long} of {len(workload)} requests need more than the {max_len:,} tokens that "
        f"the context has room for, and {_POLICY_WORDS[policy]}. See {flags}."
    )
    return replace(workload, requests=requests), [note]


def _clipped(spec: RequestSpec, max_len: int) -> RequestSpec:
    """Cuts the prompt's end. The output is cut only where it exceeds half of `max_len`."""
    assert not isinstance(spec.prompt, UserPrompt)
    max_tokens = min(spec.max_tokens, max(max_len // 2, max_len - spec.prompt.num_tokens))
    return replace(spec, prompt=spec.prompt.clipped(max_len - max_tokens), max_tokens=max_tokens)
