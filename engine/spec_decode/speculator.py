"""Running the drafters after a step, for the drafts that the next step verifies."""

import contextlib
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...core.utils.errors import SetupError
from ..types.heartbeat import Heartbeat
from ..types.runner import RunnerSequence
from ..types.runner_output import Draft, RowOutput, RunnerOutput
from ..types.scheduler_output import MAX_STEP_DRAFT_TOKENS, SchedulerOutput
from .drafter import Drafter
from .lengths import FixedLengths

logger = logging.getLogger(__name__)

_GOOD_ENOUGH = 0.6  # the chance of a draft's first two tokens at which no other drafter is asked


@dataclass(frozen=True)
class Speculator:
    drafters: Sequence[Drafter]  # the cheapest first
    lengths: FixedLengths
    max_draft_len: int
    heartbeat: Heartbeat

    @property
    def drafts_for_hand_offs(self) -> bool:
        """A drafter on the model's KV does as well afterwards, and then no first token waits."""
        return not any(drafter.shares_kv for drafter in self.drafters)

    def follow(self, step: SchedulerOutput) -> None:
        for drafter in self.drafters:
            drafter.follow(step)

    def prepare_hand_offs(
        self, step: SchedulerOutput, by_row: dict[int, RunnerSequence], output: RunnerOutput
    ) -> None:
        """Store the drafter's KV, which is pulled with the prompt's, and add the first drafts."""
        leaving, ends, drafter = [], {}, self.drafters[0]
        for chunk in step.chunks if self.drafts_for_hand_offs else ():
            if (sequence := by_row.get(chunk.row)) is None or sequence.owner.failure:
                continue
            if (request := sequence.request).connector.hands_off and request.max_tokens > 1:
                ends[sequence] = chunk.position + len(chunk.token_ids)
                if chunk.samples and _goes_on(sequence) and not request.has_many_sequences:
                    leaving.append(sequence)
        if not ends:
            return
        with self._drafting(by_row, output):
            drafter.catch_up(ends)
            if leaving:  # as if they were to be verified alone, and at least one token each
                _, length = self.lengths.choose(drafter, leaving, len(leaving), self.max_draft_len)
                self._propose(drafter, leaving, length or 1, output)

    def draft(self, step: SchedulerOutput, by_row: dict[int, RunnerSequence]) -> RunnerOutput:
        """Drafts for those of these sequences that the step has sampled for."""
        decoding, num_tokens = [], 0  # that the next step is likely to have without drafts
        for chunk in step.chunks:
            sequence = by_row.get(chunk.row)
            num_tokens += int(sequence is not None) if chunk.samples else len(chunk.token_ids)
            if chunk.samples and sequence and not sequence.is_parent and _goes_on(sequence):
                decoding.append(sequence)
        num_spare = max(0, min(step.stats.max_num_tokens - num_tokens, MAX_STEP_DRAFT_TOKENS))
        output = RunnerOutput([], {sequence.row: RowOutput() for sequence in decoding})
        if not (decoding := decoding[:num_spare]):
            return output
        most = min(self.max_draft_len, num_spare // len(decoding))
        output.drafting_s = self.lengths.attention_s(decoding)
        with self._drafting(by_row, output):
            for drafter in self.drafters:
                if decoding:
                    chosen = self.lengths.choose(drafter, decoding, num_tokens, most)
                    self._propose(drafter, *chosen, output)
                decoding = [s for s in decoding if not _is_good(output.rows[s.row].draft)]
        return output

    @contextlib.contextmanager
    def _drafting(self, by_row: dict[int, RunnerSequence], output: RunnerOutput) -> Iterator[None]:
        """A drafter that fails takes no request with it."""
        self.heartbeat.is_in_model = True
        try:
            yield
        except SetupError:  # a rank is lost
            raise
        except Exception as error:
            kind = type(error).__name__
            logger.warning("Drafting failed with %s, so a step has no drafts.", kind)
        finally:
            self.heartbeat.is_in_model = False
        for row, own in output.rows.items():
            own.num_draft_computed = by_row[row].num_draft_computed

    def _propose(
        self, drafter: Drafter, sequences: list[RunnerSequence], length: int, output: RunnerOutput
    ) -> None:
        if sequences and length:
            drafts = drafter.propose({s: min(length, _room(s)) for s in sequences})
            longest = max(len(draft.token_ids) for draft in drafts)
            output.drafting_s += longest * drafter.token_s(len(sequences))
            for sequence, draft in zip(sequences, drafts, strict=True):
                if draft.token_ids:
                    output.rows[sequence.row].draft = draft


def _room(sequence: RunnerSequence) -> int:
    """The longest draft that its output has room for."""
    return sequence.request.max_tokens - 1 - sequence.num_output_tokens


def _goes_on(sequence: RunnerSequence) -> bool:
    return _room(sequence) > 0 and not (sequence.has_ended or sequence.owner.failure)


def _is_good(draft: Draft | None) -> bool:
    return draft is not None and math.prod(draft.chances[:2]) >= _GOOD_ENOUGH
