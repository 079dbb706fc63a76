"""The step of a model in stages. This engine is on the last, and keeps the others busy."""

from collections import deque
from dataclasses import replace

from .engine import Engine
from .scheduler.interface import SchedulerInterface
from .types.runner import Runner
from .types.scheduler_output import SchedulerOutput


class PipelineEngine(Engine):
    """There is a batch in flight for each stage, and no sequence decodes in two of them."""

    def __init__(self, scheduler: SchedulerInterface, runner: Runner, num_stages: int) -> None:
        super().__init__(scheduler, runner, overlaps=False)
        self._num_stages = num_stages
        self._announced = deque[SchedulerOutput]()

    def _next_step(self) -> SchedulerOutput | None:
        while len(self._announced) < self._num_stages and (step := super()._next_step()):
            self.runner.announce(step)
            self._announced.append(step)
        return self._announced.popleft() if self._announced else None

    def _run_apart(self, step: SchedulerOutput) -> None:
        """The batches behind it must leave the stages first. They are then run again too."""
        later, self._announced = self._announced, deque()
        for each in later:
            self._count_begun(each)
            # Its KV may lack the failed step's, so it must read no prompt outputs.
            chunks = [replace(c, prompt_read=c.prompt_read and (0, 0)) for c in each.chunks]
            self._forward(replace(each, chunks=chunks))
        for each in (step, *later):
            super()._run_apart(each)
