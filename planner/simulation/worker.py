"""A worker whose scheduler and cache are real, and whose steps and pulls only take time."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol, cast

from splitserve.v1.worker_pb2 import Load

from ...engine.kv_cache.blocks.entry import Changes
from ...engine.scheduler.scheduler import Scheduler
from ...engine.types.kv_connector import BlockTables
from ...engine.types.runner_output import RunnerOutput
from ...engine.types.scheduler_output import SchedulerOutput
from ...engine.types.sequence import SequenceOutput
from ..costs.model import StepSize
from ..fleet import Fleet
from .clock import VirtualLoop
from .coasting import SAMPLED, CoastingScheduler, Lane
from .traffic import SimulatedState


@dataclass(slots=True)
class Meter:
    """Each sum is over steps, of a figure times the step's duration."""

    row_s: float = 0.0
    block_s: float = 0.0


@dataclass(slots=True)
class _Step:
    lane: Lane
    batch: SchedulerOutput
    size: StepSize
    duration_s: float  # in one stage
    end_s: float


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
        self.on_busy: Callable[[bool], None] = lambda is_busy: None
        """Called when it has begun a step after a rest, and when it has no more."""
        self.on_submit: Callable[[], None] = lambda: None
        self.pull_delays_s: Iterator[float] = itertools.repeat(0.0)
        """For pulls that must compete with its steps."""
        self._loop, self._costs = loop, fleet.costs
        self._cost_of: Callable[[StepSize], float] = lambda size: fleet.costs.step_s(*size)
        self._coasting = scheduler if isinstance(scheduler, CoastingScheduler) else None
        self.pool = scheduler.cache.pools[0]
        self.jitters_s: Iterator[float] = itertools.cycle(fleet.costs.jitters_s or [0.0])

        num_stages = fleet.costs.pipeline_parallel_size
        self._stages_free_s = [0.0] * num_stages
        self._idle_lanes = deque(Lane() for _ in range(num_stages))
        self._in_flight = deque[_Step]()
        self._commands: list[Callable[[], None]] = []
        self._is_busy = self._is_stepping = False
        self._num_timers = 0  # of which only the last counts
        self._load, self._num_seen, self._num_told = Load(), 0, 0
        self._link_free_s = 0.0

    def submit(self, state: SimulatedState) -> None:
        self.on_submit()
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
            self.wake()

        delay_s = next(self.pull_delays_s) if self._is_stepping else 0.0
        self._loop.at(self._link_free_s + fixed_s + delay_s, finish)

    def change_speed(self, cost_of: Callable[[StepSize], float]) -> None:
        """Steps take this long from now on, and so does the rest of one that runs."""
        former, self._cost_of = self._cost_of, cost_of
        for step in self._in_flight:
            left_s = step.end_s - self._loop.now_s
            self.hold_up(left_s * (cost_of(step.size) / former(step.size) - 1))

    def hold_up(self, delay_s: float) -> None:
        """Moves the end of the step that runs. The worker must have only one stage."""
        (step,) = self._in_flight
        step.duration_s += delay_s
        step.end_s = self._stages_free_s[0] = step.end_s + delay_s
        self._set_timer()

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
        self.wake()

    def wake(self) -> None:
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
            self._set_timer()
        else:
            self._is_busy = False
            if not coasting or coasting.has_changed:
                self.report()
        if self._is_stepping != bool(self._in_flight):
            self._is_stepping = not self._is_stepping
            self.on_busy(self._is_stepping)

    def _set_timer(self) -> None:
        number = self._num_timers = self._num_timers + 1
        self._loop.at(self._in_flight[0].end_s, lambda: number == self._num_timers and self._work())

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
            step_s = self._cost_of(size := self._size_of(*planned))
            stage_s = max(step_s / 2, step_s + next(self.jitters_s)) / len(self._stages_free_s)
            end_s, free_s = self._loop.now_s, self._stages_free_s
            for stage in range(len(free_s)):
                end_s = free_s[stage] = max(end_s, free_s[stage]) + stage_s
            self._in_flight.append(_Step(lane, planned[0], size, stage_s, end_s))

    def _size_of(self, batch: SchedulerOutput, num_coasters: int, num_keys: float) -> StepSize:
        costs, num_pairs = self._costs, 0.0
        num_tokens, num_sampled = batch.num_tokens + num_coasters, num_coasters
        for chunk in batch.chunks:
            num_sampled += chunk.samples
            if (count := len(chunk.token_ids)) == 1:
                num_keys += costs.keys(chunk.position)
            else:
                num_pairs += costs.pairs(chunk.position, count)
        return num_tokens, num_sampled, num_keys, num_pairs

    def _finish_step(self) -> None:
        step, meter = self._in_flight.popleft(), self.meter
        lane, batch, duration_s = step.lane, step.batch, step.duration_s
        meter.row_s += duration_s * self._load.num_running
        meter.block_s += duration_s * (self.pool.num_blocks - self.pool.num_available)
        self.scheduler.totals.count_time(batch.stats, duration_s)
        if self._coasting:
            self._coasting.update_in(lane, step.end_s)
        else:
            self.scheduler.update(batch, RunnerOutput([SAMPLED] * len(batch.chunks)))
        self._idle_lanes.append(lane)
