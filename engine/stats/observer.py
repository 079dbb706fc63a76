"""The seam between the step and a profiler."""

from contextlib import AbstractContextManager, nullcontext

from ..types.scheduler_output import SchedulerOutput

Span = AbstractContextManager[object]

NO_SPAN: Span = nullcontext()


class StepObserver:
    """This one observes nothing. None of a subclass's spans may raise."""

    def scheduling(self) -> Span:
        return NO_SPAN

    def running(self, plan: SchedulerOutput | None) -> Span:
        """Around all that follows. With no plan, the engine is about to go idle."""
        return NO_SPAN

    def mark(self, name: str) -> Span:
        """Around a part of that."""
        return NO_SPAN
