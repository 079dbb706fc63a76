"""The token spans that media occupy in a prompt, and their effect on hashes and positions."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from splitserve.v1.inference_pb2 import Request
from splitserve.v1.media_pb2 import Grid

from ..utils.hashing import pack_tokens, with_content


class MediaSpan(NamedTuple):
    start: int
    end: int
    grid: Grid
    content: bytes
    """A digest of everything besides the tokens that determines the span's KV."""


def spans_of(request: Request) -> list[MediaSpan]:
    """The media spans of a validated request."""
    given, mask, spans = request.multimodal_input, request.cross_attention_mask, []
    columns = given.multimodal_hashes, given.multimodal_positions, given.multimodal_lengths
    for digest, start, length, grid in itertools.zip_longest(*columns, given.grids):
        grid = grid or Grid()
        content = with_content(digest, pack_tokens([start, length, grid.rows, grid.columns]))
        content = with_content(content, mask.dtype.encode() + mask.data)
        spans.append(MediaSpan(start, start + length, grid, content))
    return spans


def mix_into(parent: bytes, spans: Sequence[MediaSpan], start: int, end: int) -> bytes:
    """A block's parent hash, with the spans that start in it. Later blocks inherit them."""
    return with_content(parent, b"".join(s.content for s in spans if start <= s.start < end))


def position_delta(spans: Sequence[MediaSpan]) -> int:
    """Under M-RoPE an image takes only as many positions as its longer side has tokens."""
    return sum(max(s.grid.rows, s.grid.columns) - (s.end - s.start) for s in spans)


def grid_positions(spans: Sequence[MediaSpan], length: int) -> NDArray[np.int32]:
    """Under M-RoPE, each prompt token's time, row and column. Those of text are all alike."""
    positions, delta = np.arange(length, dtype=np.int32).repeat(3).reshape(length, 3), 0
    for span in spans:
        rows, columns = np.divmod(np.arange(span.end - span.start), span.grid.columns)
        positions[span.start : span.end] = span.start + delta + np.c_[0 * rows, rows, columns]
        delta += (own := position_delta([span]))
        positions[span.end :] += own
    return positions
