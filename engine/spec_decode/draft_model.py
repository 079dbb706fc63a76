"""Drafting with a smaller model, whose KV is in cache groups of its own beside the target's.

That KV may lag. It is computed only when a draft is worth having, or another worker will pull it.
The model samples with the target's settings and noise, so where the two agree their tokens do.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from ..types.kv_connector import BlockTables
from ..types.scheduler_output import Chunk, NewRow, SchedulerOutput, StepRunner, TableUpdate
from ..types.sequence import Sequence
from .costs import StepCosts
from .drafter import AcceptanceRate, Ask, Draft, Drafter, outcomes

_USUAL_CHANCE = 0.7
# At each step. So a model that has done badly is tried again, but seldom.
_OWN_FADING, _SHARED_FADING = 0.98, 0.998


@dataclass(slots=True)
class _Notes:
    odds: AcceptanceRate = field(default_factory=AcceptanceRate)
    tables: BlockTables | None = None  # which are new at each admission
    num_sent_blocks: int = 0
    start: int = 0  # the position of the first guess
    guesses: list[int] = field(default_factory=list)


class _Run(NamedTuple):
    sequence: Sequence
    start: int
    token_ids: list[int]


class ModelDrafter(Drafter):
    def __init__(
        self, runner: StepRunner, costs: StepCosts, first_group: int, vocab_size: int, budget: int
    ) -> None:
        """The runner has the cache groups from `first_group` on, and takes `budget` tokens."""
        self._runner = runner
        self._costs = costs
        self._first_group = first_group
        self._vocab_size = vocab_size
        self._budget = budget
        self._odds = AcceptanceRate()

    def outlook(self, sequence: Sequence) -> float:
        odds = self._review(sequence).odds
        odds.fade(_OWN_FADING)
        self._odds.fade(_SHARED_FADING)
        return self._chance(odds)

    def token_s(self, num_sequences: int) -> float:
        return self._costs.plain_s(num_sequences)

    def catch_up_s(self, sequence: Sequence) -> float:
        self._review(sequence)
        num_lacking = max(1, len(sequence.token_ids) - sequence.num_drafter_computed)
        return self._costs.checking_s(num_lacking) - self._costs.checking_s(1)

    def catch_up(self, lengths: dict[Sequence, int]) -> None:
        runs = [
            _Run(s, s.num_drafter_computed, s.token_ids[s.num_drafter_computed : length])
            for s, length in lengths.items()
        ]
        self._compute(runs, samples=False)
        for sequence, start, token_ids in runs:
            sequence.num_drafter_computed = start + len(token_ids)

    def propose(self, asks: list[Ask]) -> list[Draft]:
        runs, guesses = [], {ask.sequence: list[int]() for ask in asks}
        for sequence, token_ids, _ in asks:
            self._review(sequence)
            start = min(sequence.num_drafter_computed, len(token_ids) - 1)
            runs.append(_Run(sequence, start, token_ids[start:]))
        lengths = {ask.sequence: ask.length for ask in asks}
        while runs:
            for run, token_id in zip(runs, self._compute(runs, samples=True), strict=True):
                guesses[run.sequence].append(token_id)
            runs = [
                _Run(sequence, start + len(token_ids), guesses[sequence][-1:])
                for sequence, start, token_ids in runs
                if len(guesses[sequence]) < lengths[sequence]
            ]
        for sequence, token_ids, _ in asks:
            sequence.notes.start = sequence.num_drafter_computed = len(token_ids)
            sequence.notes.guesses = guesses[sequence]
        return [Draft(own, [self._chance(s.notes.odds)] * len(own)) for s, own in guesses.items()]

    def _chance(self, odds: AcceptanceRate) -> float:
        return odds.chance(prior=self._odds.chance(_USUAL_CHANCE, weight=16), weight=8)

    def _review(self, sequence: Sequence) -> _Notes:
        """Learn from its last guesses, and keep the KV of those that were right."""
        notes = sequence.notes = sequence.notes or _Notes()
        guesses, notes.guesses = notes.guesses, []
        found = outcomes(guesses, sequence.token_ids[notes.start : notes.start + len(guesses)])
        for is_right in found:
            notes.odds.note(is_right)
            self._odds.note(is_right)
        if guesses and notes.tables is sequence.block_tables:  # the last guess was never an input
            sequence.num_drafter_computed = notes.start + min(sum(found), len(guesses) - 1)
        return notes

    def _compute(self, runs: list[_Run], samples: bool) -> list[int]:
        """In as many steps as the budget calls for. With `samples`, the token after each run."""
        plans = [SchedulerOutput()]
        for sequence, start, token_ids in runs:
            end = start + len(token_ids)
            while token_ids:
                if plans[-1].num_tokens == self._budget:
                    plans.append(SchedulerOutput())
                count = min(len(token_ids), self._budget - plans[-1].num_tokens)
                is_last = samples and start + count == end
                self._add_chunk(plans[-1], _Run(sequence, start, token_ids[:count]), is_last)
                start, token_ids = start + count, token_ids[count:]
        runner = self._runner
        steps = (runner.sample(plan, runner.forward(plan)).wait() for plan in plans if plan.chunks)
        return [sampled.token_ids[0] for step in steps for sampled in step]

    def _add_chunk(self, plan: SchedulerOutput, run: _Run, samples: bool) -> None:
        sequence, start, token_ids = run
        job, row, notes = sequence.job, sequence.row, self._review(sequence)
        assert row is not None
        if notes.tables is not sequence.block_tables:
            notes.tables, notes.num_sent_blocks = sequence.block_tables, 0
            plan.new_rows.append(NewRow(row, job.sampling, sequence.index))
        if (first := notes.num_sent_blocks) < sequence.num_blocks:
            for group, table in enumerate(sequence.block_tables[self._first_group :]):
                plan.table_updates.append(TableUpdate(group, row, first, table[first:]))
            notes.num_sent_blocks = sequence.num_blocks
        if job.position_ids:
            plan.position_ids[len(plan.chunks)] = job.position_ids_of(start, start + len(token_ids))
        known = [each if each < self._vocab_size else 0 for each in token_ids]  # but virtual ones
        plan.chunks.append(Chunk(row, start, known, samples))
        plan.num_tokens += len(known)
