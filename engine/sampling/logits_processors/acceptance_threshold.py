"""A caller's `acceptance_threshold`, which lets a draft token stand that would not be sampled.

It depends on the tokens alone, and not on which step or worker verifies the draft.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ...types.logits_processor import LogitsProcessor
from ...types.logits_update import LogitsUpdate, Offer


@dataclass
class AcceptanceThreshold(LogitsProcessor):
    prompt_len: int
    token_ids: list[int]
    offers: list[Offer]

    @classmethod
    def of(
        cls,
        prompt_len: int,
        token_ids: list[int],
        logits: NDArray[np.float32] | None,
        threshold: float,
        temperature: float,
    ) -> Self:
        least = np.full(len(token_ids), math.log(threshold))
        if logits is not None:
            scaled = (logits - logits.max(axis=1, keepdims=True)).astype(np.float64) / temperature
            least += scaled[range(len(token_ids)), token_ids] - np.log(np.exp(scaled).sum(axis=1))
        offers = [Offer(t, x, temperature) for t, x in zip(token_ids, least.tolist(), strict=True)]
        return cls(prompt_len, token_ids, offers)

    def process(self, token_ids: list[int], update: LogitsUpdate) -> None:
        count = len(token_ids) - self.prompt_len
        if count < len(self.offers) and token_ids[self.prompt_len :] == self.token_ids[:count]:
            update.offers[update.line] = self.offers[count]
