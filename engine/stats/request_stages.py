"""Where each request stands at the end of a step."""

import itertools
from typing import NamedTuple

from splitserve.v1 import stats_pb2 as pb

from ..kv_cache.manager import KvCacheManager
from ..scheduler.data_parallel import AnyScheduler
from ..types.request import Job
from ..types.sequence import Output, Sequence

_MOST_LISTED = 1024


class RequestStatus(NamedTuple):
    """The fields of `RequestStats`."""

    id: int
    client_id: int | None
    stage: pb.RequestStage
    context_prefill_position: int
    num_generated_tokens: int
    scheduled: bool
    paused: bool
    tenant: str


def list_requests(
    number: int, finals: list[Output], scheduler: AnyScheduler
) -> tuple[list[RequestStatus], int]:
    """After the step of this number. Also returns how many are left out."""
    leaders: dict[Job, Sequence | Output] = {output.job: output for output in finals}
    for sequence in scheduler.sequences():
        if not sequence.has_ended:
            leaders.setdefault(sequence.job, sequence)
    first = itertools.islice(leaders.values(), _MOST_LISTED)
    listed = [_standing(number, leader, scheduler.caches[leader.job.dp_rank]) for leader in first]
    return listed, len(leaders) - len(listed)


def _standing(number: int, leader: Sequence | Output, cache: KvCacheManager) -> RequestStatus:
    """A job is as far as its foremost sequence, or its last output."""
    job = leader.job
    stats, prompt_len = job.stats, len(job.prompt)
    num_tokens = max((s.num_output_tokens for s in job.sequences), default=0)
    position, is_paused = prompt_len, False
    if isinstance(leader, Output):
        num_tokens = max(num_tokens, leader.offset + len(leader.token_ids))  # beams have left
        is_half = job.hands_off
        stage = (
            pb.REQUEST_STAGE_CONTEXT_COMPLETE if is_half else pb.REQUEST_STAGE_GENERATION_COMPLETE
        )
    elif cache.keeps(leader):  # an heir, between two steps
        stage = pb.REQUEST_STAGE_GENERATION_IN_PROGRESS
    else:
        stage, position = (
            _stage_of(leader),
            min(leader.num_computed - leader.num_copied, prompt_len),
        )
        is_paused = leader.row is None and stats.first_scheduled_time is not None
    is_scheduled = stats.last_iter == number
    return RequestStatus(
        job.request_id,
        job.client_id,
        stage,
        position,
        num_tokens,
        is_scheduled,
        is_paused,
        job.tenant.name,
    )


def _stage_of(sequence: Sequence) -> pb.RequestStage:
    if sequence.row is None:
        return pb.REQUEST_STAGE_QUEUED
    if sequence.is_loading:
        return pb.REQUEST_STAGE_KV_TRANSFER_IN_PROGRESS
    if sequence.num_computed < sequence.prompt_len:
        return pb.REQUEST_STAGE_CONTEXT_IN_PROGRESS
    return pb.REQUEST_STAGE_GENERATION_IN_PROGRESS
