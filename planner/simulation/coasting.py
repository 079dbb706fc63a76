"""The scheduler, spared the sequences that do nothing but decode.

Such a sequence *coasts*: it keeps its row, its blocks and its token of each step's budget, but
only as a count. It gets each new block and ends at the very step that it otherwise would, and it
is woken if it might be preempted. So a step costs as little to simulate with 256 streams as with 1.
"""

import bisect
import heapq
import itertools
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from ...core.config.settings import WorkerSettings
from ...engine.kv_cache.manager import KvCacheManager
from ...engine.scheduler.batch_tuner import BatchTuner
from ...engine.scheduler.scheduler import Scheduler
from ...engine.types.runner_output import RunnerOutput
from ...engine.types.sampler_output import SamplerOutput
from ...engine.types.scheduler_output import SchedulerOutput
from ...engine.types.sequence import Sequence
from .traffic import TOKEN_ID, SimulatedState

SAMPLED = SamplerOutput([TOKEN_ID])


class Lane:
    """Steps that each have all of its coasters. A pipeline has a lane for each batch in flight."""

    def __init__(self) -> None:
        self.num_coasters = 0  # in its next step
        self.num_keys = 0.0  # that they read there
        self.num_more_keys = 0.0  # in each step than in the one before
        self.num_planned = 0
        self.in_flight = deque[SchedulerOutput]()
        self.end_times_s: list[float] = []
        # By the number of a step.
        self.growing = defaultdict[int, list[_Coaster]](list)
        self.ending = defaultdict[int, list[_Coaster]](list)


@dataclass(slots=True, eq=False)
class _Coaster:
    sequence: Sequence
    lane: Lane
    first_step: int
    last_step: int
    first_keys: float
    more_keys: float
    is_awake: bool = False


class _Tuner(BatchTuner):
    num_set_aside = 0

    def tune_budget(self, num_streams: int) -> int:
        self.budget = self._max_num_tokens - self.num_set_aside
        return self.budget


def can_coast(settings: WorkerSettings) -> bool:
    """Other policies look at every running sequence."""
    config = settings.scheduler_config
    tuning = config.dynamic_batch_config
    is_tuned = tuning.enable_batch_size_tuning or tuning.enable_max_num_tokens_tuning
    return config.capacity_scheduler_policy == "MAX_UTILIZATION" and not is_tuned


