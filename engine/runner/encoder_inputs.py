"""What an encoder's output adds to a step's inputs, besides embeddings."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ...kernels.interface import BIAS_SLACK, PADDING, KeySpans, PagedBatch
from ...kernels.paged_kv import PagedKv
from ...kernels.streams import InputBuffer, to_device
from ...models.layers.decoder import Decoder
from ...models.layers.model import Model
from ..types.scheduler_output import Chunk
from .adapter_inputs import virtual_tokens_of

_HIDDEN = -3e4  # added to a score, it leaves a weight of exactly 0, and overflows nothing


def grid_angles(
    model: Model, chunks: list[Chunk], starts: list[int], rotations: list[int]
) -> Tensor | None:
    """As `Inputs.angles`."""
    found = virtual_tokens_of(chunks, starts)
    if not any(virtual.grid for virtual, _ in found):
        return None
    assert isinstance(model, Decoder)
    positions = np.repeat(rotations, 3).reshape(-1, 3)
    for virtual, start in found:
        if virtual.grid:
            positions[np.add(start, virtual.offsets)] = virtual.grid
    return model.angles_at(to_device(positions, np.int64, model.kernels.device))


def last_keys_of(
    model: Model, chunks: list[Chunk], starts: list[int], positions: list[int]
) -> Tensor | None:
    """As `Inputs.last_keys`."""
    found = virtual_tokens_of(chunks, starts)
    if not any(virtual.last_keys for virtual, _ in found):
        return None
    lasts = np.array(positions)
    for virtual, start in found:
        if virtual.last_keys:
            lasts[np.add(start, virtual.offsets)] = virtual.last_keys
    return to_device(lasts, np.int32, model.kernels.device)


class CrossInputs:
    """For an encoder-decoder. A sequence's first positions hold cross-attention's KV.

    So the scheduler, the pool and the transfer see one run of tokens, as with any model.
    """

    def __init__(self, model: Decoder, kv: PagedKv, tables: Tensor, max_num_tokens: int) -> None:
        self._model, self._kv, self._tables = model, kv, tables
        self._device = device = model.kernels.device
        self._zeros = torch.zeros(max_num_tokens, dtype=torch.int32, device=device)
        self._own_firsts, self._cross_lasts, self._bias_starts = (
            InputBuffer(max_num_tokens, device) for _ in range(3)
        )

    def store(self, chunks: list[Chunk]) -> list[Chunk]:
        """Make the KV of the encoder's positions. Returns what is left of each chunk."""
        if not (found := [(chunk, chunk.virtual) for chunk in chunks if chunk.virtual]):
            return chunks
        counts = [len(virtual.offsets) for _, virtual in found]
        layout = (
            np.concatenate([np.add(chunk.position, virtual.offsets) for chunk, virtual in found]),
            np.repeat([chunk.row for chunk, _ in found], counts),
            np.cumsum([0, *counts]),
        )
        positions, rows, starts = (to_device(each, np.int32, self._device) for each in layout)
        encoded = np.concatenate([virtual.rows for _, virtual in found])
        batch = PagedBatch(self._kv, self._tables, positions, rows, starts)
        self._model.store_encoded(to_device(encoded, np.float32, self._device), batch)
        return [_after_encoded(chunk) for chunk in chunks]

    def spans(self, chunks: list[Chunk], positions: Tensor) -> tuple[KeySpans, KeySpans]:
        """As `Inputs.spans`. They are at fixed addresses, unless a chunk has a mask."""
        lengths = [c.encoded.length if c.encoded else 0 for c in chunks for _ in c.token_ids]
        own = KeySpans(self._own_firsts.fill(lengths), positions)
        if (bias := self._model.distance_bias) is not None:
            ends = [self._model.max_seq_len - 1 - chunk.position for chunk in chunks]
            pairs = zip(chunks, ends, strict=True)
            starts = [end - offset for c, end in pairs for offset in range(len(c.token_ids))]
            own = replace(own, bias=bias, bias_starts=self._bias_starts.fill(starts))
        lasts = self._cross_lasts.fill([length - 1 for length in lengths])
        has_masks = any(chunk.encoded and chunk.encoded.mask is not None for chunk in chunks)
        masks = self._masks(chunks, max(lengths)) if has_masks else ()
        return own, KeySpans(self._zeros[: len(lengths)], lasts, *masks)

    def _masks(self, chunks: list[Chunk], longest: int) -> tuple[Tensor, Tensor]:
        """As a bias, which has the tokens' rows end to end."""
        width, lines = longest + BIAS_SLACK, []
        for chunk in chunks:
            lines.append(own := np.zeros((len(chunk.token_ids), width), np.float32))
            if chunk.encoded and (mask := chunk.encoded.mask) is not None:
                tokens = np.arange(len(own)) + chunk.position - chunk.encoded.length
                own[:, : mask.shape[1]] = _HIDDEN * ~mask[tokens.clip(max=len(mask) - 1)]
        bias = np.concatenate(lines)
        starts = to_device(np.arange(len(bias)) * width, np.int32, self._device)
        return to_device(bias.reshape(1, -1), np.float32, self._device), starts


def _after_encoded(chunk: Chunk) -> Chunk:
    """One with nothing left becomes padding, so that the others keep their indices."""
    if not (count := len(chunk.virtual.offsets) if chunk.virtual else 0):
        return chunk
    if rest := chunk.token_ids[count:]:
        return replace(chunk, position=chunk.position + count, token_ids=rest, virtual=None)
    return Chunk(chunk.row, PADDING, [0], samples=False)
