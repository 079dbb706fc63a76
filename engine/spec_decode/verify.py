"""Sampling a step that has drafts.

A draft token is kept only if it is the one that the line before it gives. The noise depends on
nothing but the position, so the tokens are those that a step for each would have given.
"""

from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from ...kernels.streams import to_device
from ..sampling.sampler import PendingSamples, Sampler
from ..types.runner import Forward, RunnerSequence
from ..types.sampler_output import SamplerOutput
from ..types.scheduler_output import Chunk


@dataclass
class _Chain:
    """A chunk that samples. It has a line for its last known token, and for each of its draft."""

    chunk: Chunk
    lines: range
    special: RunnerSequence | None
    kept: list[SamplerOutput] = field(default_factory=list)

    @property
    def has_processors(self) -> bool:
        return self.special is not None and bool(self.special.request.logits_processors)

    @property
    def goes_on(self) -> bool:
        count = len(self.kept)
        return count < len(self.lines) and self.kept[-1].token_ids == [self.chunk.token_ids[count]]


def verify(
    sampler: Sampler,
    chunks: list[Chunk],
    special: dict[int, RunnerSequence],
    forward: Forward,
    wants_log_probs: bool,
) -> tuple[Tensor, PendingSamples]:
    """`special` is by chunk. Returns each line's row too. It waits for the device."""
    chains, rows, positions, by_line = list[_Chain](), [], [], {}
    for index, chunk in enumerate(chunks):
        lines = range(len(rows), len(rows) + 1 + chunk.num_drafted)
        chains.append(chain := _Chain(chunk, lines, special.get(index)))
        if chain.special is not None:
            by_line |= dict.fromkeys(lines[:1] if chain.has_processors else lines, chain.special)
        rows += [chunk.row] * len(lines)
        end = chunk.position + len(chunk.token_ids)
        positions += range(end - chunk.num_drafted, end + 1)

    where = [to_device(each, np.int32, forward.logits.device) for each in (rows, positions)]
    pending = sampler.sample(forward, where[0], where[1], wants_log_probs, by_line)
    samples = pending.wait()
    for chain in chains:
        chain.kept.append(samples[chain.lines[0]])
        while not chain.has_processors and chain.goes_on:
            chain.kept.append(samples[chain.lines[len(chain.kept)]])

    processed = {chain.special: chain for chain in chains if chain.special and chain.goes_on}
    _verify_in_turn(sampler, processed, [*forward, *where], wants_log_probs)
    results = [SamplerOutput.join(chain.kept) for chain in chains]
    return where[0], PendingSamples(pending.token_ids, lambda: results)


def _verify_in_turn(
    sampler: Sampler,
    chains: dict[RunnerSequence, _Chain],
    by_line: list[Tensor],
    wants_log_probs: bool,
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
    except Exception:  # the step is run again, and the processors are ahead of it
        for sequence in lengths:
            sequence.processors = None
        raise
    finally:
        for sequence, length in lengths.items():
            del sequence.token_ids[length:]  # they are added for good once the step has ended
            sequence.has_ended = False


def _takes_last(sequence: RunnerSequence, chain: _Chain) -> bool:
    """Add the last token that was kept. Returns whether the next line follows from it."""
    sequence.append(chain.kept[-1].token_ids)
    return chain.goes_on and not (sequence.has_ended or sequence.owner.failure)
