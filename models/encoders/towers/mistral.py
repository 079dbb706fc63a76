"""Pixtral, the vision tower of Mistral 3."""

from typing import Any

import torch
from torch import Tensor, nn

from splitserve.v1.media_pb2 import RESIZE_RULE_LONGEST_EDGE, Media, MediaInfo, Resizing

from ....core.multimodal.grids import longest_edge_for
from ....core.multimodal.images import read_image
from .tower import Tower


class PixtralTower(Tower):
    def _describe(self) -> MediaInfo:
        from transformers.models.pixtral.image_processing_pil_pixtral import (
            PixtralImageProcessorPil,
        )

        self._processor = self._open_processor(PixtralImageProcessorPil)
        own = self._checkpoint.read_json_if_any("processor_config.json")
        _, ids = self._checkpoint.vocabulary()
        resizing = Resizing(
            rule=RESIZE_RULE_LONGEST_EDGE,
            token_edge=self._hf.vision_config.patch_size * self._hf.spatial_merge_size,
            longest_edge=self._processor.size["longest_edge"],
            row_break_ids=[ids[own.get("image_break_token", "[IMG_BREAK]")]],
            end_ids=[ids[own.get("image_end_token", "[IMG_END]")]],
        )
        return MediaInfo(placeholder_id=self._hf.image_token_id, resizing=resizing)

    def _build(self) -> nn.Module:
        from transformers import AutoModel
        from transformers.models.mistral3.modeling_mistral3 import Mistral3MultiModalProjector

        tower = AutoModel.from_config(self._hf.vision_config, dtype=torch.float32)
        projector = Mistral3MultiModalProjector(self._hf)
        return nn.ModuleDict({"vision_tower": tower, "multi_modal_projector": projector})

    def _encode(self, module: Any, media: Media) -> Tensor:
        resizing, layers = self.info.resizing, self._hf.vision_feature_layer
        size = {"longest_edge": longest_edge_for(resizing, media)}
        inputs = self._processor(read_image(media.data), size=size, patch_size=resizing.token_edge)
        pixels, sizes = self._floats(inputs["pixel_values"]), inputs["image_sizes"]
        # Every layer's output would take a gigabyte, and published models need only the last.
        seen = module.vision_tower(pixels, sizes, output_hidden_states=layers != -1)
        outputs = seen.hidden_states or [seen.last_hidden_state]
        chosen = [outputs[i][0] for i in ([layers] if isinstance(layers, int) else layers)]
        return module.multi_modal_projector(torch.cat(chosen, dim=1), sizes)
