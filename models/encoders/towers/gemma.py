"""The vision towers of Gemma 3 and Gemma 4."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from splitserve.v1.media_pb2 import (
    RESIZE_RULE_SQUARE,
    RESIZE_RULE_TOKEN_BUDGET,
    ImageText,
    Media,
    MediaInfo,
    Resizing,
)

from ....core.config.server import MediaConfig
from ....core.multimodal.grids import token_budget_for
from ....core.multimodal.images import read_image
from .tower import Tower, blank_image

_TOKEN_BUDGETS = (70, 140, 280, 560, 1120)  # that Gemma 4 was trained with


class Gemma3Tower(Tower):
    _renames = ((r"^vision_tower\.vision_model\.", "vision_tower."),)

    def _describe(self) -> MediaInfo:
        from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil

        self._processor = self._open_processor(Gemma3ImageProcessorPil)
        hf, side = self._hf, math.isqrt(self._hf.mm_tokens_per_image)
        texts = {token_id: text for text, token_id in self._checkpoint.vocabulary()[1].items()}
        start, image, end = (
            texts[i] for i in (hf.boi_token_id, hf.image_token_id, hf.eoi_token_id)
        )
        edge = hf.vision_config.image_size // side
        return MediaInfo(
            placeholder_id=hf.image_token_id,
            resizing=Resizing(rule=RESIZE_RULE_SQUARE, token_edge=edge, longest_edge=side * edge),
            image_text=ImageText(
                marker=start, before=f"\n\n{start}", placeholder=image, after=f"{end}\n\n"
            ),
            max_bidirectional_tokens=side**2,
        )

    def _build(self) -> nn.Module:
        from transformers import AutoModel
        from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector

        tower = AutoModel.from_config(self._hf.vision_config, dtype=torch.float32)
        projector = Gemma3MultiModalProjector(self._hf)
        return nn.ModuleDict({"vision_tower": tower, "multi_modal_projector": projector})

    def _encode(self, module: Any, media: Media) -> Tensor:
        inputs = self._processor(read_image(media.data), do_pan_and_scan=False)
        seen = module.vision_tower(self._floats(inputs["pixel_values"]))
        return module.multi_modal_projector(seen.last_hidden_state)[0]


class Gemma4Tower(Tower):
    def _describe(self) -> MediaInfo:
        from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil

        self._processor = processor = self._open_processor(Gemma4ImageProcessorPil)
        is_bidirectional = bool(self._config.bidirectional_layers)
        resizing = Resizing(
            rule=RESIZE_RULE_TOKEN_BUDGET,
            token_edge=processor.patch_size * processor.pooling_kernel_size,
            token_budgets=[each for each in _TOKEN_BUDGETS if each <= processor.max_soft_tokens],
            start_ids=[self._hf.boi_token_id],
            end_ids=[self._hf.eoi_token_id],
        )
        return MediaInfo(
            placeholder_id=self._hf.image_token_id,
            resizing=resizing,
            max_bidirectional_tokens=processor.max_soft_tokens if is_bidirectional else 0,
        )

    def _build(self) -> nn.Module:
        from transformers.models.gemma4 import modeling_gemma4 as code

        tower = code.Gemma4VisionModel(vision := self._hf.vision_config)
        projector = code.Gemma4MultimodalEmbedder(vision, self._hf.text_config)
        return nn.ModuleDict({"vision_tower": tower, "embed_vision": projector})

    def _largest_input(self, config: MediaConfig) -> Media:
        """Every image is scaled to the budget, and one with two rows fills all of it."""
        media, resizing = Media(longest_edge=config.longest_edge), self.info.resizing
        columns = token_budget_for(resizing, media) // 2
        media.data = blank_image(columns * resizing.token_edge, 2 * resizing.token_edge)
        return media

    def _encode(self, module: Any, media: Media) -> Tensor:
        budget = token_budget_for(self.info.resizing, media)
        inputs = self._processor(read_image(media.data), max_soft_tokens=budget)
        pixels, places = inputs["pixel_values"], inputs["image_position_ids"]
        count = int((places[0, :, 0] >= 0).sum())  # the rest is padding
        seen = module.vision_tower(self._floats(pixels[:, :count]), self._ints(places[:, :count]))
        return module.embed_vision(seen.last_hidden_state)
