"""Vision towers, with their image processors."""

import io
import math
from typing import Any

import torch
from torch import Tensor, nn

from splitserve.v1.media_pb2 import Media, MediaInfo, Patching, Tiling

from ...core.config.server import MediaConfig
from ...core.multimodal.grids import edge_of, max_pixels_for
from ...core.multimodal.images import read_image
from .encoder import Encoder


class TileTower(Encoder):
    """The vision tower of Idefics3 and SmolVLM."""

    def _describe(self) -> MediaInfo:
        from transformers.models.idefics3.image_processing_pil_idefics3 import (
            Idefics3ImageProcessorPil as Processor,
        )

        self._processor: Any = Processor.from_pretrained(self._checkpoint.folder)
        vision, tile_edge = self._hf.vision_config, self._processor.max_image_size["longest_edge"]
        splits = self._processor.do_image_splitting
        tiling = Tiling(
            longest_edge=self._processor.size["longest_edge"] if splits else tile_edge,
            tile_edge=tile_edge,
            tokens_per_tile=(tile_edge // vision.patch_size // self._hf.scale_factor) ** 2,
        )
        return MediaInfo(placeholder_id=self._hf.image_token_id, tiling=tiling)

    def _build(self) -> nn.Module:
        from transformers.models.idefics3 import modeling_idefics3 as code

        tower = code.Idefics3VisionTransformer(self._hf.vision_config)
        return nn.ModuleDict({"vision_model": tower, "connector": code.Idefics3Connector(self._hf)})

    def _largest_input(self, config: MediaConfig) -> Media:
        """Any square is scaled to as many tiles as there can be."""
        edge = self.info.tiling.tile_edge
        return Media(data=_blank_image(edge, edge), longest_edge=config.longest_edge)

    def _stored_name(self, key: str) -> str:
        return f"model.{key}"

    def _encode(self, module: Any, media: Media) -> Tensor:
        """A tile at a time, which bounds the memory."""
        size = {"longest_edge": edge_of(self.info.tiling, media)}
        size = size if self._processor.do_image_splitting else self._processor.size
        (tiles,) = self._processor([[read_image(media.data)]], size=size)["pixel_values"]
        seen = (module.vision_model(self._floats(tile[None]))[0] for tile in tiles)
        return torch.cat([module.connector(each)[0] for each in seen])


class PatchTower(Encoder):
    """The vision tower of Qwen2-VL."""

    def _describe(self) -> MediaInfo:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import (
            Qwen2VLImageProcessorPil as Processor,
        )

        self._processor: Any = Processor.from_pretrained(self._checkpoint.folder)
        patching = Patching(
            token_edge=self._processor.patch_size * self._processor.merge_size,
            min_pixels=self._processor.size["shortest_edge"],
            max_pixels=self._processor.size["longest_edge"],
        )
        return MediaInfo(placeholder_id=self._hf.image_token_id, patching=patching)

    def _build(self) -> nn.Module:
        from transformers.models.qwen2_vl import modeling_qwen2_vl as code

        return code.Qwen2VisionTransformerPretrainedModel(self._hf.vision_config)

    def _largest_input(self, config: MediaConfig) -> Media:
        media, patching = Media(longest_edge=config.longest_edge), self.info.patching
        count = min(max_pixels_for(patching, media) // patching.token_edge**2, self._max_rows)
        side = math.isqrt(count)  # a square may fall short of the most tokens
        grid = max(((rows, count // rows) for rows in range(side, side // 8, -1)), key=math.prod)
        media.data = _blank_image(*(patching.token_edge * each for each in grid))
        return media

    def _encode(self, module: Any, media: Media) -> Tensor:
        patching = self.info.patching
        size = {
            "shortest_edge": patching.min_pixels,
            "longest_edge": max_pixels_for(patching, media),
        }
        inputs = self._processor([read_image(media.data)], size=size)
        grid = torch.tensor(inputs["image_grid_thw"], device=self._device)
        return module(self._floats(inputs["pixel_values"]), grid, return_dict=True).pooler_output


def _blank_image(width: int, height: int) -> bytes:
    from PIL import Image

    Image.new("RGB", (width, height)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()
