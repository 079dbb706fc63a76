"""What the device keeps for each running sequence, in the row that the sequence owns."""

import hashlib

import numpy as np
import torch

from ..kernels.interface import SamplingTable
from ..kernels.streams import to_device
from .plan import NewRow, TableUpdate


class RowState:
    """A step's changes take a few copies, however many rows they touch."""

    def __init__(self, num_rows: int, table_widths: list[int], device: torch.device) -> None:
        def zeros(dtype: torch.dtype, *width: int) -> torch.Tensor:
            return torch.zeros(num_rows, *width, dtype=dtype, device=device)

        self._device = device
        self.block_tables = [zeros(torch.int32, width) for width in table_widths]
        self.last_sampled = zeros(torch.int32)
        self.sampling = SamplingTable(
            temperature=zeros(torch.float32),
            top_k=zeros(torch.int32),
            top_p=zeros(torch.float32),
            noise_key=zeros(torch.int64),
        )

    def start_rows(self, new_rows: list[NewRow]) -> None:
        if not new_rows:
            return
        table, device = self.sampling, self._device
        rows = to_device([new.row for new in new_rows], np.int64, device)
        settings = [new.sampling for new in new_rows]
        keys = [noise_key(new.sampling.seed, new.sequence_index) for new in new_rows]
        table.temperature[rows] = to_device([s.temperature for s in settings], np.float32, device)
        table.top_k[rows] = to_device([s.top_k for s in settings], np.int32, device)
        table.top_p[rows] = to_device([s.top_p for s in settings], np.float32, device)
        table.noise_key[rows] = to_device(keys, np.int64, device)

    def update_tables(self, updates: list[TableUpdate]) -> None:
        for group in {update.group for update in updates}:
            tables, cells, block_ids = self.block_tables[group], [], []
            for update in updates:
                if update.group == group:
                    first = update.row * tables.shape[1] + update.first_index
                    cells += range(first, first + len(update.block_ids))
                    block_ids += update.block_ids
            values = to_device(block_ids, np.int32, self._device)
            tables.view(-1)[to_device(cells, np.int64, self._device)] = values


def noise_key(seed: int, sequence_index: int) -> int:
    """64 well-mixed bits, so that neighbouring seeds share nothing."""
    digest = hashlib.sha256(f"{seed} {sequence_index}".encode()).digest()
    return int.from_bytes(digest[:8], "little", signed=True)
