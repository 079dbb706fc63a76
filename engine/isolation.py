"""A step that raised is run again, a request at a time, so that only the one at fault fails."""

import logging
from dataclasses import replace

from ..core.utils.errors import SetupError, internal
from .scheduler.interface import SchedulerInterface
from .types.runner import Runner
from .types.runner_output import RowOutput, RunnerOutput
from .types.sampler_output import SamplerOutput
from .types.scheduler_output import LAST_SAMPLED, SchedulerOutput
from .types.sequence import RequestState

logger = logging.getLogger(__name__)


def log_failed_step(error: Exception) -> None:
    kind = type(error).__name__
    logger.warning("A step failed with %s, so its requests are run one at a time.", kind)


def run_apart(step: SchedulerOutput, scheduler: SchedulerInterface, runner: Runner) -> None:
    """No other step may be in flight. Raises if the fault is the device's, and no request's."""
    heartbeat = runner.heartbeat
    runner.prepare(step)
    chunks = []
    for chunk in step.chunks:
        if chunk.states is None or chunk.states.is_repeatable:
            chunks.append(chunk)
        else:  # or the step could be applied to its state twice
            scheduler.roll_back(chunk)
    for state, part in _divide(replace(step, chunks=chunks), scheduler).items():
        heartbeat.num_beats += 1
        try:
            heartbeat.is_in_model = True
            forward = runner.forward(part)
            heartbeat.is_in_model = False
            output = runner.sample(part, forward)()
        except SetupError:  # a rank is lost
            raise
        except Exception as error:
            heartbeat.is_in_model = False
            runner.check_device()
            failed = RowOutput(internal(error, state.request.request_id))
            samples = [SamplerOutput([]) for chunk in part.chunks if chunk.samples]
            output = RunnerOutput(samples, {chunk.row: failed for chunk in part.chunks})
        scheduler.update(part, output)
    scheduler.update(SchedulerOutput(block_copies=step.block_copies), RunnerOutput([]))


def _divide(
    step: SchedulerOutput, scheduler: SchedulerInterface
) -> dict[RequestState, SchedulerOutput]:
    parts: dict[RequestState, SchedulerOutput] = {}
    for chunk in step.chunks:
        sequence = scheduler.owner_of(chunk.row)
        if chunk.token_ids == [LAST_SAMPLED]:  # known by now, unless the sequence has ended
            chunk = replace(chunk, token_ids=sequence.token_ids[-1:])
        part = SchedulerOutput(wants_log_probs=step.wants_log_probs)
        parts.setdefault(sequence.state, part).chunks.append(chunk)
    return parts
