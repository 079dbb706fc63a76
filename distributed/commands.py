"""A step's plan as another rank gets it: all but what is only for sampling."""

from base64 import b64decode, b64encode
from typing import Any, cast

import numpy as np

from ..engine.types.request import Job
from ..engine.types.scheduler_output import (
    BlockCopy,
    Chunk,
    LoraLoad,
    PromptRead,
    SchedulerOutput,
    TableUpdate,
    VirtualTokens,
)
from .connection import encode

_PIECE_BYTES = 16 << 20


def write_plan(plan: SchedulerOutput, order: str = "step") -> bytes:
    """Bytes go ahead of it, in orders of their own, and the plan says how many are whose."""
    attached = list[bytes]()

    def attach(data: bytes) -> int:
        starts = range(0, len(data), _PIECE_BYTES)
        attached.extend(
            encode(piece=[b64encode(data[i : i + _PIECE_BYTES]).decode()]) for i in starts
        )
        return len(starts)

    chunks = [
        (c.row, c.position, c.token_ids, c.samples, c.num_drafted, c.lora_slot) for c in plan.chunks
    ]
    reads = [(r.chunk_index, r.positions.start, r.positions.stop) for r in plan.prompt_reads]
    loads = [(slot, attach(data)) for slot, data in plan.lora_loads]
    virtual = [
        (index, chunk.virtual.offsets, chunk.virtual.grid, attach(chunk.virtual.rows.tobytes()))
        for index, chunk in enumerate(plan.chunks)
        if chunk.virtual
    ]
    position_ids = list(plan.position_ids.items())
    changes = plan.table_updates, plan.block_copies
    step = chunks, *changes, position_ids, reads, loads, virtual, plan.is_eager
    return b"".join([*attached, encode(**{order: step})])


def read_plan(pieces: list[str], *step: list[Any]) -> SchedulerOutput:
    """It takes its own out of `pieces`."""

    def detach(count: int) -> bytes:
        return b"".join(b64decode(pieces.pop(0)) for _ in range(count))

    chunks, table_updates, block_copies, position_ids, reads, loads, virtual, is_eager = step
    no_job = cast(Job, None)  # only rank 0 reads a prompt's outputs
    plan = SchedulerOutput(
        chunks=[Chunk(*each) for each in chunks],
        table_updates=[TableUpdate(*each) for each in table_updates],
        block_copies=[BlockCopy(*each) for each in block_copies],
        lora_loads=[LoraLoad(slot, detach(count)) for slot, count in loads],
        is_eager=bool(is_eager),
        position_ids=dict(position_ids),
        prompt_reads=[PromptRead(index, no_job, range(*span)) for index, *span in reads],
    )
    for index, offsets, grid, count in virtual:
        rows = np.frombuffer(detach(count), np.float32).reshape(len(offsets), -1)
        plan.chunks[index].virtual = VirtualTokens(offsets, rows, grid)
    return plan
