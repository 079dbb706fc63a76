"""Where each request stands at the end of a step."""

import itertools
from typing import NamedTuple

from splitserve.v1 import stats_pb2 as pb

from ..kv_cache.manager import KvCacheManager
from ..scheduler.interface import SchedulerInterface
from ..types.sequence import RequestState, Sequence, SequenceOutput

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
    number: int, finals: list[SequenceOutput], scheduler: SchedulerInterface
) -> tuple[list[RequestStatus], int]:
    """After the step of this number. Also returns how many are left out."""
    leaders: dict[RequestState, Sequence | SequenceOutput] = {
        output.state: output for output in finals
    }
    for sequence in scheduler.sequences():
        if not sequence.has_ended:
            leaders.setdefault(sequence.state, sequence)
    first = itertools.islice(leaders.values(), _MOST_LISTED)
    listed = [
        _status_of(number, leader, scheduler.caches[leader.state.dp_rank]) for leader in first
    ]
    return listed, len(leaders) - len(listed)


def _status_of(
    number: int, leader: Sequence | SequenceOutput, cache: KvCacheManager
) -> RequestStatus:
    """A request is as far as its foremost sequence, or its last output."""
    state, request = leader.state, leader.state.request
    stats, prompt_len = state.stats, len(request.prompt)
    num_tokens = max((s.num_output_tokens for s in state.sequences), default=0)
    position, is_paused = prompt_len, False
    if isinstance(leader, SequenceOutput):
        num_tokens = max(num_tokens, leader.offset + len(leader.token_ids))  # beams have left
        is_half = request.connector.hands_off
        stage = (
            pb.REQUEST_STAGE_CONTEXT_COMPLETE if is_half else pb.REQUEST_STAGE_GENERATION_COMPLETE
        )
    elif cache.retains(leader):  # a child, between two steps
        stage = pb.REQUEST_STAGE_GENERATION_IN_PROGRESS
    else:
        stage, position = (
            _stage_of(leader),
            min(leader.num_computed - leader.num_copied, prompt_len),
        )
        is_paused = leader.row is None and stats.first_scheduled_time is not None
    is_scheduled = stats.last_iter == number
    return RequestStatus(
        request.request_id,
        request.client_id,
        stage,
        position,
        num_tokens,
        is_scheduled,
        is_paused,
        request.tenant.name,
    )


def _stage_of(sequence: Sequence) -> pb.RequestStage:
    if sequence.row is None:
        return pb.REQUEST_STAGE_QUEUED
    if sequence.is_loading:
        return pb.REQUEST_STAGE_KV_TRANSFER_IN_PROGRESS
    if sequence.num_computed < sequence.prompt_len:
        return pb.REQUEST_STAGE_CONTEXT_IN_PROGRESS
    return pb.REQUEST_STAGE_GENERATION_IN_PROGRESS
