"""A step that raised is run again, a job at a time, so that only the job at fault fails."""

import logging
from dataclasses import replace

from ..core.utils.errors import SetupError, internal
from .scheduler.data_parallel import AnyScheduler
from .types.request import Job
from .types.sampler_output import SamplerOutput
from .types.scheduler_output import LAST_SAMPLED, SchedulerOutput, StepRunner

logger = logging.getLogger(__name__)


def log_failed_step(error: Exception) -> None:
    kind = type(error).__name__
    logger.warning("A step failed with %s, so its requests are run one at a time.", kind)


def run_apart(plan: SchedulerOutput, scheduler: AnyScheduler, runner: StepRunner) -> None:
    """No other step may be in flight. Raises if the fault is the device's, and no job's."""
    pulse = runner.pulse
    runner.prepare(plan)
    for job, part in _divide(plan, scheduler).items():
        pulse.num_beats += 1
        try:
            pulse.is_in_model = True
            forward = runner.forward(part)
            pulse.is_in_model = False
            samples = runner.sample(part, forward).wait()
        except SetupError:  # a rank is lost
            raise
        except Exception as error:
            pulse.is_in_model = False
            runner.check_device()
            job.failure = internal(error, job.request_id)
            samples = [SamplerOutput([]) for chunk in part.chunks if chunk.samples]
        scheduler.update(part, samples)
    scheduler.update(SchedulerOutput(block_copies=plan.block_copies), [])


def _divide(plan: SchedulerOutput, scheduler: AnyScheduler) -> dict[Job, SchedulerOutput]:
    parts: dict[Job, SchedulerOutput] = {}
    for index, chunk in enumerate(plan.chunks):
        sequence = scheduler.owner_of(chunk.row)
        part = parts.setdefault(sequence.job, SchedulerOutput(wants_log_probs=plan.wants_log_probs))
        new_index = len(part.chunks)
        if chunk.token_ids == [LAST_SAMPLED]:  # known by now, unless the sequence has ended
            chunk = replace(chunk, token_ids=sequence.token_ids[-1:])
        part.chunks.append(chunk)
        if index in plan.special:
            part.special[new_index] = plan.special[index]
        if index in plan.position_ids:
            part.position_ids[new_index] = plan.position_ids[index]
        reads = (read for read in plan.prompt_reads if read.chunk_index == index)
        part.prompt_reads += (read._replace(chunk_index=new_index) for read in reads)
    return parts
