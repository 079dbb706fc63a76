"""The step: schedule, run, update."""

import time
from collections import deque
from typing import Any

from ..core.utils.errors import SetupError
from .isolation import log_failed_step, run_apart
from .scheduler.data_parallel import AnyScheduler
from .stats.observer import StepObserver
from .types.scheduler_output import Pending, SchedulerOutput, StepRunner


class Engine:
    """With `overlaps`, step N+1 is scheduled and started before step N's tokens are read."""

    def __init__(
        self,
        scheduler: AnyScheduler,
        runner: StepRunner,
        overlaps: bool,
        draft_runner: StepRunner | None = None,
    ) -> None:
        self.scheduler = scheduler
        self.pulse = runner.pulse
        self.runner = runner
        self._runners = [runner, draft_runner] if draft_runner else [runner]
        self.observer = StepObserver()
        self.finished = deque[tuple[int, SchedulerOutput, float]](maxlen=1024)
        """The steps that the last `step` ended, to be taken: number, plan and latency in s."""
        self._overlaps = overlaps
        self._busy_since = 0.0
        self._num_accepted = 0
        self._in_flight: tuple[SchedulerOutput, Pending] | None = None

    def step(self) -> bool:
        """Returns False if there was nothing to do."""
        if self._in_flight is None:
            self._busy_since = time.monotonic()
        with self.observer.scheduling():
            plan = self._next_plan()
        with self.observer.running(plan):
            if plan is None:
                return self._finish_step()
            self._run(plan)
        return True

    def forget_graphs(self) -> None:
        """Before memory moves, since they hold addresses."""
        for runner in self._runners:
            runner.forget_graphs()

    def capture_graphs(self) -> None:
        """Once it has all of its memory again, and before its next step."""
        with self.pulse.excused():
            for runner in self._runners:
                runner.capture_graphs()

    def _next_plan(self) -> SchedulerOutput | None:
        if plan := self.scheduler.schedule():
            self.pulse.num_tokens += plan.num_tokens
            self.scheduler.totals.num_planned_steps += 1
        return plan

    def _run(self, plan: SchedulerOutput) -> None:
        self._count_begun(plan)
        forward = self._forward(plan)
        self._finish_step()  # before sampling, so that whatever shapes logits has seen token N
        if forward is None or not self._sample(plan, forward):
            self._run_apart(plan)
        elif not self._overlaps:
            self._finish_step()

    def _run_apart(self, plan: SchedulerOutput) -> None:
        run_apart(plan, self.scheduler, self.runner)
        self._count_finished(plan)

    def _forward(self, plan: SchedulerOutput) -> Any | None:
        self.pulse.is_in_model = True
        try:
            with self.observer.mark("forward"):
                return self.runner.forward(plan)
        except SetupError:  # a rank is lost
            raise
        except Exception as error:
            log_failed_step(error)
            return None
        finally:
            self.pulse.is_in_model = False

    def _sample(self, plan: SchedulerOutput, forward: Any) -> bool:
        try:
            with self.observer.mark("sample"):
                self._in_flight = (plan, self.runner.sample(plan, forward))
        except Exception as error:
            log_failed_step(error)
            return False
        return True

    def _finish_step(self) -> bool:
        if self._in_flight is None:
            return False
        (plan, pending), self._in_flight = self._in_flight, None
        with self.observer.mark("update"):
            self.scheduler.update(plan, pending.wait())
        self._count_finished(plan)
        return True

    def _count_begun(self, plan: SchedulerOutput) -> None:
        self.scheduler.totals.num_steps += 1
        self.scheduler.totals.num_tokens += plan.num_tokens

    def _count_finished(self, plan: SchedulerOutput) -> None:
        totals = self.scheduler.totals
        self.pulse.num_tokens -= plan.num_tokens
        totals.num_finished_steps += 1
        plan.num_accepted_tokens = totals.num_accepted_tokens - self._num_accepted
        self._num_accepted = totals.num_accepted_tokens
        since, self._busy_since = self._busy_since, time.monotonic()
        totals.count_time(plan, self._busy_since - since)
        self.finished.append((totals.num_finished_steps, plan, self._busy_since - since))
