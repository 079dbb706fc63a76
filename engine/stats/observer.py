"""The hooks by which a profiler observes a step."""

from contextlib import AbstractContextManager, nullcontext

from ..types.scheduler_output import SchedulerOutput

Span = AbstractContextManager[object]

NO_SPAN: Span = nullcontext()


class StepObserver:
    """This one observes nothing. None of a subclass's spans may raise."""

    def scheduling(self) -> Span:
        return NO_SPAN

    def running(self, step: SchedulerOutput | None) -> Span:
        """Around all that follows. With no step, the engine is about to go idle."""
        return NO_SPAN

    def mark(self, name: str) -> Span:
        """Around a part of that."""
        return NO_SPAN
