"""Running the model's few-bit copy, on the model's own input buffers, block tables and KV."""

import functools

from ...kernels.cpu.backend import CpuKernels
from ...models.layers.model import Model
from ..types.scheduler_output import Chunk
from .communicator import Communicator
from .graphs import CPU_SIZES, Graphs
from .inputs import InputBuilder


class SelfDraftRunner:
    def __init__(self, copy: Model, inputs: InputBuilder) -> None:
        assert isinstance(copy.kernels, CpuKernels)
        self.graphs = Graphs(copy.kernels, CPU_SIZES)
        self._copy, self._kernels = copy, copy.kernels
        self._inputs = inputs
        self._communicator = Communicator()

    def __call__(self, chunks: list[Chunk]) -> list[tuple[int, float]]:
        """See `DraftStep`. No step of the model itself may be in flight."""
        has_loras = any(chunk.lora_slot is not None for chunk in chunks)
        inputs = self._inputs.build(chunks, has_loras, self._communicator)
        forward = functools.partial(self._copy.forward, inputs)
        hidden_states = self.graphs.get(self.graphs.key_for(chunks, has_loras), forward)()
        logits = self._copy.logits(hidden_states, inputs.loras and inputs.loras[1])
        batch, table = inputs.batches[0], self._inputs.rows.sampling
        positions, margins = batch.positions + 1, logits.new_empty(len(chunks))
        token_ids = self._kernels.sample(logits, table, batch.token_rows, positions, margins)
        return list(zip(token_ids.tolist(), margins.tolist(), strict=True))
