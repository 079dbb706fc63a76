"""What LoRAs and virtual tokens add to a step's inputs."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from splitserve.v1.adapters_pb2 import LORA_MODULE_EMBEDDING, AdapterWeights

from ...core.adapters.adapter import read_updates
from ...core.config.server import LoraConfig
from ...kernels.interface import activation_dtype
from ...kernels.low_rank import NO_SLOT, LowRank, LowRankBatch, LowRankSlots, padded_row
from ...kernels.memory import CPU, allocate, if_gpu_is_full
from ...kernels.streams import InputBuffer, for_device, to_device
from ...models.layers.model import Model
from ...models.weights.lora import share_of
from ..types.scheduler_output import Chunk, LoraLoad, VirtualTokens


class LoraTokens:
    """The matrices A of LoRAs on the embedding, in which each token looks its row up.

    That row is the input of an ordinary LoRA, whose own A is the identity.
    """

    def __init__(self, model: Model, config: LoraConfig, num_tokens: int) -> None:
        self.width, self._vocab_size = padded_row(config.max_lora_rank), model.dimensions.vocab_size
        dtype, device = activation_dtype(model.kernels, model.dtype), model.kernels.device
        shape = config.max_loras * self._vocab_size, self.width
        if device == CPU:
            self._table = allocate(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)
        else:
            self._table = torch.zeros(shape, dtype=dtype, device=device)
        self._indices = InputBuffer(num_tokens, device)

    def load(self, slot: int, lora: LowRank) -> LowRank:
        """Returns what is left for the slot itself."""
        rows = F.pad(lora.down.T, (0, self.width - len(lora.down))).to(self._table.dtype)
        self._table[slot * self._vocab_size :][: self._vocab_size].copy_(rows)
        return lora._replace(down=torch.eye(len(lora.down), self.width))

    def rows(self, slots: list[int], token_ids: Tensor) -> tuple[Tensor, Tensor]:
        starts = [max(slot, 0) * self._vocab_size for slot in slots]
        return self._table, self._indices.fill(starts).add_(token_ids)


class LoraInputs:
    def __init__(self, model: Model, config: LoraConfig, num_tokens: int, num_wanted: int) -> None:
        self._sites, device = model.lora_sites, model.kernels.device
        self._site_indices = {
            (site.layer, module): index
            for index, site in enumerate(self._sites)
            for module in site.outputs
        }
        self._tokens: dict[int, LoraTokens] = {}  # by the embedding's site, on the first stage
        with if_gpu_is_full(
            "making room for LoRAs", "Lower lora_config.max_loras or max_lora_rank."
        ):
            width = 0
            for index, site in enumerate(self._sites):
                if LORA_MODULE_EMBEDDING in site.outputs:
                    self._tokens[index] = tokens = LoraTokens(model, config, num_tokens)
                    site = site._replace(inputs=range(tokens.width))
                width += site.width
            shape = len(self._sites), config.max_loras, width
            self._slots = LowRankSlots(shape, config.max_lora_rank, model.dtype, device)
        self._buffers = [InputBuffer(size, device) for size in (num_tokens, num_wanted, num_wanted)]

    def load(self, loads: list[LoraLoad]) -> None:
        for slot, data in loads:
            self._slots.fill(slot, self._parts(slot, data))

    def batches(self, slots: list[int], wanted: list[int]) -> tuple[LowRankBatch, LowRankBatch]:
        """As `Inputs.loras`, at fixed addresses."""
        of_all, of_wanted, _ = self._buffers
        return (
            LowRankBatch(self._slots, of_all.fill(slots)),
            LowRankBatch(self._slots, of_wanted.fill(wanted)),
        )

    def rows(self, slots: list[int], token_ids: Tensor) -> tuple[Tensor, Tensor] | None:
        """As `Inputs.lora_rows`, likewise."""
        return next((tokens.rows(slots, token_ids) for tokens in self._tokens.values()), None)

    def for_head(self, slots: list[int]) -> LowRankBatch:
        return LowRankBatch(self._slots, self._buffers[2].fill(slots))

    def _parts(self, slot: int, data: bytes) -> Iterator[tuple[int, LowRank]]:
        for update in read_updates(data):
            if (index := self._site_indices.get((update.layer, update.module))) is not None:
                (alone := AdapterWeights()).updates.add().CopyFrom(update)
                (part,) = share_of(alone, [self._sites[index]])[0]
                yield index, self._tokens[index].load(slot, part) if index in self._tokens else part


def slots_of_tokens(chunks: list[Chunk]) -> list[int]:
    slots = list[int]()
    for chunk in chunks:
        slots += [NO_SLOT if chunk.lora_slot is None else chunk.lora_slot] * len(chunk.token_ids)
    return slots


def virtual_tokens_of(chunks: list[Chunk], starts: list[int]) -> list[tuple[VirtualTokens, int]]:
    """Each with where its chunk starts, which is that chunk's entry of `starts`."""
    return [(c.virtual, start) for c, start in zip(chunks, starts, strict=False) if c.virtual]


def gather_embeddings(
    chunks: list[Chunk], starts: list[int], model: Model
) -> tuple[tuple[Tensor, Tensor] | None, list[Tensor]]:
    """As `Inputs.embeddings` and `Inputs.deepstack`."""
    if not (found := virtual_tokens_of(chunks, starts)):
        return None, []
    device, size = model.kernels.device, model.dimensions.hidden_size
    indices = [start + offset for virtual, start in found for offset in virtual.offsets]
    parts = [virtual.rows for virtual, _ in found]
    runs = np.zeros((max(part.shape[1] for part in parts) // size, len(indices), size), np.float32)
    for part, end in zip(parts, itertools.accumulate(map(len, parts)), strict=True):
        own = part.reshape(len(part), -1, size).swapaxes(0, 1)  # a tuned prompt has only the first
        runs[: len(own), end - len(part) : end] = own
    rows, *deepstack = (for_device(run, np.float32, device) for run in runs)
    return (to_device(indices, np.int32, device), rows), deepstack
