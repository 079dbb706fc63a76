"""How an image is cut into tiles or patches, and the tokens that stand for it.

A router needs this without torch, so it cannot use transformers' processors. A test checks that the
two agree.
"""

import math
from collections.abc import Callable

from splitserve.v1 import media_pb2 as pb
from splitserve.v1.media_pb2 import Grid, Media, MediaInfo, Patching, Resizing, Tiling

from ..utils.errors import invalid

Encode = Callable[[str], list[int]]
"""Tokenizes text without adding special tokens."""

_MAX_ASPECT = 200
_BORDER = "<fake_token_around_image>"


def takes_images(info: MediaInfo) -> bool:
    return info.WhichOneof("input") in ("tiling", "patching", "resizing")


def edge_of(tiling: Tiling, media: Media) -> int:
    asked = media.longest_edge or tiling.longest_edge
    return min(max(asked, tiling.tile_edge), tiling.longest_edge)


def max_pixels_for(patching: Patching, media: Media) -> int:
    asked = media.longest_edge**2 or patching.max_pixels
    return min(max(asked, patching.min_pixels), patching.max_pixels)


def longest_edge_for(resizing: Resizing, media: Media) -> int:
    asked = media.longest_edge or resizing.longest_edge
    return min(max(asked, resizing.token_edge), resizing.longest_edge)


def token_budget_for(resizing: Resizing, media: Media) -> int:
    """The largest whose area is within what is asked for, or else the smallest."""
    budgets, asked = resizing.token_budgets, (media.longest_edge / resizing.token_edge) ** 2
    return max((each for each in budgets if each <= (asked or each)), default=budgets[0])


def size_before_padding(width: int, height: int, resizing: Resizing, media: Media) -> list[int]:
    """An image is only ever scaled down, to the most patches and to the longest edge."""
    sides, edge = (width, height), longest_edge_for(resizing, media)
    num_patches = math.prod(max(1, side // resizing.patch_edge) for side in sides)
    scale = min(1, math.sqrt(resizing.max_patches / num_patches), edge / max(sides))
    return [min(max(1, int(side * scale)), edge) for side in sides]


def grid_for(width: int, height: int, media: Media, info: MediaInfo, param: str) -> Grid:
    if max(width, height) > _MAX_ASPECT * min(width, height):
        problem = f"is {width} by {height}, and one side may be only {_MAX_ASPECT} times the other"
        raise invalid(param, problem)
    if info.HasField("tiling"):
        return _tiles(width, height, edge_of(info.tiling, media), info.tiling.tile_edge)
    if info.HasField("patching"):
        return _patches(width, height, info.patching, max_pixels_for(info.patching, media))
    columns, rows = _resized(width, height, info.resizing, media)
    if not rows * columns:
        raise invalid(param, f"is {width} by {height}, and too narrow for its longest_edge")
    return Grid(rows=rows, columns=columns)


def count_rows(grid: Grid, info: MediaInfo) -> int:
    """The number of rows in an image's embedding."""
    count = grid.rows * grid.columns
    return (count + (count > 1)) * info.tiling.tokens_per_tile if info.HasField("tiling") else count


def tokens_for(grid: Grid, info: MediaInfo, encode: Encode) -> list[int]:
    """An image's placeholder tokens, with the markers around its rows or tiles."""
    if not info.HasField("tiling"):
        return tokens_in_rows(grid, info)
    marks = [
        "\n" * (row > 1 and column == 1) + f"{_BORDER}<row_{row}_col_{column}>"
        for row in range(1, grid.rows + 1)
        for column in range(1, grid.columns + 1)
    ]
    whole = f"{_BORDER}<global-img>"
    marks = [*marks, f"\n\n{whole}"] if len(marks) > 1 else [whole]
    tile = [info.placeholder_id] * info.tiling.tokens_per_tile
    return [each for mark in marks for each in encode(mark) + tile] + encode(_BORDER)


def tokens_in_rows(grid: Grid, info: MediaInfo) -> list[int]:
    """For an image that is not tiled."""
    own, row = info.resizing, [info.placeholder_id] * grid.columns
    return [*own.start_ids, *[*row, *own.row_break_ids] * (grid.rows - 1), *row, *own.end_ids]


def _resized(width: int, height: int, resizing: Resizing, media: Media) -> list[int]:
    """Its columns and rows of tokens."""
    sides, edge = [width, height], resizing.token_edge
    match resizing.rule:
        case pb.RESIZE_RULE_SQUARE:
            sides = [resizing.longest_edge] * 2
        case pb.RESIZE_RULE_LONGEST_EDGE:
            shrinkage = max(1, max(sides) / longest_edge_for(resizing, media))
            sides = [math.floor(side / shrinkage) for side in sides]
        case pb.RESIZE_RULE_PADDED:
            sides = size_before_padding(width, height, resizing, media)
        case _:
            budget = token_budget_for(resizing, media)
            scale = math.sqrt(budget * edge**2 / (width * height))
            counts = [math.floor(scale * side / edge) for side in sides]
            along = min(max(sides) // min(sides), budget)  # if it has only one row or column
            return counts if all(counts) else [along if count else 1 for count in counts]
    return [math.ceil(side / edge) for side in sides]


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
