"""A step's blocks of recurrent states, in fixed buffers."""

import contextlib
from collections.abc import Iterator

import torch

from ...kernels.interface import NO_STATE, StateBlocks
from ...kernels.streams import InputBuffer
from ..types.scheduler_output import Chunk, ChunkStates

_NO_STATES = ChunkStates(NO_STATE, {})  # for padding, and for made-up chunks


class StateInputs:
    def __init__(self, num_rows: int, num_tokens: int, device: torch.device) -> None:
        self._sources = InputBuffer(num_rows, device)
        self._destinations = InputBuffer(num_tokens, device)
        self._filled = self.fill([])

    def fill(self, chunks: list[Chunk]) -> StateBlocks:
        sources, destinations = list[int](), list[int]()
        for chunk in chunks:
            states, first = chunk.states or _NO_STATES, len(destinations) - chunk.position - 1
            sources.append(states.source)
            destinations += [NO_STATE] * len(chunk.token_ids)
            for length, block in states.destinations.items():
                destinations[first + length] = block
        self._filled = StateBlocks(
            self._sources.fill(sources), self._destinations.fill(destinations)
        )
        return self._filled

    @contextlib.contextmanager
    def without_writing(self) -> Iterator[None]:
        """Meanwhile the step changes no state, so that it can be run once more."""
        kept = self._filled.destinations.clone()
        self._filled.destinations.fill_(NO_STATE)
        try:
            yield
        finally:
            self._filled.destinations.copy_(kept)
