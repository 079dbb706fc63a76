"""The latest steps, as tuples. Most are never asked for, so they become messages only then."""

import itertools
import logging
import time
from collections import deque
from typing import NamedTuple

from splitserve.v1.stats_pb2 import IterationStats, KvCacheStats
from splitserve.v1.worker_pb2 import Load

from ...core.protocol.watch_calls import MAX_KEPT_STEPS
from ..scheduler.interface import SchedulerInterface
from ..types.scheduler_output import StepStats
from ..types.sequence import SequenceOutput
from .request_stages import RequestStatus, list_requests

logger = logging.getLogger(__name__)

_MOST_KEPT_REQUESTS = 1 << 16  # in all steps together
_MOST_ENTRIES = 256  # steps and requests, after which a message takes no further step


class FinishedStep(NamedTuple):
    number: int
    latency_s: float
    num_tokens: int
    stats: StepStats


class Step(NamedTuple):
    """A finished step, and the state of the engine after it."""

    number: int
    latency_s: float
    num_context_tokens: int
    stats: StepStats
    end_time: float
    load: Load
    num_completed: int
    batch_size: int
    num_reused_blocks: int
    num_missed_blocks: int
    requests: list[RequestStatus]
    num_unlisted: int


def take_steps(
    finished: deque[FinishedStep],
    scheduler: SchedulerInterface,
    outputs: list[SequenceOutput],
    load: Load,
    lists_requests: bool,
) -> list[Step]:
    """On the engine's thread: those that have just ended, with these outputs and this load."""
    totals, steps = scheduler.totals, list[Step]()
    while finished:
        number, latency_s, num_tokens, stats = finished.popleft()
        finals = [o for o in outputs if o.is_final and not finished]  # not counted twice
        step = Step(
            number,
            latency_s,
            num_tokens + stats.num_copied_tokens - stats.num_decode_tokens,
            stats,
            time.time(),
            load,
            len(finals),
            scheduler.tuner.batch_size,
            totals.num_reused_blocks,
            totals.num_missed_blocks,
            *(list_requests(number, finals, scheduler) if lists_requests else ([], 0)),
        )
        steps.append(step)
    return steps


class StepLog:
    """For the event loop."""

    def __init__(self, tokens_per_block: int, is_static: bool) -> None:
        self.last_iter = 0
        self.always_lists_requests = self.prints = False
        self.num_askers = 0
        """Watches that want requests listed."""
        self._tokens_per_block = tokens_per_block
        self._is_static = is_static
        self._steps = deque[Step]()
        self._num_requests = 0

    @property
    def lists_requests(self) -> bool:
        return self.always_lists_requests or self.num_askers > 0

    def extend(self, steps: list[Step]) -> None:
        for step in steps:
            self._steps.append(step)
            self._num_requests += len(step.requests)
            self.last_iter = step.number
            if self.prints:
                _print(step)
        while len(self._steps) > MAX_KEPT_STEPS or self._num_requests > _MOST_KEPT_REQUESTS:
            self._num_requests -= len(self._steps.popleft().requests)

    def after(self, number: int, tenant: str | None = None) -> list[IterationStats]:
        """A small message's worth of the steps after that one, or else after those it has lost.

        With a tenant's name, they list only that one's requests.
        """
        first = max(0, len(self._steps) - (self.last_iter - number))
        messages, num_entries = [], 0
        for step in itertools.islice(self._steps, first, None):
            messages.append(self._write(step, tenant))
            if (num_entries := num_entries + 1 + len(step.requests)) >= _MOST_ENTRIES:
                break
        return messages

    def _write(self, step: Step, tenant: str | None) -> IterationStats:
        own = step.stats
        stats = IterationStats(
            iter=step.number,
            timestamp=step.end_time,
            iter_latency_ms=1000 * step.latency_s,
            num_active_requests=step.load.num_running,
            num_queued_requests=step.load.num_waiting,
            num_new_active_requests=own.num_new_requests,
            new_active_requests_queue_latency_ms=1000 * own.queue_s,
            num_completed_requests=step.num_completed,
            max_batch_size_runtime=step.batch_size,
            max_num_tokens_runtime=own.max_num_tokens,
            kv_cache_stats=self._write_pool(step),
            request_stats=[x._asdict() for x in step.requests if tenant in (None, x.tenant)],
            num_unlisted_requests=step.num_unlisted,
        )
        if own.num_drafts:
            drafts = stats.spec_decoding_stats
            drafts.num_draft_tokens = own.num_draft_tokens
            drafts.num_accepted_tokens = own.num_accepted_tokens
            drafts.num_requests_with_draft_tokens = own.num_drafts
            drafts.acceptance_length = 1 + own.num_accepted_tokens / own.num_drafts
        if self._is_static:
            batch = stats.static_batching_stats
            batch.num_gen_tokens = own.num_decode_tokens
            batch.empty_gen_slots = own.num_empty_slots
        else:
            batch = stats.inflight_batching_stats
            batch.num_gen_requests = own.num_decode_chunks
            batch.num_paused_requests = own.num_preemptions
        batch.num_scheduled_requests = own.num_context_chunks + own.num_decode_chunks
        batch.num_context_requests = own.num_context_chunks
        batch.num_ctx_tokens = step.num_context_tokens
        return stats

    def _write_pool(self, step: Step) -> KvCacheStats:
        blocks, num_looked_up = step.load.blocks, step.num_reused_blocks + step.num_missed_blocks
        return KvCacheStats(
            max_num_blocks=blocks.total,
            free_num_blocks=blocks.free + blocks.cached,
            used_num_blocks=blocks.in_use + blocks.leased,
            cached_num_blocks=blocks.cached,
            leased_num_blocks=blocks.leased,
            tokens_per_block=self._tokens_per_block,
            reused_blocks=step.num_reused_blocks,
            missed_blocks=step.num_missed_blocks,
            cache_hit_rate=step.num_reused_blocks / max(1, num_looked_up),
        )


def _print(step: Step) -> None:
    load, num_decoded = step.load, step.stats.num_decode_tokens
    logger.info(
        "Step %d took %.1f ms, for %d context and %d generation tokens. "
        "%d running, %d waiting, %d of %d blocks used.",
        *(step.number, 1000 * step.latency_s, step.num_context_tokens, num_decoded),
        *(load.num_running, load.num_waiting),
        *(load.blocks.in_use + load.blocks.leased, load.blocks.total),
    )
