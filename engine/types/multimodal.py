"""A request's media. The encoder runs only for those whose KV is neither cached nor pulled."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from splitserve.v1.inference_pb2 import Request
from splitserve.v1.media_pb2 import MediaInfo

from ...core.protocol.media_spans import grid_positions, position_delta, spans_of
from ...core.protocol.requests import has_begun, is_encoder_only
from ...core.utils.tensors import elements_of
from .kv_connector import Fetch, LoadState
from .scheduler_output import Chunk, Encoded, VirtualTokens


class MultimodalInput:
    """The event loop writes it, and the engine only reads it."""

    def __init__(self, request: Request, info: MediaInfo) -> None:
        self.spans = spans = spans_of(request)
        self.rows: dict[int, NDArray[np.float32]] = {}
        """The embeddings so far, by the span's index. Whoever adds one wakes the engine."""
        self.ask_for: Callable[[list[int]], object] = lambda indices: None
        """Called on the engine's thread."""
        self.is_cancelled: Callable[[], bool] = lambda: False
        is_asked = request.output_config.return_encoder_output and not has_begun(request)
        self.is_returned = is_asked or is_encoder_only(request)

        prompt = np.array(request.input_token_ids[:])
        is_placeholder = prompt == info.placeholder_id
        self.places = [s.start + np.flatnonzero(is_placeholder[s.start : s.end]) for s in spans]
        """For each span, the position of each row of its embedding."""
        self.is_bidirectional = info.max_bidirectional_tokens > 0
        """Whether an image's tokens see each other. They are then one run, computed in one step."""
        self._grid = grid_positions(spans, len(prompt)) if info.HasField("patching") else None
        self._delta = position_delta(spans)
        self._encoded = None
        if info.decoder_start_ids:
            has_mask = request.HasField("cross_attention_mask")
            mask = elements_of(request.cross_attention_mask) != 0 if has_mask else None
            self._encoded = Encoded(spans[0].end, mask)

    def fetch(self, num_stored: int) -> list[Fetch]:
        """What a sequence must wait for, if it is to go on after so many tokens."""
        first = 0 if self.is_returned else num_stored
        needed = (index for index, places in enumerate(self.places) if places[-1] >= first)
        if lacking := [index for index in needed if index not in self.rows]:
            self.ask_for(lacking)
        return [_Encoding(self, lacking)] if lacking else []

    def image_at(self, position: int) -> range:
        """The tokens that see each other, if the one at this position is among them."""
        runs = (range(own[0], own[-1] + 1) for own in self.places if self.is_bidirectional)
        return next((run for run in runs if position in run), range(0))

    def add_to(self, chunk: Chunk) -> None:
        """Put the embeddings and positions of its media into a chunk."""
        start, end = chunk.position, chunk.position + len(chunk.token_ids)
        chunk.encoded = self._encoded
        if self._grid is not None:
            after = range(max(start, len(self._grid)) + self._delta, end + self._delta)
            chunk.position_ids = [*self._grid[start:end, 0].tolist(), *after]
        if start >= self.spans[-1].end:
            return
        cuts = [slice(*places.searchsorted([start, end])) for places in self.places]
        if own := [(index, cut) for index, cut in enumerate(cuts) if cut.start < cut.stop]:
            places = np.concatenate([self.places[index][cut] for index, cut in own])
            rows = np.concatenate([self.rows[index][cut] for index, cut in own])
            grid = None if self._grid is None else self._grid[places].tolist()
            lasts = None
            if self.is_bidirectional:
                lasts = [int(self.places[i][-1]) for i, cut in own for _ in self.places[i][cut]]
                assert lasts[-1] < end
            chunk.virtual = VirtualTokens((places - start).tolist(), rows, grid, lasts)
            for offset in chunk.virtual.offsets:
                chunk.token_ids[offset] = 0


@dataclass(frozen=True)
class _Encoding:
    media: MultimodalInput
    indices: list[int]

    def poll(self) -> LoadState:
        if all(index in self.media.rows for index in self.indices):
            return LoadState.DONE
        return LoadState.FAILED if self.media.is_cancelled() else LoadState.RUNNING
