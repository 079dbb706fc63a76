"""The interface of anything that drafts tokens. A bad draft costs time, and changes no output."""

import math
from dataclasses import dataclass, field

from ..types.runner import RunnerSequence
from ..types.runner_output import Draft
from ..types.scheduler_output import SchedulerOutput, TableUpdate


class Drafter:
    """It runs in the runner, between two steps. A sequence's `drafter_state` is its own."""

    has_kv = False
    """Whether it stores KV of its own, for which the scheduler then reserves lookahead slots."""
    shares_kv = False
    """Whether it reads and writes the model's KV. It then gets lookahead slots too."""
    stops_early = False
    """Whether it ends a draft by itself once more tokens are unlikely to be accepted."""

    def propose(self, max_lengths: dict[RunnerSequence, int]) -> list[Draft]:
        """A draft for each sequence. The target has yet to compute a sequence's last token."""
        raise NotImplementedError

    def estimate_acceptance(self, sequence: RunnerSequence) -> float:
        """The chance of each token that it would draft, from 0 to under 1. Asked once a step."""
        raise NotImplementedError

    def token_s(self, num_sequences: int) -> float:
        """What it takes to draft one more token for each."""
        return 0.0

    def longest_step_s(self, plain_s: float) -> float:
        """How long its drafts may make a step, if one of a single token takes `plain_s`."""
        return math.inf

    def follow(self, step: SchedulerOutput) -> None:
        """Take note of the step's new rows and blocks."""

    def catch_up_s(self, sequence: RunnerSequence) -> float:
        """What it takes to make up for the steps in which it was not asked."""
        return 0.0

    def catch_up(self, lengths: dict[RunnerSequence, int]) -> None:
        """Store its own KV of so many tokens of each, for another worker to pull."""


@dataclass(slots=True)
class AcceptanceRate:
    """How often draft tokens of one kind have been accepted lately."""

    num_accepted: float = 0.0
    num_tried: float = 0.0

    def estimate(self, prior: float, weight: float) -> float:
        return (self.num_accepted + weight * prior) / (self.num_tried + weight)

    def add(self, is_accepted: bool) -> None:
        self.num_accepted += is_accepted
        self.num_tried += 1

    def decay(self, factor: float) -> None:
        self.num_accepted *= factor
        self.num_tried *= factor


@dataclass(slots=True)
class DraftRow:
    """What a drafter that runs a model keeps of a row: its room for KV, and its last draft."""

    num_slots: dict[int, int] = field(default_factory=dict)  # by cache group
    draft_start: int = 0
    draft: list[int] = field(default_factory=list)

    def take_blocks(self, update: TableUpdate, tokens_per_block: int) -> None:
        num_blocks = update.first_index + len(update.block_ids)
        self.num_slots[update.group] = num_blocks * tokens_per_block

    def room(self, sequence: RunnerSequence) -> int:
        """The longest draft that its blocks allow. The last token is never an input."""
        return min(self.num_slots.values()) - len(sequence.token_ids) + 1

    def take_outcomes(self, sequence: RunnerSequence) -> list[bool]:
        """The `outcomes` of its last draft, which it then forgets."""
        draft, start, self.draft = self.draft, self.draft_start, []
        return outcomes(draft, sequence.token_ids[start : start + len(draft)])


def outcomes(draft: list[int], token_ids: list[int]) -> list[bool]:
    """Whether each draft token was the real one, as far as the first that was not."""
    found = []
    for drafted, token_id in zip(draft, token_ids, strict=False):
        found.append(drafted == token_id)
        if not found[-1]:
            break
    return found
