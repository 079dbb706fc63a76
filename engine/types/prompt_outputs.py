"""What a request wants from the model at its prompt's positions, gathered chunk by chunk."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from splitserve.v1.inference_pb2 import POOLING_MEAN, Result

from .sampler_output import OutputOptions

_PART_BYTES = 512 << 10


@dataclass(eq=False)
class PromptOutputs:
    length: int  # the prompt's
    scoring: OutputOptions | None = None
    first_scored: int = 1  # a token's index
    logits: bool = False
    hidden_states: bool = False
    pooling: int | None = None

    result: Result = field(default_factory=Result)
    """What has been read, and has not left as a part."""
    on_part: Callable[[Result], object] | None = None
    """Takes what has been read, on the engine's thread, whenever there is much of it."""
    next_position: int = field(init=False)
    """Those from here on are still to be read, and so cannot come from the cache."""
    read_until: int = 0
    _size_bytes: int = 0
    _sum: NDArray[np.float64] | float = 0.0

    def __post_init__(self) -> None:
        self.next_position = self.first_scored - 1 if self.scoring else self.length - 1
        if self.logits or self.hidden_states or self.pooling == POOLING_MEAN:
            self.next_position = 0

    def claim(self, end: int) -> range:
        """The positions to read from a chunk that ends here. A recomputed one has none."""
        positions = range(self.next_position, min(end, self.length))
        self.next_position += len(positions)
        return positions

    def count(self, size_bytes: int) -> None:
        """After about so many have been added to `result`."""
        self._size_bytes += size_bytes
        if self._size_bytes >= _PART_BYTES and self.on_part is not None:
            part, self.result, self._size_bytes = self.result, Result(), 0
            self.on_part(part)

    def pool(self, hidden_states: NDArray[np.float32], positions: range) -> None:
        if self.pooling == POOLING_MEAN:
            for state in hidden_states:  # one at a time, so that the chunks make no difference
                self._sum = self._sum + state.astype(np.float64)
        if positions.stop == self.length:
            mean = np.divide(self._sum, self.length)
            pooled = mean if self.pooling == POOLING_MEAN else hidden_states[-1]
            self.result.pooled_hidden_state.extend(pooled.tolist())
