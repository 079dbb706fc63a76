"""A worker whose scheduler and cache are real, and whose steps and pulls only take time."""

import functools
import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, cast

from splitserve.v1.worker_pb2 import Load

from ...engine.kv_cache.blocks.entry import Changes
from ...engine.scheduler.scheduler import Scheduler
from ...engine.types.kv_connector import NO_BLOCK, BlockTables, LoadState
from ...engine.types.runner_output import RunnerOutput
from ...engine.types.scheduler_output import SchedulerOutput
from ...engine.types.sequence import SequenceOutput
from ..fleet import Fleet
from .clock import VirtualLoop
from .coasting import SAMPLED, CoastingScheduler, Lane
from .traffic import SimulatedState


@dataclass(slots=True)
class Meter:
    """Each sum is over steps, of a figure times the step's duration."""

    row_s: float = 0.0
    block_s: float = 0.0


class Listener(Protocol):
    def on_report(
        self, ends: list[SequenceOutput], changes: Changes, load: Load, num_seen: int
    ) -> None:
        """The requests that have ended here, and how many have been taken in since the start."""
        ...


class SimulatedWorker:
    """Like the engine's thread, it takes commands and reports only between steps."""

    listener: Listener

    def __init__(self, fleet: Fleet, scheduler: Scheduler, loop: VirtualLoop) -> None:
        self.fleet = fleet
        self.scheduler = scheduler
        self.meter = Meter()
        self._loop, self._costs = loop, fleet.costs
        self._coasting = scheduler if isinstance(scheduler, CoastingScheduler) else None
        self.pool = scheduler.cache.pools[0]
        self._jitters_s = itertools.cycle(fleet.costs.jitters_s or [0.0])

        num_stages = fleet.costs.pipeline_parallel_size
        self._stages_free_s = [0.0] * num_stages
        self._idle_lanes = deque(Lane() for _ in range(num_stages))
        self._in_flight = deque[tuple[Lane, SchedulerOutput, float, float]]()  # its length, its end
        self._commands: list[Callable[[], None]] = []
        self._is_busy = False
        self._load, self._num_seen, self._num_told = Load(), 0, 0
        self._link_free_s = 0.0

    def submit(self, state: SimulatedState) -> None:
        self._command(functools.partial(self._add, state))

    def end_lease(self, blocks: BlockTables) -> None:
        self._command(functools.partial(self.scheduler.cache.end_lease, blocks))

    def pull(self, num_tokens: int, on_done: Callable[[], None]) -> None:
        """Pulls share its link, so their bytes take turns. Their round trips do not."""
        fixed_s = self._costs.pull_s(0)
        start_s = max(self._link_free_s, self._loop.now_s)
        self._link_free_s = start_s + max(0.0, self._costs.pull_s(num_tokens) - fixed_s)

        def finish() -> None:
            on_done()
            self._wake()

        self._loop.at(self._link_free_s + fixed_s, finish)

    def report(self) -> None:
        ends, now_s = [], self._loop.now_s
        for output in self.scheduler.take_outputs():
            times_s = cast(SimulatedState, output.state).record.token_times_s
            if output.offset + len(output.token_ids) > len(times_s):
                times_s.append(now_s)
            if output.is_final:
                ends.append(output)
        load, changes = self.scheduler.load(), self.scheduler.take_changes()
        if ends or changes or self._num_seen != self._num_told or load != self._load:
            self._load, self._num_told = load, self._num_seen
            self.listener.on_report(ends, changes, load, self._num_seen)

    def _add(self, state: SimulatedState) -> None:
        self._num_seen += 1
        self.scheduler.add(state)

    def _command(self, command: Callable[[], None]) -> None:
        self._commands.append(command)
        self._wake()

    def _wake(self) -> None:
        if not self._is_busy:
            self._is_busy = True
            self._loop.soon(self._work)

    def _work(self) -> None:
        """End the oldest step, if one runs, and begin what can be begun."""
        coasting, must_report = self._coasting, self._coasting is None
        if self._in_flight:
            self._finish_step()
        if self._commands:
            commands, self._commands, must_report = self._commands, [], True
            for command in commands:
                command()
        if must_report or (coasting and coasting.has_changed):
            self.report()
        if coasting:
            coasting.has_changed = False
        self._begin_steps()
        if self._in_flight:
            self._loop.at(self._in_flight[0][-1], self._work)
        else:
            self._is_busy = False
            if not coasting or coasting.has_changed:
                self.report()

    def _begin_steps(self) -> None:
        lanes = self._idle_lanes
        for _ in range(len(lanes)):
            lane = lanes.popleft()
            if self._coasting:
                planned = self._coasting.schedule_in(lane)
            else:
                planned = (batch, 0, 0.0) if (batch := self.scheduler.schedule()) else None
            if planned is None:
                lanes.append(lane)
                continue
            stage_s = self._step_s(*planned) / len(self._stages_free_s)
            end_s, free_s = self._loop.now_s, self._stages_free_s
            for stage in range(len(free_s)):
                end_s = free_s[stage] = max(end_s, free_s[stage]) + stage_s
            self._in_flight.append((lane, planned[0], stage_s, end_s))

    def _step_s(self, batch: SchedulerOutput, num_coasters: int, num_keys: float) -> float:
        costs, num_pairs = self._costs, 0.0
        num_tokens, num_sampled = batch.num_tokens + num_coasters, num_coasters
        for chunk in batch.chunks:
            num_sampled += chunk.samples
            if (count := len(chunk.token_ids)) == 1:
                num_keys += costs.keys(chunk.position)
            else:
                num_pairs += costs.pairs(chunk.position, count)
        step_s = costs.step_s(num_tokens, num_sampled, num_keys, num_pairs)
        return max(step_s / 2, step_s + next(self._jitters_s))

    def _finish_step(self) -> None:
        lane, batch, duration_s, end_s = self._in_flight.popleft()
        meter = self.meter
        meter.row_s += duration_s * self._load.num_running
        meter.block_s += duration_s * (self.pool.num_blocks - self.pool.num_available)
        self.scheduler.totals.count_time(batch.stats, duration_s)
        if self._coasting:
            self._coasting.update_in(lane, end_s)
        else:
            self.scheduler.update(batch, RunnerOutput([SAMPLED] * len(batch.chunks)))
        self._idle_lanes.append(lane)


class Pull:
    """A `KvSource` for a prompt that another simulated worker has on a lease."""

    def __init__(
        self, owner: SimulatedWorker, lease: SequenceOutput, reader: SimulatedWorker
    ) -> None:
        self._owner, self._lease, self._reader = owner, lease, reader
        self._state = LoadState.RUNNING

    def match(self) -> int:
        return len(self._lease.state.request.prompt)

    def start(self, block_tables: BlockTables, dp_rank: int) -> None:
        num_cached = block_tables[0].count(NO_BLOCK) * self._reader.scheduler.cache.tokens_per_block
        self._reader.pull(max(0, self.match() - num_cached), self._finish)

    def has_gaps(self, group: int, index: int) -> bool:
        return False

    def poll(self) -> LoadState:
        return self._state

    def _finish(self) -> None:
        assert self._lease.leased_blocks is not None
        self._state = LoadState.DONE
        self._owner.end_lease(self._lease.leased_blocks)
