"""Made-up steps that compile every kernel, record every graph and take all the memory that any
real step will. They write to block 0, so they must come before any request.
"""

import numpy as np

from ..core.settings import WorkerSettings
from ..models.decoder import Decoder
from ..models.model import Model
from .job import Job, Sampling
from .plan import LAST_SAMPLED, Chunk, Encoded, NewRow, StepPlan, StepRunner, VirtualTokens, rows_of
from .recorded_sizes import RecordedSizes
from .sampled import Wanted
from .sequence import Sequence
from .shaping.edits import Edits
from .shaping.shaper import Shaper


class _AllowAll(Shaper):
    def edit(self, token_ids: list[int], edits: Edits) -> None:
        edits.masks[edits.line] = b"\xff" * edits.mask_size_bytes


def warm_up(
    runner: StepRunner, settings: WorkerSettings, model: Model, sizes: RecordedSizes
) -> None:
    # The largest graph comes first, so that the others fit in the memory that it leaves. The
    # fullest step comes last, because recording gives torch's spare memory back to the driver.
    decodes = [[1] * size for size in sorted({1, *sizes.sizes}, reverse=True)]
    short_prompt = [min(2, settings.max_num_tokens)]
    plan, fullest = StepPlan(), _fullest_step(settings, model.max_seq_len)
    if isinstance(model, Decoder) and model.config.cross:
        _cross_attend(runner, model.config.hidden_size)
    for lengths in (*decodes, short_prompt, fullest):
        slot = 0 if lengths is fullest and settings.enable_lora else None  # an empty one
        plan = StepPlan(wants_log_probs=True)
        for dp_rank in range(settings.layout.num_dp_ranks):
            for row, length in zip(
                rows_of(dp_rank, settings.max_batch_size), lengths, strict=False
            ):
                plan.new_rows.append(NewRow(row, Sampling(), 0))
                plan.chunks.append(Chunk(row, 0, [LAST_SAMPLED] * length, True, lora_slot=slot))
        runner.sample(plan, runner.forward(plan)).wait()
    # Once more, with every line shaped and ranked, which is done in float32.
    job = Job([0], 1, shapers=[_AllowAll()], wanted=Wanted(num_top=1))
    plan.special = dict.fromkeys(range(len(plan.chunks)), Sequence.root(job))
    runner.sample(plan, runner.forward(plan)).wait()


def _cross_attend(runner: StepRunner, hidden_size: int) -> None:
    """Store one position of an encoder's output, and then attend to it through a mask."""
    stored = VirtualTokens([0], np.zeros((1, hidden_size), np.float32))
    encoded = Encoded(1, np.ones((1, 1), np.bool_))
    for position, virtual in enumerate((stored, None)):
        plan = StepPlan()
        plan.new_rows.append(NewRow(0, Sampling(), 0))
        plan.chunks.append(Chunk(0, position, [0], not virtual, virtual=virtual, encoded=encoded))
        runner.sample(plan, runner.forward(plan)).wait()


def _fullest_step(settings: WorkerSettings, max_seq_len: int) -> list[int]:
    """The most tokens, and the most lines of logits."""
    lengths = [1] * min(settings.max_batch_size, settings.max_num_tokens)
    num_spare = settings.max_num_tokens - len(lengths)
    for row in reversed(range(len(lengths))):
        lengths[row] += min(num_spare, max_seq_len - 1)
        num_spare -= lengths[row] - 1
    return lengths