class CoastingScheduler(Scheduler):
    def __init__(
        self, settings: WorkerSettings, cache: KvCacheManager, keys_at: Callable[[int], float]
    ) -> None:
        super().__init__(settings, cache)
        self.tuner = self._tuner = _Tuner(settings, cache)
        self.has_changed = False
        """Whether `load` may have, since the caller last cleared this."""
        self._keys_at = keys_at
        self._num_lanes = settings.pipeline_parallel_size
        self._coasters: dict[Sequence, _Coaster] = {}
        self._admissions = itertools.count()
        self._turns: dict[Sequence, int] = {}

    def schedule_in(self, lane: Lane) -> tuple[SchedulerOutput, int, float] | None:
        """The step of those that are awake, how many coast beside them, and the keys they read."""
        step = lane.num_planned
        if growing := lane.growing.pop(step, None):
            self._grow_coasters([coaster for coaster in growing if not coaster.is_awake])
        batch = None
        if self.running or self.waiting:
            self._make_ready(lane)
            batch, self.has_changed = self.schedule(), True
        if batch is None and not lane.num_coasters:
            return None
        planned = (batch := batch or _NO_CHUNKS, lane.num_coasters, lane.num_keys)
        lane.in_flight.append(batch)
        lane.num_planned += 1
        lane.num_keys += lane.num_more_keys
        for coaster in lane.ending.get(step, ()):
            if not coaster.is_awake:
                self._count_out(coaster)
        for chunk in batch.chunks:
            if chunk.samples:
                self._let_coast(self.owner_of(chunk.row), lane)
        return planned

    def update_in(self, lane: Lane, now_s: float) -> None:
        """Take in its oldest step."""
        step, batch = len(lane.end_times_s), lane.in_flight.popleft()
        lane.end_times_s.append(now_s)
        if batch.chunks:
            self.update(batch, RunnerOutput([SAMPLED] * len(batch.chunks)))
            self.has_changed = True
        for coaster in lane.ending.pop(step, ()):
            if not coaster.is_awake:
                sequence = self._rejoin(coaster, step)
                sequence.num_computed += 1
                self.cache.advance(sequence)
                self.accept(sequence, SAMPLED)
                self.remove(sequence)
                self.has_changed = True

    @property
    def num_rows_taken(self) -> int:
        return super().num_rows_taken + len(self._coasters)

    def start(self, sequence: Sequence) -> None:
        super().start(sequence)
        self._turns[sequence] = next(self._admissions)

    def remove(self, sequence: Sequence) -> None:
        super().remove(sequence)
        if sequence.row is None:
            del self._turns[sequence]

    def _let_coast(self, sequence: Sequence, lane: Lane) -> None:
        position = sequence.num_computed + sequence.num_in_flight
        num_steps = sequence.max_len - 1 - position
        fair_share = -(-self.num_rows_taken // self._num_lanes)
        if num_steps < 2 or lane.num_coasters >= fair_share:
            return
        # Under a window the keys do not rise evenly, but these have the same first and last.
        first_keys, last_keys = self._keys_at(position), self._keys_at(position + num_steps - 1)
        step, more_keys = lane.num_planned, (last_keys - first_keys) / (num_steps - 1)
        coaster = _Coaster(sequence, lane, step, step + num_steps - 1, first_keys, more_keys)
        self.running.remove(sequence)
        self._coasters[sequence] = coaster
        lane.num_coasters += 1
        lane.num_keys += first_keys
        lane.num_more_keys += more_keys
        lane.ending[coaster.last_step].append(coaster)
        self._expect_growth(coaster, step + sequence.num_slots - position)

    def _expect_growth(self, coaster: _Coaster, step: int) -> None:
        if step <= coaster.last_step:
            coaster.lane.growing[step].append(coaster)

    def _grow_coasters(self, growing: list[_Coaster]) -> None:
        """If there may not be a block for everyone, it is for the real scheduler to decide."""
        pool = self.cache.pools[0]
        if len(growing) + len(self.running) > pool.num_available:
            for coaster in growing:
                self._wake(coaster)
            return
        self.has_changed |= 2 * pool.num_available < pool.num_blocks  # or no router would care
        for coaster in growing:
            self.cache.extend(coaster.sequence, [1])
            self._expect_growth(coaster, coaster.lane.num_planned + self.cache.tokens_per_block)

    def _make_ready(self, lane: Lane) -> None:
        """Wake those that may be preempted, and take the others' tokens out of the budget."""
        if len(self.running) > (num_available := self.cache.pools[0].num_available):
            num_short = (
                sum(len(s.token_ids) + s.num_awaited > s.num_slots for s in self.running)
                - num_available
            )
            for sequence in heapq.nlargest(
                max(0, num_short), self._coasters, self._turns.__getitem__
            ):
                self._wake(self._coasters[sequence])
        self._tuner.num_set_aside = lane.num_coasters
        self._tuner.tune_budget(0)

    def _wake(self, coaster: _Coaster) -> None:
        lane = coaster.lane
        if lane.num_planned <= coaster.last_step:
            self._count_out(coaster)
        sequence = self._rejoin(coaster, num_ended := len(lane.end_times_s))
        self.cache.advance(sequence)
        for index, batch in enumerate(list(lane.in_flight)):
            if coaster.first_step <= num_ended + index <= coaster.last_step:
                lane.in_flight[index] = batch = SchedulerOutput() if batch is _NO_CHUNKS else batch
                self.add_chunk(batch, sequence, 1)

    def _count_out(self, coaster: _Coaster) -> None:
        """Of its lane's next step."""
        lane = coaster.lane
        num_steps = lane.num_planned - coaster.first_step
        lane.num_coasters -= 1
        lane.num_keys -= coaster.first_keys + num_steps * coaster.more_keys
        lane.num_more_keys -= coaster.more_keys

    def _rejoin(self, coaster: _Coaster, step: int) -> Sequence:
        """Put it back in the batch, with the tokens of the steps before this one."""
        sequence, coaster.is_awake = coaster.sequence, True
        times_s = coaster.lane.end_times_s[coaster.first_step : step]
        cast(SimulatedState, sequence.state).record.token_times_s.extend(times_s)
        sequence.token_ids += [TOKEN_ID] * len(times_s)
        sequence.num_computed += len(times_s)
        sequence.num_reported += len(times_s)
        del self._coasters[sequence]
        bisect.insort(self.running, sequence, key=self._turns.__getitem__)
        return sequence


_NO_CHUNKS = SchedulerOutput()
