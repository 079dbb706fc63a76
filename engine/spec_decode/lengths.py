"""How long drafts should be, for a step to give the most tokens a second.

A step that waits for memory verifies drafts almost free. One that is full of arithmetic pays for
each, so large batches and long prompts get none.
"""

import itertools
import operator
import statistics

from ..types.runner import RunnerSequence
from ..types.runner_output import Draft
from .costs import StepCosts
from .drafter import Drafter

_DISCOUNT = 0.9  # on every gain, since the costs leave out the drafts' own attention
_NEARLY_BEST = 0.9  # a drafter that stops early may go as far as keeps this much of the best rate
_LEAST_CHANCE = 0.15  # for a token to be verified, since noisy timings can make it seem free
_HORIZON = 128  # tokens, within which catching up must pay
_MOST_FOR_CATCHING_UP = 0.1  # of each of their steps


class FixedLengths:
    def choose(
        self, drafter: Drafter, sequences: list[RunnerSequence], num_tokens: int, most: int
    ) -> tuple[list[RunnerSequence], int]:
        """Which to draft for and how far, in a step that has `num_tokens` without their drafts."""
        return sequences, most

    def trim(self, drafts: list[Draft], num_tokens: int, spent_s: float) -> list[list[int]]:
        """What is worth verifying of each, now that drafting has taken `spent_s`."""
        return [draft.token_ids for draft in drafts]

    def attention_s(self, sequences: list[RunnerSequence]) -> float:
        """What reading their KV adds to a step."""
        return 0.0


class AdaptiveLengths(FixedLengths):
    def __init__(self, costs: StepCosts) -> None:
        self._costs = costs

    def attention_s(self, sequences: list[RunnerSequence]) -> float:
        return sum(self._costs.length_s(len(sequence.token_ids)) for sequence in sequences)

    def choose(
        self, drafter: Drafter, sequences: list[RunnerSequence], num_tokens: int, most: int
    ) -> tuple[list[RunnerSequence], int]:
        plain_s = self._costs.plain_s(num_tokens)
        share_s = _MOST_FOR_CATCHING_UP * plain_s / len(sequences)
        sequences = [s for s in sequences if drafter.catch_up_s(s) <= share_s * _num_left(s)]
        if not sequences:
            return [], 0
        count, chance = (
            len(sequences),
            statistics.fmean(map(drafter.estimate_acceptance, sequences)),
        )
        attention_s = self.attention_s(sequences)
        token_s = drafter.token_s(count) + attention_s * drafter.shares_kv

        def time_s(length: int) -> float:
            return self._step_s(num_tokens, count * length) + attention_s + length * token_s

        def rate(length: int) -> float:
            gain = _DISCOUNT * count * chance * (1 - chance**length) / (1 - chance)
            return (num_tokens + gain) / time_s(length)

        longest_s = drafter.longest_step_s(self._costs.plain_s(1) + attention_s / count)
        lengths = itertools.takewhile(lambda n: time_s(n) <= longest_s, range(1, most + 1))
        rates = list(map(rate, (0, *lengths)))
        best = max(rates)
        if drafter.stops_early and best > rates[0]:
            best = max(rates[0], _NEARLY_BEST * best)
            return sequences, max(length for length, each in enumerate(rates) if each >= best)
        return sequences, rates.index(best)

    def trim(self, drafts: list[Draft], num_tokens: int, spent_s: float) -> list[list[int]]:
        """The likeliest tokens of all. None is likelier than the one before it in its chain."""
        tokens = sorted(
            (-chance, index)
            for index, draft in enumerate(drafts)
            for chance in itertools.accumulate(draft.chances, operator.mul)
            if chance >= _LEAST_CHANCE
        )
        gains = list(
            itertools.accumulate((-_DISCOUNT * chance for chance, _ in tokens), initial=0.0)
        )

        def rate(count: int) -> float:
            return (num_tokens + gains[count]) / (self._step_s(num_tokens, count) + spent_s)

        lengths = [0] * len(drafts)
        for _, index in tokens[: max(range(len(gains)), key=rate)]:
            lengths[index] += 1
        return [draft.token_ids[:length] for draft, length in zip(drafts, lengths, strict=True)]

    def _step_s(self, num_tokens: int, num_drafted: int) -> float:
        curve = self._costs.verifying_s if num_drafted else self._costs.plain_s
        return curve(num_tokens + num_drafted)


def _num_left(sequence: RunnerSequence) -> int:
    return min(_HORIZON, sequence.request.max_tokens - sequence.num_output_tokens)
