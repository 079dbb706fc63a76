"""The batch size and token budget in force: the settings, or less by `dynamic_batch_config`."""

import math
from collections import deque
from typing import NamedTuple

from ...core.config.settings import WorkerSettings
from ..kv_cache.manager import KvCacheManager
from ..types.kv_connector import NO_BLOCK
from ..types.sequence import Sequence

_STEPS_BETWEEN_TUNINGS = 16  # if no sequence comes or goes
# Sequences end at different times, so not all of their growth needs room at once.
_GROWTH_SHARE = 1 / 3
# Prompts get this much more than keeps up with the streams, so that a backlog is worked off.
_HEADROOM = 2
_LEAST_PROMPT_SHARE = 0.25  # of `max_num_tokens`. Each step reads all the weights.


class _Usage(NamedTuple):
    """What one sequence took, or several."""

    num_context_tokens: float
    num_output_tokens: float
    num_blocks: float


class BatchTuner:
    """It learns from the sequences that ended last. Any thread may read its numbers."""

    def __init__(self, settings: WorkerSettings, cache: KvCacheManager) -> None:
        self._cache = cache
        self._recent = deque[_Usage]()
        self._sum = _Usage(0, 0, 0)
        self.configure(settings)

    def configure(self, settings: WorkerSettings) -> None:
        config = settings.scheduler_config.dynamic_batch_config
        self.batch_size = self.max_batch_size = settings.max_batch_size
        self.budget = self._max_num_tokens = settings.max_num_tokens
        # No other policy preempts, and an unchunked prompt was promised the whole budget.
        preempts = settings.scheduler_config.capacity_scheduler_policy == "MAX_UTILIZATION"
        self._tunes_size = config.enable_batch_size_tuning and preempts
        self._tunes_budget = config.enable_max_num_tokens_tuning and settings.enable_chunked_prefill
        is_on = self._tunes_size or self._tunes_budget
        self._window = config.dynamic_batch_moving_average_window if is_on else 0
        self._forget_oldest()
        self._num_tuned_for, self._num_steps_left = 0, 0

    def observe(self, sequence: Sequence) -> None:
        """One that has ended, and still has its blocks. A parent says nothing of outputs."""
        if not self._window or sequence.is_parent or not sequence.num_output_tokens:
            return
        holders_of = self._cache.pools[0].num_holders
        shares = (1 / holders_of(block) for block in sequence.block_tables[0] if block != NO_BLOCK)
        num_context_tokens = (
            sequence.state.stats.num_context_tokens / sequence.request.num_sequences
        )
        self._recent.append(_Usage(num_context_tokens, sequence.num_output_tokens, sum(shares)))
        self._count(self._recent[-1], 1)
        self._forget_oldest()

    def tune_batch_size(self, running: list[Sequence]) -> None:
        """To those that run, and as many of the usual size as fit once those have grown."""
        if not self._tunes_size or not self._recent:
            return
        self._num_steps_left -= 1
        if running and len(running) == self._num_tuned_for and self._num_steps_left > 0:
            return
        self._num_tuned_for, self._num_steps_left = len(running), _STEPS_BETWEEN_TUNINGS
        cache, count = self._cache, len(self._recent)
        usual_output = self._sum.num_output_tokens / count
        growth = _GROWTH_SHARE * sum(self._growth_of(s, usual_output) for s in running)
        spared = (1 - _GROWTH_SHARE) * usual_output / cache.tokens_per_block
        usual_blocks = self._sum.num_blocks / count
        num_each = max(usual_blocks - spared, _GROWTH_SHARE * usual_blocks, 1)
        num_more = math.floor((cache.num_available - growth) / num_each)
        self.batch_size = max(1, min(len(running) + num_more, self.max_batch_size))

    def tune_budget(self, num_streams: int) -> int:
        """Prompts are spread over the steps, at the pace that keeps this many streams going."""
        self.budget = most = self._max_num_tokens
        if self._tunes_budget and self._recent and num_streams:
            ratio = self._sum.num_context_tokens / self._sum.num_output_tokens
            for_prompts = max(_HEADROOM * ratio * num_streams, _LEAST_PROMPT_SHARE * most)
            self.budget = min(num_streams + math.ceil(for_prompts), most)
        return self.budget

    def _growth_of(self, sequence: Sequence, usual_output: float) -> int:
        """In blocks. Even one that has outlasted the usual output is not about to end."""
        num_left = max(usual_output - sequence.num_output_tokens, usual_output / 2)
        length = min(len(sequence.token_ids) + int(num_left), sequence.max_len - 1)
        return max(0, self._cache.most_blocks(length) - self._cache.num_held(sequence))

    def _forget_oldest(self) -> None:
        while len(self._recent) > self._window:
            self._count(self._recent.popleft(), -1)

    def _count(self, usage: _Usage, sign: int) -> None:
        self._sum = _Usage(*(a + sign * b for a, b in zip(self._sum, usage, strict=True)))
