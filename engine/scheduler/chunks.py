"""Writing a sequence's next tokens into a step."""

from ..types.scheduler_output import (
    LAST_SAMPLED,
    Chunk,
    NewRow,
    SchedulerOutput,
    TableUpdate,
    VirtualTokens,
)
from ..types.sequence import Sequence


def new_row(row: int, sequence: Sequence) -> NewRow:
    return NewRow(
        row,
        sequence.request.sampling,
        sequence.index,
        sequence.state.id,
        sequence.id,
        sequence.parent_id,
        sequence.is_parent,
        tuple(sequence.token_ids[sequence.prompt_len :]),
        sequence.num_draft_computed,
    )


def rest_of_image(sequence: Sequence) -> int:
    """If its next token is in an image whose tokens see each other, how many of those are left."""
    start, media = sequence.num_computed + sequence.num_in_flight, sequence.request.media
    return max(0, media.image_at(start).stop - start) if media else 0


def short_of_image(sequence: Sequence, num_tokens: int) -> int:
    """As many of its next tokens as end within no such image."""
    if (media := sequence.request.media) is None:
        return num_tokens
    start = sequence.num_computed + sequence.num_in_flight
    image = media.image_at(start + num_tokens)
    return max(0, image.start - start) if image else num_tokens


def write_chunk(
    step: SchedulerOutput, sequence: Sequence, num_tokens: int, draft: list[int]
) -> Chunk:
    """The tokens are then in flight."""
    state, request, row = sequence.state, sequence.state.request, sequence.row
    assert row is not None
    start = sequence.num_computed + sequence.num_in_flight
    samples = start + num_tokens == len(sequence.token_ids) + sequence.num_awaited
    token_ids = sequence.token_ids[start : start + num_tokens] or [LAST_SAMPLED]
    chunk = Chunk(row, start, token_ids, samples, len(draft), sequence.lora_slot)
    if draft:
        token_ids += draft
        num_tokens += len(draft)
        step.stats.num_drafts += 1
        step.stats.num_draft_tokens += len(draft)
    if (embeddings := request.adapter.embeddings) and (offsets := embeddings.offsets_in(token_ids)):
        chunk.virtual = VirtualTokens(offsets, embeddings.rows_for(token_ids))
        for offset in offsets:
            token_ids[offset] = 0
    request.add_inputs_to(chunk)
    if request.prompt_outputs:  # a recomputed chunk has none
        first, end = state.next_prompt_output, min(start + num_tokens, sequence.prompt_len)
        if first < end:
            chunk.prompt_read, state.next_prompt_output = (first, end), end

    step.chunks.append(chunk)
    step.wants_log_probs |= samples and request.wants_log_probs
    step.num_tokens += num_tokens
    sequence.num_in_flight += num_tokens
    sequence.num_awaited += samples
    sequence.draft = None
    return chunk


def write_new_blocks(step: SchedulerOutput, row: int, sequence: Sequence) -> None:
    for group, first in enumerate(sequence.first_unsent or ()):
        step.table_updates.append(
            TableUpdate(group, row, first, sequence.block_tables[group][first:])
        )
    sequence.first_unsent = None
    sequence.state.stats.num_blocks = len(sequence.block_tables[0])
