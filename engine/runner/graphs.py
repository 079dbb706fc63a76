"""Which steps are captured once and then replayed, as CUDA graphs or as CPU graphs."""

import bisect
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

from torch import Tensor

from ...core.config.settings import CudaGraphConfig
from ...kernels.interface import Kernels
from ..types.scheduler_output import Chunk
from .state_inputs import StateInputs

_LARGEST_BY_DEFAULT = 512


@dataclass(frozen=True)
class GraphSizes:
    sizes: tuple[int, ...] = ()  # rising
    pads: bool = False
    captures_others: bool = False  # every other step, to be replayed once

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
        """The size of the graph that serves a decode step of this size, if one does."""
        if num_drafted:  # each count takes its own graph, and only a CPU's are that cheap
            is_small = self.captures_others and num_sequences + num_drafted <= self.sizes[-1]
            return num_sequences if is_small else None
        index = bisect.bisect_left(self.sizes, num_sequences)
        if index < len(self.sizes) and (self.pads or self.sizes[index] == num_sequences):
            return self.sizes[index]
        return None


CPU_SIZES = GraphSizes(tuple(range(1, 33)), captures_others=True)
"""Each size has its own, since a padded row would cost as much as a real one."""


class GraphKey(NamedTuple):
    size: int  # in sequences, with the padding
    num_drafted: int
    has_loras: bool


class Graphs:
    """The one place that decides whether a step has a graph."""

    def __init__(self, kernels: Kernels, sizes: GraphSizes, states: StateInputs | None) -> None:
        self.sizes = sizes
        self._harmless = states.without_writing if states else contextlib.nullcontext
        self.captured: dict[GraphKey, Callable[[], Tensor]] = {}
        self._kernels = kernels

    def key_for(self, chunks: list[Chunk], has_loras: bool) -> GraphKey | None:
        """None unless every chunk decodes, with all of its inputs at fixed addresses."""
        for c in chunks:
            if len(c.token_ids) != 1 + c.num_drafted or not c.samples or c.virtual or c.prompt_read:
                return None
            if c.encoded and c.encoded.mask is not None:
                return None
        num_drafted = sum(chunk.num_drafted for chunk in chunks)
        size = self.sizes.size_for(len(chunks), num_drafted)
        return None if size is None else GraphKey(size, num_drafted, has_loras)

    def get(self, key: GraphKey | None, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """What to call in place of `forward`. A graph that it lacks is captured now."""
        if key is None:
            return self._kernels.capture(forward) if self.sizes.captures_others else forward
        if key not in self.captured:
            with self._harmless():  # since a capture may run it
                self.captured[key] = self._kernels.capture(forward)
        return self.captured[key]
