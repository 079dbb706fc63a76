"""Made-up steps that compile every kernel, record every graph and take all the memory that any
real step will. They write to block 0, so they must come before any request.
"""

from dataclasses import replace

import numpy as np

from ...core.config.limits import MAX_SEQUENCES
from ...core.config.settings import WorkerSettings
from ...models.layers.decoder import Decoder
from ...models.layers.model import Model
from ..types.logits_processor import LogitsProcessor
from ..types.logits_update import LogitsUpdate
from ..types.request import Job, SamplingParams
from ..types.sampler_output import OutputOptions
from ..types.scheduler_output import (
    LAST_SAMPLED,
    MOST_DRAFT_TOKENS,
    Chunk,
    Encoded,
    Forward,
    NewRow,
    SchedulerOutput,
    StepRunner,
    VirtualTokens,
    rows_of,
)
from ..types.sequence import Sequence


class _AllowAll(LogitsProcessor):
    def edit(self, token_ids: list[int], edits: LogitsUpdate) -> None:
        edits.masks[edits.line] = b"\xff" * edits.mask_size_bytes


def warm_up(runners: list[StepRunner], models: list[Model], settings: WorkerSettings) -> None:
    """Of a model, and then of any draft model."""
    for runner, model in zip(runners, models, strict=True):
        if isinstance(model, Decoder) and model.config.cross:
            _cross_attend(runner, model.config.hidden_size)
        for length in (1, min(2, settings.max_num_tokens)):
            run_step(runner, _plan([length], settings))
        runner.capture_graphs()
    # These come after all graphs, because recording gives torch's spare memory back to the driver.
    for runner, model in zip(runners, models, strict=True):
        run_step(runner, _most_tokens(model, settings))
    run_step(runners[0], _most_logits(models[0], settings))


def run_step(runner: StepRunner, plan: SchedulerOutput) -> Forward:
    """To its end."""
    runner.sample(plan, forward := runner.forward(plan)).wait()
    return forward


def _plan(lengths: list[int], settings: WorkerSettings) -> SchedulerOutput:
    """With chunks of these lengths on each attention-DP rank."""
    plan = SchedulerOutput(wants_log_probs=True)
    for dp_rank in range(settings.layout.num_dp_ranks):
        for row, length in zip(rows_of(dp_rank, settings.max_batch_size), lengths, strict=False):
            plan.new_rows.append(NewRow(row, SamplingParams(), 0))
            plan.chunks.append(Chunk(row, 0, [LAST_SAMPLED] * length, True))
    return plan


def _full_batch(model: Model, settings: WorkerSettings, most_spare: int) -> SchedulerOutput:
    """Each row has a token, and the last ones share up to `most_spare` more."""
    lengths = [1] * min(settings.max_batch_size, settings.max_num_tokens)
    num_spare = min(most_spare, settings.max_num_tokens - len(lengths))
    for row in reversed(range(len(lengths))):
        lengths[row] += min(num_spare, model.max_seq_len - 1)
        num_spare -= lengths[row] - 1
    return _plan(lengths, settings)


def _most_tokens(model: Model, settings: WorkerSettings) -> SchedulerOutput:
    """With a LoRA's empty slot, the widest cross-attention mask, and the most first tokens."""
    plan = _full_batch(model, settings, settings.max_num_tokens)
    first = plan.chunks[0]
    first.lora_slot = 0 if settings.enable_lora else None
    if isinstance(model, Decoder) and (cross := model.config.cross):
        room = model.max_seq_len - len(first.token_ids)
        first.position = length = min(cross.fixed_length or room, room)
        first.encoded = Encoded(length, np.ones((1, length), np.bool_))
    plan.special[0] = Sequence.root(replace(_shaped_job(), num_sequences=MAX_SEQUENCES))
    return plan


def _most_logits(model: Model, settings: WorkerSettings) -> SchedulerOutput:
    """Every draft token has a line. One is shaped, so all are copied to float32. All are ranked."""
    plan = _full_batch(model, settings, MOST_DRAFT_TOKENS)
    for chunk in plan.chunks:
        chunk.num_drafted = len(chunk.token_ids) - 1
    ranked = Sequence.root(Job([0], 1, wanted=OutputOptions(num_top=1)))
    plan.special = dict.fromkeys(range(len(plan.chunks)), ranked)
    plan.special[0] = Sequence.root(replace(_shaped_job(), wanted=None))  # so the others are copied
    return plan


def _shaped_job() -> Job:
    return Job([0], 1, shapers=[_AllowAll()], wanted=OutputOptions(num_top=1))


def _cross_attend(runner: StepRunner, hidden_size: int) -> None:
    """Store one position of an encoder's output, and then attend to it through a mask."""
    stored = VirtualTokens([0], np.zeros((1, hidden_size), np.float32))
    encoded = Encoded(1, np.ones((1, 1), np.bool_))
    for position, virtual in enumerate((stored, None)):
        plan = SchedulerOutput()
        plan.new_rows.append(NewRow(0, SamplingParams(), 0))
        plan.chunks.append(Chunk(0, position, [0], not virtual, virtual=virtual, encoded=encoded))
        run_step(runner, plan)
