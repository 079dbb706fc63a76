"""Requests that are longer than the model's context."""

from dataclasses import replace
from typing import Literal

from ...core.utils.errors import SetupError
from .prompts import GivenPrompt
from .workload import Job, Workload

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

    def fits(job: Job) -> bool:
        return job.prompt.num_tokens is None or job.prompt.num_tokens + job.max_tokens <= room

    jobs = workload.jobs
    num_too_long = sum(not fits(job) for job in jobs)
    if not num_too_long:
        return workload, []
    if policy == "clip":
        jobs = tuple(job if fits(job) else _clipped(job, room) for job in jobs)
    elif policy == "skip":
        kept = list(filter(fits, jobs))
        if not kept:
            raise SetupError(f"No request fits in {room:,} tokens. Shorten them, or clip them.")
        jobs = tuple(replace(job, time_s=job.time_s - kept[0].time_s) for job in kept)
    note = (
        f"{num_too_long} of {len(workload)} requests need more than the {room:,} tokens that the "
        f"context has room for, and {_FATES[policy]}. See {flags}."
    )
    return replace(workload, jobs=jobs), [note]


def _clipped(job: Job, room: int) -> Job:
    """The prompt loses its end. The output loses only what it has over half of the room."""
    assert not isinstance(job.prompt, GivenPrompt)
    max_tokens = min(job.max_tokens, max(room // 2, room - job.prompt.num_tokens))
    return replace(job, prompt=job.prompt.clipped(room - max_tokens), max_tokens=max_tokens)
