"""Images and sound as a caller has them, and what the encoder makes of them."""

import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from splitserve.v1.chat_pb2 import ContentPart
from splitserve.v1.media_pb2 import Grid, Media

from ..core.multimodal.urls import image_at
from ..core.utils.tensors import as_tensor, from_tensor


class Encoded(NamedTuple):
    embedding: NDArray[np.float32]
    """`[position, hidden size]`"""
    grid: tuple[int, int] | None = None
    """An image's rows and columns, of tiles or of tokens."""

    @classmethod
    def of(cls, media: Media) -> Self:
        grid = (media.grid.rows, media.grid.columns) if media.HasField("grid") else None
        return cls(from_tensor(media.embedding), grid)


def as_media(value: Any) -> Media:
    """A file's bytes or `Path`, a URL, one of Pillow's images, an array of samples or `Encoded`."""
    match value:
        case Media():
            return value
        case bytes() | bytearray():
            return Media(data=bytes(value))
        case str():
            return Media(url=value)
        case os.PathLike():
            return Media(data=Path(value).read_bytes())
        case Encoded(embedding, grid):
            own = grid and Grid(rows=grid[0], columns=grid[1])
            return Media(embedding=as_tensor(embedding), grid=own)
        case np.ndarray():
            return Media(samples=as_tensor(value))
        case _ if hasattr(value, "getexif"):
            image = value.convert("RGB") if value.mode == "CMYK" else value
            image.save(file := io.BytesIO(), "PNG", exif=value.getexif())
            return Media(data=file.getvalue())
    raise TypeError(f"Media cannot be a {type(value).__name__}. Give bytes, a Path or a URL.")


def as_part(part: Mapping[str, Any]) -> ContentPart:
    match part:
        case {"type": "text", "text": text}:
            return ContentPart(text=text)
        case {"type": "image_url", "image_url": {"url": url} as given}:
            return ContentPart(image=image_at(url, given.get("detail")))
        case {"type": "image_url", "image_url": image} | {"type": "image", "image": image}:
            return ContentPart(image=as_media(image))
        case {"type": "image"} if len(part) == 1:  # the next of `media`
            return ContentPart(image=Media())
    raise TypeError("A message's content may have only text parts, image_url parts and images.")
