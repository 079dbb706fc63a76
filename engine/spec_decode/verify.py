"""Sampling a step that has drafts.

A draft token is kept only if it is the one that the line before it gives. The noise depends on
nothing but the position, so the tokens are those that a step for each would have given.
"""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from ...kernels.streams import to_device
from ..sampling.sampler import PendingSamples, Sampler
from ..types.sampler_output import SamplerOutput
from ..types.scheduler_output import Chunk, Forward, SchedulerOutput
from ..types.sequence import Sequence


@dataclass
class _Chain:
    """A chunk that samples. It has a line for its last known token, and for each of its draft."""

    chunk: Chunk
    lines: range
    special: Sequence | None
    kept: list[SamplerOutput] = field(default_factory=list)

    @property
    def is_shaped(self) -> bool:
        return self.special is not None and bool(self.special.job.shapers)

    @property
    def goes_on(self) -> bool:
        count = len(self.kept)
        return count < len(self.lines) and self.kept[-1].token_ids == [self.chunk.token_ids[count]]


def verify(
    sampler: Sampler, plan: SchedulerOutput, forward: Forward
) -> tuple[Tensor, PendingSamples]:
    """Returns each line's row too. It waits for the device."""
    chains, rows, positions, special = list[_Chain](), [], [], {}
    for index, chunk in enumerate(plan.chunks):
        if chunk.samples:
            sequence, end = plan.special.get(index), chunk.position + len(chunk.token_ids)
            lines = range(len(rows), len(rows) + 1 + chunk.num_drafted)
            chains.append(chain := _Chain(chunk, lines, None))
            if sequence is not None and not sequence.has_ended:
                chain.special = sequence
                special |= dict.fromkeys(lines[:1] if chain.is_shaped else lines, sequence)
            rows += [chunk.row] * len(lines)
            positions += range(end - chunk.num_drafted, end + 1)
    where = [to_device(each, np.int32, forward.logits.device) for each in (rows, positions)]
    pending = sampler.sample(forward, where[0], where[1], plan.wants_log_probs, special)
    samples = pending.wait()
    for chain in chains:
        chain.kept.append(samples[chain.lines[0]])
        while not chain.is_shaped and chain.goes_on:
            chain.kept.append(samples[chain.lines[len(chain.kept)]])

    shaped = {chain.special: chain for chain in chains if chain.special and chain.goes_on}
    _follow_shapers(sampler, shaped, [*forward, *where], plan.wants_log_probs)
    results = [SamplerOutput.join(chain.kept) for chain in chains]
    return where[0], PendingSamples(pending.token_ids, lambda: results)


def _follow_shapers(
    sampler: Sampler, chains: dict[Sequence, _Chain], by_line: list[Tensor], wants_log_probs: bool
) -> None:
    """A line at a time, so that no penalty or grammar ever sees a token that is not kept."""
    lengths = {sequence: len(sequence.token_ids) for sequence in chains}
    try:
        while chains := {s: chain for s, chain in chains.items() if _takes_last(s, chain)}:
            lines = [chain.lines[len(chain.kept)] for chain in chains.values()]
            indices = to_device(lines, np.int64, by_line[0].device)
            logits, hidden_states, rows, positions = (each[indices] for each in by_line)
            forward, special = Forward(logits, hidden_states), dict(enumerate(chains))
            pending = sampler.sample(forward, rows, positions, wants_log_probs, special)
            for chain, sampled in zip(chains.values(), pending.wait(), strict=True):
                chain.kept.append(sampled)
    except Exception:  # the step is run again, and the shapers are ahead of it
        for sequence in lengths:
            sequence.shaping = None
        raise
    finally:
        for sequence, length in lengths.items():
            del sequence.token_ids[length:]  # the scheduler adds them for good


def _takes_last(sequence: Sequence, chain: _Chain) -> bool:
    """Add the last token that was kept. Returns whether the next line follows from it."""
    sequence.token_ids += chain.kept[-1].token_ids
    job = sequence.job
    has_ended = job.finish_reason(sequence.token_ids, sequence.num_output_tokens) or job.failure
    return chain.goes_on and not has_ended
