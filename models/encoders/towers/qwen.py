"""The vision towers of Qwen2-VL, Qwen3-VL and Qwen3.5."""

import importlib
import math
from typing import Any

import torch
from torch import Tensor, nn

from splitserve.v1.media_pb2 import Media, MediaInfo, Patching

from ....core.config.server import MediaConfig
from ....core.multimodal.grids import max_pixels_for
from ....core.multimodal.images import read_image
from .tower import Tower, blank_image

MODULES = {
    "qwen2_vl": "Qwen2VisionTransformerPretrainedModel",
    "qwen3_vl": "Qwen3VLVisionModel",
    "qwen3_vl_moe": "Qwen3VLMoeVisionModel",
    "qwen3_5": "Qwen3_5VisionModel",
    "qwen3_5_moe": "Qwen3_5MoeVisionModel",
}


class QwenTower(Tower):
    def _describe(self) -> MediaInfo:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import (
            Qwen2VLImageProcessorPil,
        )

        self._processor = self._open_processor(Qwen2VLImageProcessorPil)
        patching = Patching(
            token_edge=self._processor.patch_size * self._processor.merge_size,
            min_pixels=self._processor.size["shortest_edge"],
            max_pixels=self._processor.size["longest_edge"],
        )
        return MediaInfo(
            placeholder_id=self._hf.image_token_id,
            patching=patching,
            num_deepstack=self._config.num_deepstack,
        )

    def _build(self) -> nn.Module:
        kind = self._hf.model_type
        code = importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
        return nn.ModuleDict({"visual": getattr(code, MODULES[kind])(self._hf.vision_config)})

    def _largest_input(self, config: MediaConfig) -> Media:
        media, patching = Media(longest_edge=config.longest_edge), self.info.patching
        count = min(max_pixels_for(patching, media) // patching.token_edge**2, self._max_rows)
        side = math.isqrt(count)  # a square may fall short of the most tokens
        grid = max(((rows, count // rows) for rows in range(side, side // 8, -1)), key=math.prod)
        media.data = blank_image(*(patching.token_edge * each for each in grid))
        return media

    def _encode(self, module: Any, media: Media) -> Tensor:
        patching = self.info.patching
        size = {
            "shortest_edge": patching.min_pixels,
            "longest_edge": max_pixels_for(patching, media),
        }
        inputs = self._processor([read_image(media.data)], size=size)
        pixels, grid = self._floats(inputs["pixel_values"]), self._ints(inputs["image_grid_thw"])
        seen = module.visual(pixels, grid, return_dict=True)
        return torch.cat([seen.pooler_output, *(seen.get("deepstack_features") or ())], dim=1)
