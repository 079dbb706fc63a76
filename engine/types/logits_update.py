"""The changes to one step's logits, as plain data. They apply in the order of the fields."""

from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

BANNED = -1e30
"""A banned token's logit. A grammar's is -inf, so where the two leave nothing, the grammar wins."""


class Adjustment(NamedTuple):
    """Each of these distinct tokens' logits is made `factor` times worse, and gets its offset."""

    line: int
    token_ids: NDArray[np.int64]
    offsets: NDArray[np.float32]
    factor: float = 1.0


class Offer(NamedTuple):
    """A token that is made certain, if its log-prob at this temperature is high enough."""

    token_id: int
    least_log_prob: float
    temperature: float


@dataclass
class LogitsUpdate:
    vocab_size: int
    line: int = 0  # of the sequence whose processors are running

    biases: list[Adjustment] = field(default_factory=list)
    dense_biases: dict[int, NDArray[np.float32]] = field(default_factory=dict)  # for whole lines
    penalties: list[Adjustment] = field(default_factory=list)
    banned_cells: array = field(default_factory=lambda: array("q"))  # of all lines, end to end
    functions: dict[int, Callable[[Any], None]] = field(default_factory=dict)  # of the line
    masks: dict[int, bytes] = field(default_factory=dict)  # as `Kernels.mask` takes them
    offers: dict[int, Offer] = field(default_factory=dict)
    top_p: dict[int, float] = field(default_factory=dict)

    topped_up: set[object] = field(default_factory=set)  # the time budgets that this step has met

    @property
    def mask_size_bytes(self) -> int:
        return -(-self.vocab_size // 32) * 4

    def ban(self, token_ids: Iterable[int]) -> None:
        """A virtual token has no logit, and is passed over."""
        start = self.line * self.vocab_size
        self.banned_cells.extend([start + i for i in token_ids if i < self.vocab_size])

    def ban_packed(self, token_ids: bytes | bytearray) -> None:
        """As `pack` gives them. There may be thousands."""
        if token_ids:
            ids = np.frombuffer(token_ids, np.int32).astype(np.int64)
            cells = ids[ids < self.vocab_size] + self.line * self.vocab_size
            self.banned_cells.frombytes(cells.tobytes())
