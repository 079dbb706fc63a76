"""The vision tower of Idefics3 and SmolVLM."""

from typing import Any

import torch
from torch import Tensor, nn

from splitserve.v1.media_pb2 import Media, MediaInfo, Tiling

from ....core.config.server import MediaConfig
from ....core.multimodal.grids import edge_of
from ....core.multimodal.images import read_image
from .tower import Tower, blank_image


class TileTower(Tower):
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
        return Media(data=blank_image(edge, edge), longest_edge=config.longest_edge)

    def _encode(self, module: Any, media: Media) -> Tensor:
        """A tile at a time, which bounds the memory."""
        size = {"longest_edge": edge_of(self.info.tiling, media)}
        size = size if self._processor.do_image_splitting else self._processor.size
        (tiles,) = self._processor([[read_image(media.data)]], size=size)["pixel_values"]
        seen = (module.vision_model(self._floats(tile[None]))[0] for tile in tiles)
        return torch.cat([module.connector(each)[0] for each in seen])
