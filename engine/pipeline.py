"""The step of a model in stages. This engine is on the last, and keeps the others busy."""

from collections import deque
from dataclasses import replace

from .engine import Engine
from .scheduler.data_parallel import AnyScheduler
from .types.scheduler_output import SchedulerOutput, StepRunner


class PipelineEngine(Engine):
    """There is a batch in flight for each stage, and no sequence decodes in two of them."""

    def __init__(self, scheduler: AnyScheduler, runner: StepRunner, num_stages: int) -> None:
        super().__init__(scheduler, runner, overlaps=False)
        self._num_stages = num_stages
        self._announced = deque[SchedulerOutput]()

    def _next_plan(self) -> SchedulerOutput | None:
        while len(self._announced) < self._num_stages and (plan := super()._next_plan()):
            self.runner.announce(plan)
            self._announced.append(plan)
        return self._announced.popleft() if self._announced else None

    def _run_apart(self, plan: SchedulerOutput) -> None:
        """The batches behind it must leave the stages first. They are then run again too."""
        later, self._announced = self._announced, deque()
        for each in later:
            self._count_begun(each)
            # Its KV may lack the failed step's, so it reads nothing. It keeps its shape.
            reads = [read._replace(positions=range(0), take=None) for read in each.prompt_reads]
            self._forward(replace(each, prompt_reads=reads))
        for each in (plan, *later):
            super()._run_apart(each)
