"""Turning the hidden states of a prompt's chunk into what its request wants."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from ...core.utils.errors import SetupError, internal
from ...core.utils.tensors import to_tensor
from ...kernels.interface import Kernels
from ...kernels.streams import to_device
from ..types.request import Job
from ..types.scheduler_output import Forward
from .logprobs import describe, on_host

Head = Callable[[Tensor], Tensor]
"""From hidden states to logits."""

MAX_LINES = 60  # of logits at once, however long the prompt or the chunk
_LOG_PROB_BYTES = 8


def read_prompt(
    kernels: Kernels, head: Head, job: Job, positions: range, hidden_states: Tensor
) -> None:
    """It does no harm to read a chunk twice, as a step that is run again does."""
    outputs = job.prompt_outputs
    if outputs is not None and positions.stop > outputs.read_until:
        outputs.read_until = positions.stop
        try:
            _read(kernels, head, job, positions, hidden_states)
        except SetupError:  # a rank is lost
            raise
        except Exception as error:
            job.failure = internal(error, job.request_id)


def _read(kernels: Kernels, head: Head, job: Job, positions: range, hidden_states: Tensor) -> None:
    outputs = job.prompt_outputs
    assert outputs is not None
    if outputs.hidden_states:
        for state in on_host(hidden_states):
            outputs.result.context_hidden_states.append(to_tensor(state))
            outputs.count(state.nbytes)
    if outputs.pooling is not None:
        outputs.pool(on_host(hidden_states), positions)
    if outputs.logits or outputs.scoring:
        for start in range(0, len(positions), MAX_LINES):
            part = slice(start, start + MAX_LINES)
            _read_logits(kernels, head, job, positions[part], hidden_states[part])


def _read_logits(
    kernels: Kernels, head: Head, job: Job, positions: range, hidden_states: Tensor
) -> None:
    outputs, logits = job.prompt_outputs, head(hidden_states)
    assert outputs is not None
    if outputs.logits:
        for line in on_host(logits):
            outputs.result.context_logits.append(to_tensor(line))
            outputs.count(line.nbytes)
    first = max(positions.start + 1, outputs.first_scored)  # each line predicts the next token
    if outputs.scoring and (scored := job.prompt[first : positions.stop + 1]):
        logits = logits[first - 1 - positions.start :][: len(scored)]
        token_ids = to_device(scored, np.int32, logits.device)
        wanted = dict.fromkeys(range(len(scored)), outputs.scoring)
        for each in describe(kernels, Forward(logits, logits), token_ids, True, wanted)():
            outputs.result.prompt_log_probs.extend(each.log_probs)
            outputs.result.prompt_log_prob_details.extend(
                details.log_probs for details in each.details if details.log_probs
            )
        num_each = 1 + (outputs.scoring.num_top or 0) + len(outputs.scoring.named_ids)
        outputs.count(len(scored) * num_each * _LOG_PROB_BYTES)
