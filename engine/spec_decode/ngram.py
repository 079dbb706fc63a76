"""Drafting by lookup: what followed the longest earlier run of the sequence's last tokens."""

import itertools
import sys
from collections import defaultdict
from dataclasses import dataclass, field

from ..types.runner import RunnerSequence
from ..types.runner_output import Draft
from .drafter import AcceptanceRate, Drafter, outcomes

_LONGEST_MATCH = 32
_BEST_RATE = 0.95
_OWN_DECAY, _SHARED_DECAY = 0.95, 0.995


class _Rates(defaultdict[int, AcceptanceRate]):
    """By the number of bits in a match's length."""

    def __init__(self) -> None:
        super().__init__(AcceptanceRate)

    def after(self, match_len: int) -> AcceptanceRate:
        return self[min(match_len, _LONGEST_MATCH).bit_length()]


@dataclass(slots=True)
class _State:
    text: str = ""
    """A character for each token. Python searches that so fast that no index need be kept."""
    rates: _Rates = field(default_factory=_Rates)
    match_len: int = 0
    draft: list[int] = field(default_factory=list)


class NgramDrafter(Drafter):
    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._rates = _Rates()  # of all sequences, which is what a new one starts from

    def estimate_acceptance(self, sequence: RunnerSequence) -> float:
        return _BEST_RATE

    def propose(self, max_lengths: dict[RunnerSequence, int]) -> list[Draft]:
        return list(itertools.starmap(self._look_up, max_lengths.items()))

    def _look_up(self, sequence: RunnerSequence, length: int) -> Draft:
        state = sequence.drafter_state = sequence.drafter_state or _State()
        new = sequence.token_ids[len(state.text) :]
        # It learns even from drafts that no step verified, so it never has to explore.
        for index, is_accepted in enumerate(outcomes(state.draft, new)):
            for rates, decay in ((state.rates, _OWN_DECAY), (self._rates, _SHARED_DECAY)):
                (rate := rates.after(state.match_len + index)).decay(decay)
                rate.add(is_accepted)
        state.text += "".join(chr(token_id % sys.maxunicode) for token_id in new)

        end, state.match_len = longest_match(state.text)
        following = sequence.token_ids[end : end + length] if state.match_len else []
        # A match that is near the end has found a loop, and the draft goes round it.
        draft = itertools.islice(itertools.cycle(following), length)
        state.draft = list(itertools.takewhile(self._vocab_size.__gt__, draft))
        chances = [self._chance(state, state.match_len + i) for i in range(len(state.draft))]
        return Draft(state.draft, chances)

    def _chance(self, state: _State, match_len: int) -> float:
        usual = self._rates.after(match_len).estimate(match_len / (match_len + 3), weight=8)
        return state.rates.after(match_len).estimate(usual, weight=4)


def longest_match(text: str) -> tuple[int, int]:
    """The end and the length of the longest earlier copy of its end. Of equals, the latest."""
    end, length = len(text), 0
    while length < _LONGEST_MATCH and (start := text.rfind(text[-length - 1 :], 0, end - 1)) >= 0:
        length += 1
        end = start + length
        while length < min(end, _LONGEST_MATCH) and text[end - length - 1] == text[-length - 1]:
            length += 1
    return end, length
