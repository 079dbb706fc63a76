"""What the device keeps for each running sequence, in the row that the sequence owns."""

import numpy as np
import torch

from ...kernels.streams import to_device
from ..sampling.sampler import sampling_table
from ..types.scheduler_output import NewRow, SamplingParams, TableUpdate


class RowState:
    """A step's changes take a few copies, however many rows they touch."""

    def __init__(self, num_rows: int, table_widths: list[int], device: torch.device) -> None:
        def zeros(dtype: torch.dtype, *width: int) -> torch.Tensor:
            return torch.zeros(num_rows, *width, dtype=dtype, device=device)

        self._device = device
        self.block_tables = [zeros(torch.int32, width) for width in table_widths]
        self.last_sampled = zeros(torch.int32)
        self.sampling = sampling_table([(SamplingParams(), 0)] * num_rows, device)

    def start_rows(self, new_rows: list[NewRow]) -> None:
        if not new_rows:
            return
        rows = to_device([new.row for new in new_rows], np.int64, self._device)
        table = sampling_table([(n.sampling, n.sequence_index) for n in new_rows], self._device)
        for name, values in vars(table).items():
            getattr(self.sampling, name)[rows] = values

    def update_tables(self, updates: list[TableUpdate]) -> None:
        for group in {update.group for update in updates}:
            tables, cells, block_ids = self.block_tables[group], [], []
            for update in updates:
                if update.group == group:
                    first = update.row * tables.shape[1] + update.first_index
                    cells += range(first, first + len(update.block_ids))
                    block_ids += update.block_ids
            # No kernel uses what lies behind a window, but it may read some block there.
            values = to_device(np.maximum(block_ids, 0), np.int32, self._device)
            tables.view(-1)[to_device(cells, np.int64, self._device)] = values
