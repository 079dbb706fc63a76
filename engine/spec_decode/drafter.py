"""The seam for anything that guesses tokens. A wrong guess costs time, and changes no output."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from ..types.sequence import Sequence

if TYPE_CHECKING:
    from torch import Tensor


class Ask(NamedTuple):
    sequence: Sequence
    """It has a row, and blocks for a draft of this length. Its `notes` are the drafter's."""
    token_ids: list[int]  # all so far, of which the target has yet to compute the last
    length: int  # at most


class Draft(NamedTuple):
    """A chain of tokens."""

    token_ids: list[int]
    chances: list[float]  # that each is right, if those before it are


class Drafter:
    wants_hidden_states = False

    def propose(self, asks: list[Ask]) -> list[Draft]:
        raise NotImplementedError

    def outlook(self, sequence: Sequence) -> float:
        """The chance of each token that it would draft, from 0 to under 1. Asked once a step."""
        raise NotImplementedError

    def token_s(self, num_sequences: int) -> float:
        """What it takes to draft one more token for each."""
        return 0.0

    def catch_up_s(self, sequence: Sequence) -> float:
        """What it takes to make up for the steps in which it was not asked."""
        return 0.0

    def catch_up(self, lengths: dict[Sequence, int]) -> None:
        """Store its own KV of so many tokens of each, for another worker to pull."""

    def take_hidden_states(self, sequence: Sequence, positions: range, states: "Tensor") -> None:
        """With `wants_hidden_states`: the target's final ones, of each chunk that it computes.

        They are good only during the call. A position comes again if its draft token was wrong,
        and never if its KV came from a cache or a pull.
        """


@dataclass(slots=True)
class AcceptanceRate:
    """How often guesses of one kind have been right lately."""

    num_right: float = 0.0
    num_tried: float = 0.0

    def chance(self, prior: float, weight: float) -> float:
        return (self.num_right + weight * prior) / (self.num_tried + weight)

    def note(self, is_right: bool) -> None:
        self.num_right += is_right
        self.num_tried += 1

    def fade(self, factor: float) -> None:
        self.num_right *= factor
        self.num_tried *= factor


def outcomes(guesses: list[int], token_ids: list[int]) -> list[bool]:
    """Whether each guess was the token, as far as the first that was not."""
    found = []
    for guess, token_id in zip(guesses, token_ids, strict=False):
        found.append(guess == token_id)
        if not found[-1]:
            break
    return found
