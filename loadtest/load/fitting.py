"""Requests that are longer than the model's context."""

from dataclasses import replace
from typing import Literal

from ...core.utils.errors import SetupError
from .prompts import GivenPrompt
from .workload import RequestSpec, Workload

TooLong = Literal["clip", "skip", "send"]

_FATES: dict[TooLong, str] = {
    "clip": "were cut to fit",
    "skip": "were left out",
    "send": "were sent as they are",
}


def fit_to_context(
    workload: Workload, room: int, policy: TooLong, flags: str = "--too-long and --length-scale"
) -> tuple[Workload, list[str]]:
    """With a note, if any request needs more than `room` tokens. A prompt file's are not known."""

    def fits(spec: RequestSpec) -> bool:
        return spec.prompt.num_tokens is None or spec.prompt.num_tokens + spec.max_tokens <= room

    requests = workload.requests
    num_too_long = sum(not fits(spec) for spec in requests)
    if not num_too_long:
        return workload, []
    if policy == "clip":
        requests = tuple(spec if fits(spec) else _clipped(spec, room) for spec in requests)
    elif policy == "skip":
        kept = list(filter(fits, requests))
        if not kept:
            raise SetupError(f"No request fits in {room:,} tokens. Shorten them, or clip them.")
        requests = tuple(replace(spec, time_s=spec.time_s - kept[0].time_s) for spec in kept)
    note = (
        f"{num_too_long} of {len(workload)} requests need more than the {room:,} tokens that the "
        f"context has room for, and {_FATES[policy]}. See {flags}."
    )
    return replace(workload, requests=requests), [note]


def _clipped(spec: RequestSpec, room: int) -> RequestSpec:
    """The prompt loses its end. The output loses only what it has over half of the room."""
    assert not isinstance(spec.prompt, GivenPrompt)
    max_tokens = min(spec.max_tokens, max(room // 2, room - spec.prompt.num_tokens))
    return replace(spec, prompt=spec.prompt.clipped(room - max_tokens), max_tokens=max_tokens)
