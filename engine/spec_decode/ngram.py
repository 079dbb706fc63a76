"""Drafting by lookup: what followed the longest earlier run of the sequence's last tokens."""

import itertools
import sys
from dataclasses import dataclass, field

from ..types.sequence import Sequence
from .drafter import AcceptanceRate, Ask, Draft, Drafter, outcomes

_LONGEST_MATCH = 32
_BEST_CHANCE = 0.95
_FADING = 0.95


@dataclass(slots=True)
class _Notes:
    text: str = ""
    """A character for each token. Python searches that so fast that no index need be kept."""
    odds: dict[int, AcceptanceRate] = field(default_factory=dict)  # by the bits in a match's length
    match_len: int = 0
    guesses: list[int] = field(default_factory=list)

    def odds_after(self, match_len: int) -> AcceptanceRate:
        return self.odds.setdefault(min(match_len, _LONGEST_MATCH).bit_length(), AcceptanceRate())

    def chance_after(self, match_len: int) -> float:
        return self.odds_after(match_len).chance(prior=match_len / (match_len + 3), weight=4)


class NgramDrafter(Drafter):
    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size

    def outlook(self, sequence: Sequence) -> float:
        return _BEST_CHANCE

    def propose(self, asks: list[Ask]) -> list[Draft]:
        return list(map(self._look_up, asks))

    def _look_up(self, ask: Ask) -> Draft:
        sequence, token_ids, length = ask
        notes = sequence.notes = sequence.notes or _Notes()
        new = token_ids[len(notes.text) :]
        # It learns even from guesses that no step checked, so it never has to try its luck.
        for index, is_right in enumerate(outcomes(notes.guesses, new)):
            (odds := notes.odds_after(notes.match_len + index)).fade(_FADING)
            odds.note(is_right)
        notes.text += "".join(chr(token_id % sys.maxunicode) for token_id in new)

        end, notes.match_len = longest_match(notes.text)
        following = token_ids[end : end + length] if notes.match_len else []
        # A match that is near the end has found a loop, and the guess goes round it.
        guesses = itertools.islice(itertools.cycle(following), length)
        notes.guesses = list(itertools.takewhile(self._vocab_size.__gt__, guesses))
        chances = [notes.chance_after(notes.match_len + i) for i in range(len(notes.guesses))]
        return Draft(notes.guesses, chances)


def longest_match(text: str) -> tuple[int, int]:
    """The end and the length of the longest earlier copy of its end. Of equals, the latest."""
    end, length = len(text), 0
    while length < _LONGEST_MATCH and (start := text.rfind(text[-length - 1 :], 0, end - 1)) >= 0:
        length += 1
        end = start + length
        while length < min(end, _LONGEST_MATCH) and text[end - length - 1] == text[-length - 1]:
            length += 1
    return end, length
