"""The step: schedule, run, update."""

from typing import Any, Protocol

from .plan import StepPlan
from .sampled import Sampled
from .scheduler import Scheduler


class Pending(Protocol):
    def wait(self) -> list[Sampled]: ...


class StepRunner(Protocol):
    def forward(self, plan: StepPlan) -> Any: ...

    def sample(self, plan: StepPlan, forward: Any) -> Pending: ...


class Engine:
    """With `overlaps`, step N+1 is scheduled and started before step N's tokens are read."""

    def __init__(self, scheduler: Scheduler, runner: StepRunner, overlaps: bool) -> None:
        self.scheduler = scheduler
        self._runner = runner
        self._overlaps = overlaps
        self._in_flight: tuple[StepPlan, Pending] | None = None

    def step(self) -> bool:
        """Returns False if there was nothing to do."""
        plan = self.scheduler.schedule()
        if plan is None:
            return self._finish_step()
        forward = self._runner.forward(plan)
        self._finish_step()  # before sampling, so that whatever shapes logits has seen token N
        self._in_flight = (plan, self._runner.sample(plan, forward))
        if not self._overlaps:
            self._finish_step()
        return True

    def _finish_step(self) -> bool:
        if self._in_flight is None:
            return False
        (plan, pending), self._in_flight = self._in_flight, None
        self.scheduler.update(plan, pending.wait())
        return True
