"""Running the model's few-bit copy, on the model's own input buffers, block tables and KV."""

import torch
from torch import Tensor

from ...kernels.cpu.backend import CpuKernels
from ...kernels.streams import InputBuffer
from ...models.layers.model import Model
from ..types.scheduler_output import Chunk
from .communicator import Communicator
from .graphs import CPU_SIZES, Graphs
from .inputs import InputBuilder


class SelfDraftRunner:
    def __init__(self, copy: Model, inputs: InputBuilder, num_rows: int) -> None:
        assert isinstance(copy.kernels, CpuKernels)
        self.graphs = Graphs(copy.kernels, CPU_SIZES, inputs.states)
        self._copy, self._kernels = copy, copy.kernels
        self._inputs = inputs
        self._communicator = Communicator()
        self._positions = InputBuffer(num_rows, copy.kernels.device)
        self._margins = torch.empty(num_rows)

    def __call__(self, chunks: list[Chunk]) -> list[tuple[int, float]]:
        """See `DraftStep`. No step of the model itself may be in flight."""
        has_loras = any(chunk.lora_slot is not None for chunk in chunks)
        inputs = self._inputs.build(chunks, has_loras, self._communicator)
        positions = self._positions.fill([chunk.position + 1 for chunk in chunks])

        def next_tokens() -> Tensor:
            logits = self._copy.logits(self._copy.forward(inputs), inputs.loras and inputs.loras[1])
            rows, table = inputs.batches[0].token_rows, self._inputs.rows.sampling
            return self._kernels.sample(logits, table, rows, positions, self._margins)

        token_ids = self.graphs.get(self.graphs.key_for(chunks, has_loras), next_tokens)()
        return list(zip(token_ids.tolist(), self._margins.tolist(), strict=False))
