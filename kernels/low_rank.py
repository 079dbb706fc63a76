"""LoRAs on the device: a slot of memory for each, and a table of where their matrices lie.

A *site* is one of a model's merged matrices, and a *part* is one of those that were merged.
Nothing moves when a slot is filled, so captured graphs stay valid.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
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

    def fill(self, slot: int, parts: Iterable[tuple[int, LowRank]]) -> None:
        """Load a LoRA from the host: each part with its site, in any order, and one at a time.

        Steps that are already queued still see the slot's old one.
        """
        start, end = slot * self._slot_size, 0
        own = self.memory[start : start + self._slot_size]
        staged = own if own.is_cpu else torch.empty_like(own, device=CPU)
        table = np.zeros(self.table[:, 0].shape, np.int64)
        scales = np.zeros(self.scales[:, 0].shape, np.float32)
        for site, (down, up, scale, first_output) in parts:
            middle, index = _write(staged, end, down), np.count_nonzero(table[site, :, 0])
            place = Place(len(down), start + end, start + middle, first_output, up.shape[1])
            table[site, index], scales[site, index] = place, scale
            end = _write(staged, middle, up)
        if staged is not own:
            own[:end].copy_(staged[:end])
        self.table[:, slot], self.scales[:, slot] = map(torch.from_numpy, (table, scales))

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


def _write(memory: Tensor, start: int, matrix: Tensor) -> int:
    """Returns where it ends."""
    count, length = matrix.shape
    rows = _rows(memory[start:], count, length)
    if length < padded_row(length):
        rows[:, length:] = 0
    rows[:, :length] = matrix
    return start + rows.numel()
