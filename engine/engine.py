"""The step: schedule, run, update."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from ..core.utils.errors import SetupError
from .isolation import log_failed_step, run_apart
from .scheduler.interface import SchedulerInterface
from .stats.observer import StepObserver
from .stats.step_log import FinishedStep
from .types.request import EngineRequest
from .types.runner import Runner
from .types.runner_output import RunnerOutput
from .types.scheduler_output import SchedulerOutput
from .types.sequence import RequestState


class Engine:
    """With `overlaps`, step N+1 is scheduled and started before step N's tokens are read."""

    def __init__(
        self,
        scheduler: SchedulerInterface,
        runner: Runner,
        overlaps: bool,
        draft_runner: Runner | None = None,
    ) -> None:
        self.scheduler = scheduler
        self.heartbeat = runner.heartbeat
        self.runner = runner
        self._runners = [runner, draft_runner] if draft_runner else [runner]
        self.observer = StepObserver()
        self.finished = deque[FinishedStep](maxlen=1024)  # until they are taken
        self._overlaps = overlaps
        self._busy_since = 0.0
        self._num_accepted = 0
        self._undrafted: SchedulerOutput | None = None  # the last step, until drafts follow it
        self._in_flight: tuple[SchedulerOutput, Callable[[], RunnerOutput]] | None = None

    def step(self) -> bool:
        """Returns False if there was nothing to do."""
        if self._in_flight is None:
            self._busy_since = time.monotonic()
        with self.observer.scheduling():
            self._draft()
            step = self._next_step()
        with self.observer.running(step):
            if step is None:
                return self._finish_step()
            self._run(step)
        return True

    def add_request(self, state: RequestState) -> None:
        if state.is_ready:
            self.runner.add_request(state.id, state.request)
        self.scheduler.add(state)

    def complete_request(self, state: RequestState, request: EngineRequest) -> None:
        """Let a request that was not ready run, now that it has its grammar and its adapter."""
        state.request, state.is_ready = request, True
        self.runner.add_request(state.id, request)

    def remove_request(self, state: RequestState) -> None:
        """Every request ends with this. If it still runs, it is aborted."""
        self.scheduler.abort(state)
        self.runner.remove_request(state.id)

    def forget_graphs(self) -> None:
        """Before memory moves, since they hold addresses."""
        for runner in self._runners:
            runner.forget_graphs()

    def capture_graphs(self) -> None:
        """Once it has all of its memory again, and before its next step."""
        with self.heartbeat.excused():
            for runner in self._runners:
                runner.capture_graphs()

    def _draft(self) -> None:
        """Only now, so that the last step's tokens were sent without waiting for it.

        A request that has just been handed over has waited for its second token long enough.
        """
        step, self._undrafted = self._undrafted, None
        if step and self.runner.has_drafter and not self.scheduler.has_newcomer:
            with self.observer.mark("draft"):
                self.scheduler.set_drafts(self.runner.draft(step, self.scheduler.is_running))

    def _next_step(self) -> SchedulerOutput | None:
        if step := self.scheduler.schedule():
            self.heartbeat.num_tokens += step.num_tokens
            self.scheduler.totals.num_planned_steps += 1
        return step

    def _run(self, step: SchedulerOutput) -> None:
        self._count_begun(step)
        forward = self._forward(step)
        self._finish_step()  # before sampling, so that logits processors have seen token N
        if forward is None or not self._sample(step, forward):
            self._run_apart(step)
        elif not self._overlaps:
            self._finish_step()

    def _run_apart(self, step: SchedulerOutput) -> None:
        run_apart(step, self.scheduler, self.runner)
        self._count_finished(step)

    def _forward(self, step: SchedulerOutput) -> Any | None:
        self.heartbeat.is_in_model = True
        try:
            with self.observer.mark("forward"):
                return self.runner.forward(step)
        except SetupError:  # a rank is lost
            raise
        except Exception as error:
            log_failed_step(error)
            return None
        finally:
            self.heartbeat.is_in_model = False

    def _sample(self, step: SchedulerOutput, forward: Any) -> bool:
        try:
            with self.observer.mark("sample"):
                self._in_flight = (step, self.runner.sample(step, forward))
        except Exception as error:
            log_failed_step(error)
            return False
        return True

    def _finish_step(self) -> bool:
        if self._in_flight is None:
            return False
        (step, wait), self._in_flight = self._in_flight, None
        with self.observer.mark("update"):
            self.scheduler.update(step, wait())
        self._undrafted = step
        self._count_finished(step)
        return True

    def _count_begun(self, step: SchedulerOutput) -> None:
        self.scheduler.totals.num_steps += 1
        self.scheduler.totals.num_tokens += step.num_tokens

    def _count_finished(self, step: SchedulerOutput) -> None:
        totals = self.scheduler.totals
        self.heartbeat.num_tokens -= step.num_tokens
        totals.num_finished_steps += 1
        step.stats.num_accepted_tokens = totals.num_accepted_tokens - self._num_accepted
        self._num_accepted = totals.num_accepted_tokens
        since, self._busy_since = self._busy_since, time.monotonic()
        totals.count_time(step.stats, self._busy_since - since)
        number = totals.num_finished_steps
        self.finished.append(
            FinishedStep(number, self._busy_since - since, step.num_tokens, step.stats)
        )
