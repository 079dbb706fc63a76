"""Which decode steps are recorded once and played back: as CUDA graphs, or as tapes on a CPU."""

import bisect
from dataclasses import dataclass
from typing import Self

from ...core.config.engine import CudaGraphConfig

_LARGEST_BY_DEFAULT = 512


@dataclass(frozen=True)
class GraphSizes:
    sizes: tuple[int, ...] = ()  # rising
    pads: bool = False
    captures_others: bool = False  # every other step, to be played once

    @classmethod
    def of(cls, config: CudaGraphConfig | None, largest_batch: int) -> Self:
        if config is None:
            return cls()
        if config.batch_sizes:
            largest = min(largest_batch, config.max_batch_size or largest_batch)
            sizes = {min(size, largest) for size in config.batch_sizes}
        else:
            largest = min(largest_batch, config.max_batch_size or _LARGEST_BY_DEFAULT)
            steps = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, largest, 32))
            sizes = {largest, *(size for size in steps if size < largest)}
        return cls(tuple(sorted(sizes)), config.enable_padding)

    def size_for(self, num_sequences: int, num_drafted: int = 0) -> int | None:
        """The recording that serves a decode step of this size, if one does."""
        if num_drafted:  # each count takes a recording of its own, and only a tape is that cheap
            is_small = self.captures_others and num_sequences + num_drafted <= self.sizes[-1]
            return num_sequences if is_small else None
        index = bisect.bisect_left(self.sizes, num_sequences)
        if index < len(self.sizes) and (self.pads or self.sizes[index] == num_sequences):
            return self.sizes[index]
        return None


CPU_SIZES = GraphSizes(tuple(range(1, 33)), captures_others=True)
"""Each size has its own, since a padded row would cost as much as a real one."""
