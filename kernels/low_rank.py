"""LoRAs on the device: a slot of memory for each, and a table of where their matrices lie.

A *site* is one of a model's merged matrices, and a *part* is one of those that were merged.
Nothing moves when a slot is filled, so captured graphs stay valid.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .memory import CPU, allocate

NO_SLOT = -1
MAX_PARTS = 3
ROW_UNIT = 16
"""Rows are padded with zeros to a multiple of this, so that each can be read in whole vectors."""


class LowRank(NamedTuple):
    """Adds `scale * x @ down.T @ up` to the outputs from `first_output` on."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [rank, outputs]
    scale: float
    first_output: int


class Place(NamedTuple):
    """An entry of the table, and `Place` in csrc/low_rank.cpp. Offsets count elements."""

    rank: int
    down: int
    up: int
    first_output: int
    num_outputs: int


def padded_row(length: int) -> int:
    return -(-length // ROW_UNIT) * ROW_UNIT


class LowRankSlots:
    """The weights of the LoRAs in use. On a CPU, only the filled part takes memory."""

    def __init__(
        self,
        shape: tuple[int, int, int],
        max_rank: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        """`shape` is the sites, the slots, and the elements that each unit of rank may take."""
        num_sites, self.num_slots, width = shape
        self.max_rank = max_rank
        self._slot_size = max_rank * width
        size = self.num_slots * self._slot_size
        if device == CPU:
            self.memory = allocate(size * dtype.itemsize).view(dtype)
        else:
            self.memory = torch.empty(size, dtype=dtype, device=device)
        parts = num_sites, self.num_slots, MAX_PARTS
        self.table = torch.zeros(*parts, len(Place._fields), dtype=torch.int64, device=device)
        self.scales = torch.zeros(parts, device=device)

    def fill(self, slot: int, sites: Mapping[int, Sequence[LowRank]]) -> None:
        """Load a LoRA from the host. Steps that are already queued still see the slot's old one."""
        table, scales = (torch.zeros_like(x[:, 0], device=CPU) for x in (self.table, self.scales))
        start = end = slot * self._slot_size
        matrices = dict[int, Tensor]()  # by their offsets
        for site, parts in sites.items():
            for index, (down, up, scale, first_output) in enumerate(parts):
                middle = end + len(down) * padded_row(down.shape[1])
                matrices[end], matrices[middle] = down, up
                place = Place(len(down), end, middle, first_output, up.shape[1])
                table[site, index], scales[site, index] = torch.tensor(place), scale
                end = middle + len(up) * padded_row(up.shape[1])
        assert end - start <= self._slot_size
        own = self.memory[start:end]
        staged = own if own.is_cpu else torch.empty_like(own, device=CPU)
        for offset, matrix in matrices.items():
            rows = _rows(staged[offset - start :], *matrix.shape)
            rows[:, : matrix.shape[1]], rows[:, matrix.shape[1] :] = matrix, 0
        if staged is not own:
            own.copy_(staged)
        self.table[:, slot], self.scales[:, slot] = table, scales

    def read(self, site: int, slot: int, num_inputs: int) -> Iterator[LowRank]:
        entries, scales = self.table[site, slot].tolist(), self.scales[site, slot].tolist()
        for place, scale in zip(map(Place._make, entries), scales, strict=True):
            if place.rank:
                down, up = (
                    _rows(self.memory[offset:], place.rank, length)[:, :length]
                    for offset, length in ((place.down, num_inputs), (place.up, place.num_outputs))
                )
                yield LowRank(down, up, scale, place.first_output)


@dataclass(frozen=True)
class LowRankBatch:
    slots: LowRankSlots
    token_slots: Tensor  # [token], or `NO_SLOT` for a token of the base model


def _rows(memory: Tensor, count: int, length: int) -> Tensor:
    return memory[: count * padded_row(length)].view(count, -1)
