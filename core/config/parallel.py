"""How a worker's model is divided among its ranks."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from ..utils.errors import SetupError


class Split(NamedTuple):
    """One shard of a dimension that is divided into `num_parts`."""

    part: int = 0
    num_parts: int = 1

    def of(self, size: int) -> range:
        """This shard's indices. Sizes differ by 1 at most, and too few items are replicated."""
        start = self.part * size // self.num_parts
        return range(start, max(start + 1, (self.part + 1) * size // self.num_parts))


@dataclass(frozen=True)
class ParallelConfig:
    """`pipeline_size` stages of layers, each sharded over `tensor_size` ranks."""

    tensor_size: int = 1
    pipeline_size: int = 1
    expert_size: int = 1
    """The expert-parallel groups in a stage. A group's ranks shard its experts' matrices."""
    has_attention_dp: bool = False
    """A stage's ranks split attention by sequence, and not by head."""
    layers_per_stage: tuple[int, ...] = ()  # by default, as even as they go

    @property
    def num_ranks(self) -> int:
        return self.tensor_size * self.pipeline_size

    @property
    def num_dp_ranks(self) -> int:
        return self.tensor_size if self.has_attention_dp else 1

    def shards(self) -> list["Shard"]:
        return [Shard(self, rank) for rank in range(self.num_ranks)]

    def stages(self, num_layers: int) -> list[range]:
        """Each stage's layers. Leftover ones go to the first, since the last has the LM head."""
        if self.pipeline_size > num_layers:
            raise SetupError(
                f"pipeline_parallel_size is {self.pipeline_size}, but the model has {num_layers} "
                f"layers. Any size from 1 to {num_layers} would do."
            )
        each, num_spare = divmod(num_layers, self.pipeline_size)
        even = [each + (stage < num_spare) for stage in range(self.pipeline_size)]
        if sum(counts := self.layers_per_stage or even) != num_layers:
            raise SetupError(
                f"pp_partition is {list(counts)}, but must add up to the model's {num_layers} "
                f"layers, as {even} does."
            )
        ends = itertools.accumulate(counts, initial=0)
        return list(itertools.starmap(range, itertools.pairwise(ends)))


@dataclass(frozen=True)
class Shard:
    """One rank's part of the model. Rank 0 samples, so the last stage has the lowest ranks."""

    layout: ParallelConfig = ParallelConfig()
    rank: int = 0

    @property
    def stage(self) -> int:
        return self.layout.pipeline_size - 1 - self.rank // self.layout.tensor_size

    @property
    def tensor(self) -> Split:
        """This rank's shard of the vocabulary and of a dense MLP."""
        return Split(self.rank % self.layout.tensor_size, self.layout.tensor_size)

    @property
    def heads(self) -> Split:
        return Split() if self.layout.has_attention_dp else self.tensor

    @property
    def dp_rank(self) -> int:
        return self.tensor.part if self.layout.has_attention_dp else 0

    @property
    def experts(self) -> Split:
        return Split(self.tensor.part // self.within_expert.num_parts, self.layout.expert_size)

    @property
    def within_expert(self) -> Split:
        num_parts = self.layout.tensor_size // self.layout.expert_size
        return Split(self.tensor.part % num_parts, num_parts)

    def layers(self, num_layers: int) -> range:
        return self.layout.stages(num_layers)[self.stage]


WHOLE = Shard()
