"""Logits processors that make tokens more or less likely."""

import copy
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from splitserve.v1.inference_pb2 import ModelInfo, Request

from ....core.utils.tensors import from_tensor
from ...types.logits_processor import LogitsProcessor
from ...types.logits_update import Adjustment, LogitsUpdate
from ...types.request import EngineRequest

_DENSE_FRACTION = 1 / 16  # of the vocabulary, over which a whole line is quicker than its cells
_LEAST_DENSE = 1024
_LOWEST_TOP_P = 1e-6


class Bias(LogitsProcessor):
    def __init__(self, biases: NDArray[np.float32]) -> None:
        """`biases` has an entry for each token of the vocabulary."""
        is_dense = np.count_nonzero(biases) > max(_LEAST_DENSE, len(biases) * _DENSE_FRACTION)
        self._token_ids = None if is_dense else np.flatnonzero(biases)
        self._offsets = biases if is_dense else biases[self._token_ids]

    def process(self, token_ids: list[int], update: LogitsUpdate) -> None:
        if self._token_ids is None:
            update.dense_biases[update.line] = self._offsets
        else:
            update.biases.append(Adjustment(update.line, self._token_ids, self._offsets))


class Penalties(LogitsProcessor):
    """Repetition, presence and frequency. A step costs the same however long the output is."""

    def __init__(
        self, repetition: float, presence: float, frequency: float, seen: list[int], counts: bool
    ) -> None:
        """The tokens already `seen` are repetitions. With `counts`, the other two see them too."""
        self._repetition, self._presence, self._frequency = repetition, presence, frequency
        distinct = dict.fromkeys(seen if counts or repetition != 1 else ())
        # Forks share these two, and copy only what the output adds.
        self._seen_counts = Counter(seen if counts else ())
        self._seen_slots = {token_id: slot for slot, token_id in enumerate(distinct)}
        self._counts: dict[int, int] = {}
        self._slots: dict[int, int] = {}
        self._token_ids = np.array(list(distinct), np.int64)  # both have room to spare at the end
        self._offsets = np.array([self._offset(self._seen_counts[i]) for i in distinct], np.float32)

    def observe(self, token_ids: list[int], index: int) -> None:
        token_id = token_ids[index]
        if (slot := self._seen_slots.get(token_id)) is None:
            slot = self._slots.setdefault(token_id, self._size)
        if slot == len(self._token_ids):
            more = 0, len(self._slots) + 64
            self._token_ids = np.pad(self._token_ids, more)
            self._offsets = np.pad(self._offsets, more)
        count = self._counts[token_id] = self._counts.get(token_id, self._seen_counts[token_id]) + 1
        self._token_ids[slot], self._offsets[slot] = token_id, self._offset(count)

    def process(self, token_ids: list[int], update: LogitsUpdate) -> None:
        size = self._size
        update.penalties.append(
            Adjustment(update.line, self._token_ids[:size], self._offsets[:size], self._repetition)
        )

    def fork(self) -> Self:
        fork = copy.copy(self)
        fork._counts, fork._slots = self._counts.copy(), self._slots.copy()
        fork._token_ids, fork._offsets = self._token_ids.copy(), self._offsets.copy()
        return fork

    @property
    def _size(self) -> int:
        return len(self._seen_slots) + len(self._slots)

    def _offset(self, count: int) -> float:
        return -(self._presence + self._frequency * count) if count else 0.0


@dataclass
class TopPDecay(LogitsProcessor):
    first: float
    decay: float
    floor: float
    reset_ids: frozenset[int]
    top_p: float

    def observe(self, token_ids: list[int], index: int) -> None:
        decayed = max(self.top_p * self.decay, self.floor)
        self.top_p = self.first if token_ids[index] in self.reset_ids else decayed

    def process(self, token_ids: list[int], update: LogitsUpdate) -> None:
        update.top_p[update.line] = self.top_p

    def fork(self) -> Self:
        return copy.copy(self)


def from_request(
    request: Request, parsed: EngineRequest, model: ModelInfo
) -> Iterator[LogitsProcessor]:
    config, vocab_size = request.sampling_config, model.vocab_size
    if request.logit_bias or request.HasField("embedding_bias"):
        biases = np.zeros(vocab_size, np.float32)
        for token_id, bias in request.logit_bias.items():
            biases[token_id] = bias
        if request.HasField("embedding_bias"):
            biases += from_tensor(request.embedding_bias)
        yield Bias(biases)
    repetition = config.repetition_penalty if config.HasField("repetition_penalty") else 1.0
    if repetition != 1 or config.presence_penalty or config.frequency_penalty:
        seen = [i for i in parsed.prompt[config.prompt_ignore_length :] if i < vocab_size]
        counts = config.HasField("prompt_ignore_length")
        yield Penalties(repetition, config.presence_penalty, config.frequency_penalty, seen, counts)
    if config.HasField("top_p_decay") and config.top_p_decay != 1:
        top_p, reset_ids = parsed.sampling.top_p, frozenset(config.top_p_reset_ids)
        floor = min(top_p, config.top_p_min or _LOWEST_TOP_P)
        yield TopPDecay(top_p, config.top_p_decay, floor, reset_ids, top_p)
