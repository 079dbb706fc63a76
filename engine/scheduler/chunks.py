"""Writing a sequence's next tokens into a step's plan."""

from ..types.scheduler_output import (
    LAST_SAMPLED,
    Chunk,
    PromptRead,
    SchedulerOutput,
    TableUpdate,
    VirtualTokens,
)
from ..types.sequence import Sequence


def write_chunk(
    plan: SchedulerOutput, sequence: Sequence, num_tokens: int, draft: list[int]
) -> Chunk:
    """With the blocks that the runner has yet to hear of. The tokens are then in flight."""
    job, row, index = sequence.job, sequence.row, len(plan.chunks)
    assert row is not None
    if (first := sequence.num_sent_blocks) < sequence.num_blocks:
        for group, table in enumerate(sequence.block_tables):
            plan.table_updates.append(TableUpdate(group, row, first, table[first:]))
        sequence.num_sent_blocks = job.stats.num_blocks = sequence.num_blocks

    start = sequence.num_computed + sequence.num_in_flight
    samples = start + num_tokens == len(sequence.token_ids) + sequence.num_awaited
    token_ids = sequence.token_ids[start : start + num_tokens] or [LAST_SAMPLED]
    chunk = Chunk(row, start, token_ids, samples, len(draft), sequence.lora_slot)
    if draft:
        token_ids += draft
        num_tokens += len(draft)
        plan.num_drafts += 1
        plan.num_draft_tokens += len(draft)
    if job.embeddings and (offsets := job.embeddings.offsets_in(token_ids)):
        chunk.virtual = VirtualTokens(offsets, job.embeddings.rows_for(token_ids))
        for offset in offsets:
            token_ids[offset] = 0
    if job.media:
        job.media.add_to(plan, chunk)
    if sequence.is_special and samples:
        plan.special[index] = sequence
    if job.position_ids:
        plan.position_ids[index] = job.position_ids_of(start, start + num_tokens)
    if job.prompt_outputs and (positions := job.prompt_outputs.claim(start + num_tokens)):
        plan.prompt_reads.append(PromptRead(index, job, positions))
    plan.chunks.append(chunk)
    plan.wants_log_probs |= samples and job.wants_log_probs
    plan.num_tokens += num_tokens
    sequence.num_in_flight += num_tokens
    sequence.num_awaited += samples
    return chunk
