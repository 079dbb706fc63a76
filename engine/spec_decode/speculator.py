"""Running the drafter after a step has sampled, for the drafts that the next step verifies."""

import logging
from dataclasses import dataclass

from ...core.utils.errors import SetupError
from ..types.heartbeat import Heartbeat
from ..types.runner import RunnerSequence
from ..types.runner_output import RunnerOutput
from ..types.scheduler_output import MAX_STEP_DRAFT_TOKENS, SchedulerOutput
from .drafter import Drafter
from .lengths import FixedLengths

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Speculator:
    drafter: Drafter
    lengths: FixedLengths
    max_draft_len: int
    heartbeat: Heartbeat

    def draft(
        self, step: SchedulerOutput, by_row: dict[int, RunnerSequence], output: RunnerOutput
    ) -> None:
        """Add drafts to the output. A drafter that fails takes no request with it."""
        self.heartbeat.is_in_model = True
        try:
            self._draft(step, by_row, output)
        except SetupError:  # a rank is lost
            raise
        except Exception as error:
            kind = type(error).__name__
            logger.warning("Drafting failed with %s, so a step has no drafts.", kind)
        finally:
            self.heartbeat.is_in_model = False
        for row, own in output.rows.items():
            own.num_draft_computed = by_row[row].num_draft_computed

    def _draft(
        self, step: SchedulerOutput, by_row: dict[int, RunnerSequence], output: RunnerOutput
    ) -> None:
        decoding, leaving, ends = [], [], {}
        num_tokens = 0  # that the next step is likely to have without drafts
        for chunk in step.chunks:
            num_tokens += 1 if chunk.samples else len(chunk.token_ids)
            if (sequence := by_row.get(chunk.row)) is None or sequence.owner.failure:
                continue
            request = sequence.request
            goes_on = chunk.samples and _room(sequence) > 0 and not sequence.has_ended
            if request.connector.hands_off and request.max_tokens > 1:
                ends[sequence] = chunk.position + len(chunk.token_ids)
                leaving += [sequence] if goes_on and not request.has_many_sequences else []
            elif goes_on and not sequence.is_parent:
                decoding.append(sequence)

        if ends:  # the drafter's KV is pulled with the prompt's
            self.drafter.catch_up(ends)
        if leaving:  # as if they were to be verified alone, and at least one token each
            _, length = self.lengths.choose(self.drafter, leaving, len(leaving), self.max_draft_len)
            self._propose(leaving, length or 1, output)
        num_spare = max(0, min(step.stats.max_num_tokens - num_tokens, MAX_STEP_DRAFT_TOKENS))
        if decoding := decoding[:num_spare]:
            most = min(self.max_draft_len, num_spare // len(decoding))
            self._propose(*self.lengths.choose(self.drafter, decoding, num_tokens, most), output)

    def _propose(self, sequences: list[RunnerSequence], length: int, output: RunnerOutput) -> None:
        if sequences and length:
            drafts = self.drafter.propose({s: min(length, _room(s)) for s in sequences})
            output.drafting_s = length * self.drafter.token_s(len(sequences))
            for sequence, draft in zip(sequences, drafts, strict=True):
                output.rows[sequence.row].draft = draft if draft.token_ids else None


def _room(sequence: RunnerSequence) -> int:
    """The longest draft that its output has room for."""
    return sequence.request.max_tokens - 1 - sequence.num_output_tokens
