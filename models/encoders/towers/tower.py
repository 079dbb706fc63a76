"""What the vision towers share."""

import io
import math
import re
from typing import Any

import torch
from torch import Tensor

from splitserve.v1.media_pb2 import Media

from ....core.config.server import MediaConfig
from ....core.multimodal.grids import count_rows, grid_for
from ..encoder import Encoder

_LARGE_EDGE = 1 << 15  # more than any tower takes


class Tower(Encoder):
    """Its module has the wrapper's own names for the tower and the projector."""

    _renames: tuple[tuple[str, str], ...] = ()
    """Patterns in the names that a checkpoint may have, each with what replaces it."""

    def _module_name(self, name: str) -> str:
        name = name.removeprefix("model.")
        for pattern, replacement in self._renames:
            name = re.sub(pattern, replacement, name)
        return name

    def _open_processor(self, kind: Any) -> Any:
        processor = kind.from_pretrained(self._checkpoint.folder)
        if not processor.do_resize:
            raise ValueError("its image processor has do_resize: false")
        return processor

    def _ints(self, values: Any) -> Tensor:
        return torch.tensor(values, device=self._device)

    def _largest_input(self, config: MediaConfig) -> Media:
        """As many tokens as a huge square gets, or as fit in a sequence."""
        media, info = Media(longest_edge=config.longest_edge), self.info
        grid = grid_for(_LARGE_EDGE, _LARGE_EDGE, media, info, "media_config.longest_edge")
        side = math.isqrt(min(count_rows(grid, info), self._max_rows))
        media.data = blank_image(*[side * info.resizing.token_edge] * 2)
        return media


def blank_image(width: int, height: int) -> bytes:
    from PIL import Image

    Image.new("RGB", (width, height)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()
