"""Made-up steps that compile every kernel, capture every graph and take all the memory that any
real step will. They write to block 0, so they must come before any request.
"""

import itertools
from dataclasses import replace

import numpy as np

from ...core.config.limits import MAX_SEQUENCES
from ...core.config.settings import WorkerSettings
from ...models.layers.decoder import Decoder
from ...models.layers.model import Model
from ..types.kv_connector import NO_BLOCK
from ..types.logits_processor import LogitsProcessor
from ..types.logits_update import LogitsUpdate
from ..types.request import EngineRequest
from ..types.runner import Forward, Runner
from ..types.sampler_output import OutputOptions
from ..types.scheduler_output import (
    LAST_SAMPLED,
    MAX_STEP_DRAFT_TOKENS,
    Chunk,
    ChunkStates,
    Encoded,
    NewRow,
    SamplingParams,
    SchedulerOutput,
    VirtualTokens,
    rows_of,
)

_FORKING, _PROCESSED, _RANKED = -1, -2, -3  # the ids of made-up requests


class _AllowAll(LogitsProcessor):
    def process(self, token_ids: list[int], update: LogitsUpdate) -> None:
        update.masks[update.line] = b"\xff" * update.mask_size_bytes


def warm_up(runners: list[Runner], models: list[Model], settings: WorkerSettings) -> None:
    """Of a model, and then of any draft model."""
    for runner, model in zip(runners, models, strict=True):
        if isinstance(model, Decoder) and model.config.cross:
            _cross_attend(runner, model.config.hidden_size)
        for length in (1, min(2, settings.max_num_tokens)):
            run_step(runner, _step_of([length], settings))
        runner.capture_graphs()
    processed = EngineRequest([0], 1, logits_processors=[_AllowAll()])
    ranked = replace(processed, token_outputs=OutputOptions(num_top=1))
    requests = {
        _FORKING: replace(ranked, num_sequences=MAX_SEQUENCES),
        _PROCESSED: processed,
        _RANKED: replace(ranked, logits_processors=()),
    }
    # These come after all graphs, because a capture gives torch's spare memory back to the driver.
    for runner, model in zip(runners, models, strict=True):
        for request_id, request in requests.items():
            runner.add_request(request_id, request)
        run_step(runner, _most_tokens(model, settings))
    run_step(runners[0], _most_logits(models[0], settings))
    for runner, request_id in itertools.product(runners, requests):
        runner.remove_request(request_id)


def run_step(runner: Runner, step: SchedulerOutput) -> Forward:
    """To its end."""
    runner.sample(step, forward := runner.forward(step))()
    return forward


def _step_of(lengths: list[int], settings: WorkerSettings) -> SchedulerOutput:
    """With chunks of these lengths on each attention-DP rank."""
    step = SchedulerOutput(wants_log_probs=True)
    for dp_rank in range(settings.layout.num_dp_ranks):
        for row, length in zip(rows_of(dp_rank, settings.max_batch_size), lengths, strict=False):
            step.new_rows.append(NewRow(row, SamplingParams(), 0, sequence_id=row))
            step.chunks.append(Chunk(row, 0, [LAST_SAMPLED] * length, True))
        step.chunks[-1].states = ChunkStates(NO_BLOCK, {len(step.chunks[-1].token_ids): 0})
    return step


def _full_batch(model: Model, settings: WorkerSettings, most_spare: int) -> SchedulerOutput:
    """Each row has a token, and the last ones share up to `most_spare` more."""
    lengths = [1] * min(settings.max_batch_size, settings.max_num_tokens)
    num_spare = min(most_spare, settings.max_num_tokens - len(lengths))
    for row in reversed(range(len(lengths))):
        lengths[row] += min(num_spare, model.max_seq_len - 1)
        num_spare -= lengths[row] - 1
    return _step_of(lengths, settings)


def _most_tokens(model: Model, settings: WorkerSettings) -> SchedulerOutput:
    """With a LoRA's empty slot, the widest cross-attention mask, and the most first tokens."""
    step = _full_batch(model, settings, settings.max_num_tokens)
    first = step.chunks[0]
    first.lora_slot = 0 if settings.enable_lora else None
    if isinstance(model, Decoder) and (cross := model.config.cross):
        room = model.max_seq_len - len(first.token_ids)
        first.position = length = min(cross.fixed_length or room, room)
        first.encoded = Encoded(length, np.ones((1, length), np.bool_))
    step.new_rows[0] = step.new_rows[0]._replace(request_id=_FORKING, is_parent=True)
    return step


def _most_logits(model: Model, settings: WorkerSettings) -> SchedulerOutput:
    """Every draft token has a line. One is processed, so all are copied to float32."""
    step = _full_batch(model, settings, MAX_STEP_DRAFT_TOKENS)
    for chunk in step.chunks:
        chunk.num_drafted = len(chunk.token_ids) - 1
    step.new_rows = [new._replace(request_id=_RANKED) for new in step.new_rows]
    # One line is not ranked, so that the others are copied.
    step.new_rows[0] = step.new_rows[0]._replace(request_id=_PROCESSED)
    return step


def _cross_attend(runner: Runner, hidden_size: int) -> None:
    """Store one position of an encoder's output, and then attend to it through a mask."""
    stored = VirtualTokens([0], np.zeros((1, hidden_size), np.float32))
    encoded = Encoded(1, np.ones((1, 1), np.bool_))
    for position, virtual in enumerate((stored, None)):
        step = SchedulerOutput()
        step.new_rows.append(NewRow(0, SamplingParams(), 0))
        step.chunks.append(Chunk(0, position, [0], not virtual, virtual=virtual, encoded=encoded))
        run_step(runner, step)
