"""The model drafts for itself, from a copy of its weights with fewer bits.

The copy reads the model's own KV, so it never has to catch up. What it writes for a draft is
overwritten by the step that verifies it, and its recurrent states go to scratch blocks. Both sample
with the same noise, so the copy is wrong only where two tokens were nearly tied, and a draft ends
after such a token.
"""

import bisect
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ..types.runner import RunnerSequence
from ..types.runner_output import Draft
from ..types.scheduler_output import Chunk, ChunkStates, SchedulerOutput
from .core_share import CoreShare
from .drafter import AcceptanceRate, Drafter, DraftRow

DraftStep = Callable[[list[Chunk]], list[tuple[int, float]]]
"""Runs the copy. Gives each chunk's next token, and the margin by which its logit won."""

_MARGINS = (0.03, 0.06, 0.12, 0.25, 0.5, 1, 2)  # acceptance is counted for each range between them
_USUAL_RATES = (0.5, 0.5, 0.55, 0.65, 0.85, 0.95, 0.98, 0.995)
_USUAL_RATE = 0.9
LONGEST_STEP = 3.3  # plain ones, so that a stream stays even
_MOST_TOKENS = 5.5  # or as long as drafting so many for one sequence, since more gain little
_LEAST_CHANCE = 0.75  # that the drafts so far are right, for one more token to be worth its time
_OWN_DECAY, _SHARED_DECAY = 0.98, 0.998


@dataclass(slots=True)
class _Row(DraftRow):
    lora_slot: int | None = None
    states: ChunkStates | None = None  # of its last chunk
    scratch: int = 0  # the block for the states of this draft
    ranges: list[int] = field(default_factory=list)  # of the draft's margins
    luck: AcceptanceRate = field(default_factory=AcceptanceRate)
    """Accepted over expected. It is low under a grammar or penalties, which the copy ignores."""

    @property
    def factor(self) -> float:
        return min(1.0, self.luck.estimate(prior=1, weight=8))


class SelfDrafter(Drafter):
    shares_kv = True
    stops_early = True

    def __init__(
        self,
        run: DraftStep,
        token_s: Callable[[int], float],
        block_sizes: Sequence[int],
        cores: CoreShare | None = None,
        scratch_states: Sequence[int] = (),
    ) -> None:
        """With recurrent layers, it drafts for as many sequences as it has `scratch_states`."""
        self._scratch_states = scratch_states
        self._cores = cores or CoreShare()
        self._run = run
        self._token_s = token_s
        self._block_sizes = block_sizes
        self._rows: dict[int, _Row] = {}
        self._rate = AcceptanceRate()
        self._rates = [AcceptanceRate() for _ in _USUAL_RATES]

    def follow(self, step: SchedulerOutput) -> None:
        self._rows |= {new.row: _Row() for new in step.new_rows}
        self._cores.observe()
        for update in step.table_updates:
            self._rows[update.row].take_blocks(update, self._block_sizes[update.group])
        for chunk in step.chunks:
            if chunk.lora_slot is not None or chunk.states:
                row = self._rows[chunk.row]
                row.lora_slot, row.states = chunk.lora_slot, chunk.states

    def estimate_acceptance(self, sequence: RunnerSequence) -> float:
        row = self._review(sequence)
        row.luck.decay(_OWN_DECAY)
        self._rate.decay(_SHARED_DECAY)
        return self._rate.estimate(_USUAL_RATE, weight=32) * row.factor

    def token_s(self, num_sequences: int) -> float:
        return self._token_s(num_sequences)

    def longest_step_s(self, plain_s: float) -> float:
        """Drafts give way while the owners of borrowed cores need them, or have lately.

        They give way steeply: a step is slower then, and the owners' hand-offs wait for its end.
        """
        share = min(self._cores.now(), self._cores.lately)
        return share**3 * min(LONGEST_STEP * plain_s, plain_s + _MOST_TOKENS * self._token_s(1))

    def propose(self, max_lengths: dict[RunnerSequence, int]) -> list[Draft]:
        drafts, lengths = {sequence: Draft([], []) for sequence in max_lengths}, {}
        scratch = list(self._scratch_states)
        for sequence, max_length in max_lengths.items():
            row, length = self._review(sequence), len(sequence.token_ids)
            row.draft_start, row.draft, row.ranges = length, drafts[sequence].token_ids, []
            lengths[sequence] = min(max_length, row.room(sequence))
            if row.states and scratch:
                row.scratch = scratch.pop()
            elif row.states:
                lengths[sequence] = 0
        share = self._cores.now()
        while going := [s for s, draft in drafts.items() if len(draft.token_ids) < lengths[s]]:
            chance = statistics.fmean(math.prod(drafts[s].chances) for s in going)
            if chance < _LEAST_CHANCE or self._cores.now() < share:
                break
            found = self._run([self._next_chunk(sequence) for sequence in going])
            for sequence, (token_id, margin) in zip(going, found, strict=True):
                row = self._rows[sequence.row]
                row.draft.append(token_id)
                row.ranges.append(index := bisect.bisect(_MARGINS, margin))
                drafts[sequence].chances.append(self._chance(index) * row.factor)
        return list(drafts.values())

    def _next_chunk(self, sequence: RunnerSequence) -> Chunk:
        row = self._rows[sequence.row]
        position = row.draft_start - 1 + len(row.draft)
        token_ids = row.draft[-1:] or sequence.token_ids[-1:]
        chunk = Chunk(sequence.row, position, token_ids, True, lora_slot=row.lora_slot)
        if row.states:
            source = row.scratch if row.draft else row.states.destinations[position]
            chunk.states = ChunkStates(source, {position + 1: row.scratch})
        sequence.request.add_inputs_to(chunk)
        return chunk

    def _chance(self, margin_range: int) -> float:
        return self._rates[margin_range].estimate(_USUAL_RATES[margin_range], weight=16)

    def _review(self, sequence: RunnerSequence) -> _Row:
        """Learn from its last draft."""
        row = self._rows[sequence.row]
        for is_accepted, index in zip(row.take_outcomes(sequence), row.ranges, strict=False):
            row.luck.num_accepted += is_accepted
            row.luck.num_tried += self._chance(index)
            if not sequence.request.logits_processors:
                self._rates[index].decay(_SHARED_DECAY)
                self._rates[index].add(is_accepted)
                self._rate.add(is_accepted)
        return row
