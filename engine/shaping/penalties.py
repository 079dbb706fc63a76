"""Shapers that make tokens more or less likely."""

import copy
from collections import Counter
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from .edits import Adjustment, Edits
from .shaper import Shaper


class Bias(Shaper):
    def __init__(self, biases: NDArray[np.float32]) -> None:
        """`biases` has an entry for each token of the vocabulary."""
        self._token_ids = np.flatnonzero(biases)
        self._offsets = biases[self._token_ids]

    def edit(self, token_ids: list[int], edits: Edits) -> None:
        edits.biases.append(Adjustment(edits.line, self._token_ids, self._offsets))


class Penalties(Shaper):
    """Repetition, presence and frequency. A step costs the same however long the output is."""

    def __init__(
        self, repetition: float, presence: float, frequency: float, seen: list[int], counts: bool
    ) -> None:
        """The tokens already `seen` are repetitions. With `counts`, the other two see them too."""
        self._repetition, self._presence, self._frequency = repetition, presence, frequency
        self._counts = Counter(seen if counts else ())
        distinct = dict.fromkeys(seen if counts or repetition != 1 else ())
        self._slots = {token_id: slot for slot, token_id in enumerate(distinct)}
        self._token_ids = np.array(list(distinct), np.int64)  # both have room to spare at the end
        self._offsets = np.array([self._offset(token_id) for token_id in distinct], np.float32)

    def observe(self, token_ids: list[int], index: int) -> None:
        token_id = token_ids[index]
        slot = self._slots.setdefault(token_id, len(self._slots))
        if slot == len(self._token_ids):
            self._token_ids = np.resize(self._token_ids, 2 * slot + 64)
            self._offsets = np.resize(self._offsets, 2 * slot + 64)
        self._counts[token_id] += 1
        self._token_ids[slot], self._offsets[slot] = token_id, self._offset(token_id)

    def edit(self, token_ids: list[int], edits: Edits) -> None:
        size = len(self._slots)
        edits.penalties.append(
            Adjustment(edits.line, self._token_ids[:size], self._offsets[:size], self._repetition)
        )

    def fork(self) -> Self:
        fork = copy.copy(self)
        fork._counts, fork._slots = self._counts.copy(), self._slots.copy()
        fork._token_ids, fork._offsets = self._token_ids.copy(), self._offsets.copy()
        return fork

    def _offset(self, token_id: int) -> float:
        count = self._counts[token_id]
        return -(self._presence + self._frequency * count) if count else 0.0


@dataclass
class TopPDecay(Shaper):
    first: float
    decay: float
    floor: float
    reset_ids: frozenset[int]
    top_p: float

    def observe(self, token_ids: list[int], index: int) -> None:
        decayed = max(self.top_p * self.decay, self.floor)
        self.top_p = self.first if token_ids[index] in self.reset_ids else decayed

    def edit(self, token_ids: list[int], edits: Edits) -> None:
        edits.top_p[edits.line] = self.top_p

    def fork(self) -> Self:
        return copy.copy(self)
