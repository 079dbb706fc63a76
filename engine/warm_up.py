"""Made-up steps that compile every kernel, record every graph and take all the memory that any
real step will. They write to block 0, so they must come before any request.
"""

from ..core.settings import WorkerSettings
from .job import Sampling
from .plan import LAST_SAMPLED, Chunk, NewRow, StepPlan
from .recorded_sizes import RecordedSizes
from .runner import Runner


def warm_up(
    runner: Runner, settings: WorkerSettings, max_seq_len: int, sizes: RecordedSizes
) -> None:
    # The largest graph comes first, so that the others fit in the memory that it leaves. The
    # fullest step comes last, because recording gives torch's spare memory back to the driver.
    decodes = [[1] * size for size in sorted({1, *sizes.sizes}, reverse=True)]
    short_prompt = [min(2, settings.max_num_tokens)]
    for lengths in (*decodes, short_prompt, _fullest_step(settings, max_seq_len)):
        plan = StepPlan(wants_log_probs=True)
        for row, length in enumerate(lengths):
            plan.new_rows.append(NewRow(row, Sampling(), 0))
            plan.chunks.append(Chunk(row, 0, [LAST_SAMPLED] * length, samples=True))
        runner.sample(plan, runner.forward(plan)).wait()


def _fullest_step(settings: WorkerSettings, max_seq_len: int) -> list[int]:
    """The most tokens, and the most lines of logits."""
    lengths = [1] * min(settings.max_batch_size, settings.max_num_tokens)
    num_spare = settings.max_num_tokens - len(lengths)
    for row in reversed(range(len(lengths))):
        lengths[row] += min(num_spare, max_seq_len - 1)
        num_spare -= lengths[row] - 1
    return lengths
