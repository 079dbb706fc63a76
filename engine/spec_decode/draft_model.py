"""Drafting with a smaller model, whose KV is in cache groups of its own beside the target's.

That KV may lag. It is computed only when a draft is worth having, or another worker will pull it.
The model samples with the target's settings and noise, so where the two agree their tokens do.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from ..types.runner import Runner, RunnerSequence
from ..types.runner_output import Draft
from ..types.scheduler_output import Chunk, NewRow, SchedulerOutput, TableUpdate
from .costs import StepCosts
from .drafter import AcceptanceRate, Drafter, DraftRow

_USUAL_RATE = 0.7
# At each step. So a model that has done badly is tried again, but seldom.
_OWN_DECAY, _SHARED_DECAY = 0.98, 0.998


@dataclass(slots=True)
class _Row(DraftRow):
    """With what the draft model's runner has yet to be told of it."""

    new_rows: list[NewRow] = field(default_factory=list)
    table_updates: list[TableUpdate] = field(default_factory=list)


class _Run(NamedTuple):
    sequence: RunnerSequence
    start: int
    token_ids: list[int]


class ModelDrafter(Drafter):
    has_kv = True

    def __init__(
        self,
        runner: Runner,
        costs: StepCosts,
        block_sizes: dict[int, int],
        vocab_size: int,
        budget: int,
    ) -> None:
        """`block_sizes` are those of its runner's cache groups, by their indices among all."""
        self._runner = runner
        self._costs = costs
        self._block_sizes = block_sizes
        self._vocab_size = vocab_size
        self._budget = budget  # of tokens in a step
        self._rows: dict[int, _Row] = {}
        self._rate = AcceptanceRate()

    def follow(self, step: SchedulerOutput) -> None:
        self._rows |= {new.row: _Row(new_rows=[new]) for new in step.new_rows}
        for update in step.table_updates:
            if size := self._block_sizes.get(update.group):
                row, group = self._rows[update.row], update.group - min(self._block_sizes)
                row.table_updates.append(update._replace(group=group))
                row.take_blocks(update, size)

    def estimate_acceptance(self, sequence: RunnerSequence) -> float:
        (rate := self._review(sequence)).decay(_OWN_DECAY)
        self._rate.decay(_SHARED_DECAY)
        return self._chance(rate)

    def token_s(self, num_sequences: int) -> float:
        return self._costs.plain_s(num_sequences)

    def catch_up_s(self, sequence: RunnerSequence) -> float:
        self._review(sequence)
        num_lacking = max(1, len(sequence.token_ids) - sequence.num_draft_computed)
        return self._costs.verifying_s(num_lacking) - self._costs.verifying_s(1)

    def catch_up(self, lengths: dict[RunnerSequence, int]) -> None:
        runs = [
            _Run(s, s.num_draft_computed, s.token_ids[s.num_draft_computed : length])
            for s, length in lengths.items()
        ]
        self._compute(runs, samples=False)
        for sequence, start, token_ids in runs:
            sequence.num_draft_computed = start + len(token_ids)

    def propose(self, max_lengths: dict[RunnerSequence, int]) -> list[Draft]:
        runs, lengths, drafts = [], {}, {sequence: list[int]() for sequence in max_lengths}
        for sequence, max_length in max_lengths.items():
            self._review(sequence)
            if (room := self._rows[sequence.row].room(sequence)) > 0:
                lengths[sequence] = min(max_length, room)
                start = min(sequence.num_draft_computed, len(sequence.token_ids) - 1)
                runs.append(_Run(sequence, start, sequence.token_ids[start:]))
        while runs:
            for run, token_id in zip(runs, self._compute(runs, samples=True), strict=True):
                drafts[run.sequence].append(token_id)
            runs = [
                _Run(sequence, start + len(token_ids), drafts[sequence][-1:])
                for sequence, start, token_ids in runs
                if len(drafts[sequence]) < lengths[sequence]
            ]
        for sequence in lengths:
            row = self._rows[sequence.row]
            row.draft_start = sequence.num_draft_computed = len(sequence.token_ids)
            row.draft = drafts[sequence]
        return [Draft(own, [self._chance(s.drafter_state)] * len(own)) for s, own in drafts.items()]

    def _chance(self, rate: AcceptanceRate) -> float:
        return rate.estimate(prior=self._rate.estimate(_USUAL_RATE, weight=16), weight=8)

    def _review(self, sequence: RunnerSequence) -> AcceptanceRate:
        """Learn from its last draft, and keep the KV of the tokens that were right."""
        rate = sequence.drafter_state = sequence.drafter_state or AcceptanceRate()
        row = self._rows[sequence.row]
        length, found = len(row.draft), row.take_outcomes(sequence)
        for is_accepted in found:
            rate.add(is_accepted)
            self._rate.add(is_accepted)
        if length:  # its last token was never an input
            sequence.num_draft_computed = row.draft_start + min(sum(found), length - 1)
        return rate

    def _compute(self, runs: list[_Run], samples: bool) -> list[int]:
        """In as many steps as the budget calls for. With `samples`, the token after each run."""
        steps = [SchedulerOutput()]
        for sequence, start, token_ids in runs:
            end = start + len(token_ids)
            while token_ids:
                if steps[-1].num_tokens == self._budget:
                    steps.append(SchedulerOutput())
                count = min(len(token_ids), self._budget - steps[-1].num_tokens)
                is_last = samples and start + count == end
                self._add_chunk(steps[-1], _Run(sequence, start, token_ids[:count]), is_last)
                start, token_ids = start + count, token_ids[count:]
        runner = self._runner
        outputs = (runner.sample(step, runner.forward(step))() for step in steps if step.chunks)
        return [sampled.token_ids[0] for output in outputs for sampled in output.samples]

    def _add_chunk(self, step: SchedulerOutput, run: _Run, samples: bool) -> None:
        sequence, start, token_ids = run
        row = self._rows[sequence.row]
        step.new_rows += row.new_rows
        step.table_updates += row.table_updates
        row.new_rows, row.table_updates = [], []
        known = [each if each < self._vocab_size else 0 for each in token_ids]  # but virtual ones
        step.chunks.append(chunk := Chunk(sequence.row, start, known, samples))
        step.num_tokens += len(known)
        sequence.request.add_inputs_to(chunk)
