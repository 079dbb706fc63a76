"""How an image is cut into tiles or patches, and the tokens that stand for it.

A router needs this without torch, so it cannot use transformers' processors. A test checks that the
two agree.
"""

import math
from collections.abc import Callable

from splitserve.v1.media_pb2 import Grid, Media, MediaInfo, Patching, Tiling

from ..utils.errors import invalid

Encode = Callable[[str], list[int]]
"""Tokenizes text without adding special tokens."""

_MAX_ASPECT = 200
_BORDER = "<fake_token_around_image>"


def edge_of(tiling: Tiling, media: Media) -> int:
    asked = media.longest_edge or tiling.longest_edge
    return min(max(asked, tiling.tile_edge), tiling.longest_edge)


def max_pixels_for(patching: Patching, media: Media) -> int:
    asked = media.longest_edge**2 or patching.max_pixels
    return min(max(asked, patching.min_pixels), patching.max_pixels)


def grid_for(width: int, height: int, media: Media, info: MediaInfo, param: str) -> Grid:
    if max(width, height) > _MAX_ASPECT * min(width, height):
        problem = f"is {width} by {height}, and one side may be only {_MAX_ASPECT} times the other"
        raise invalid(param, problem)
    if info.HasField("tiling"):
        return _tiles(width, height, edge_of(info.tiling, media), info.tiling.tile_edge)
    return _patches(width, height, info.patching, max_pixels_for(info.patching, media))


def count_rows(grid: Grid, info: MediaInfo) -> int:
    """The number of rows in an image's embedding."""
    count = grid.rows * grid.columns
    return (count + (count > 1)) * info.tiling.tokens_per_tile if info.HasField("tiling") else count


def tokens_for(grid: Grid, info: MediaInfo, encode: Encode) -> list[int]:
    """An image's placeholder tokens, with the position markers between its tiles."""
    if not info.HasField("tiling"):
        return [info.placeholder_id] * count_rows(grid, info)
    marks = [
        "\n" * (row > 1 and column == 1) + f"{_BORDER}<row_{row}_col_{column}>"
        for row in range(1, grid.rows + 1)
        for column in range(1, grid.columns + 1)
    ]
    whole = f"{_BORDER}<global-img>"
    marks = [*marks, f"\n\n{whole}"] if len(marks) > 1 else [whole]
    tile = [info.placeholder_id] * info.tiling.tokens_per_tile
    return [each for mark in marks for each in encode(mark) + tile] + encode(_BORDER)


def _tiles(width: int, height: int, edge: int, tile_edge: int) -> Grid:
    """The image is scaled twice: to `edge` with an even shorter side, then to whole tiles."""

    def shorter(longer: int, aspect: float) -> int:
        return int(longer / aspect if aspect >= 1 else longer * aspect)

    short = shorter(edge, width / height)
    short = max(1, short + short % 2)
    aspect = edge / short if width >= height else short / edge
    along = math.ceil(max(edge, short) / tile_edge)
    across = math.ceil(shorter(along * tile_edge, aspect) / tile_edge)
    return Grid(rows=across, columns=along) if aspect >= 1 else Grid(rows=along, columns=across)


def _patches(width: int, height: int, patching: Patching, max_pixels: int) -> Grid:
    edge, sides = patching.token_edge, (height, width)
    counts = [round(side / edge) for side in sides]
    if (area := math.prod(counts) * edge**2) > max_pixels:
        shrinkage = math.sqrt(height * width / max_pixels)
        counts = [max(1, math.floor(side / shrinkage / edge)) for side in sides]
    elif area < patching.min_pixels:
        growth = math.sqrt(patching.min_pixels / (height * width))
        counts = [math.ceil(side * growth / edge) for side in sides]
    return Grid(rows=counts[0], columns=counts[1])
