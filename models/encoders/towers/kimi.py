"""MoonViT, the vision tower of Kimi K2.5.

transformers' image processor for it needs torchvision, so its few steps are done here.
"""

import re
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Size, Tensor, nn

from splitserve.v1.media_pb2 import RESIZE_RULE_PADDED, Media, MediaInfo, Resizing

from ....core.multimodal.grids import size_before_padding
from ....core.multimodal.images import read_image
from ...weights.reader import Weights
from .tower import Tower

_DEFAULTS: dict[str, Any] = {
    "size": {"max_height": 512},  # in patches
    "max_patches": 16384,
    "patch_size": 14,
    "merge_size": 2,
    "rescale_factor": 1 / 255,
    "image_mean": 0.5,
    "image_std": 0.5,
}
_FIXED = {"do_resize": True, "do_rescale": True, "do_normalize": True, "resample": 3}  # bicubic
_QKV = re.compile(r"attn\.([qkv])_proj")


class KimiTower(Tower):
    _renames = (
        (r"(?<=blocks\.)(\d+\.(norm|mlp\.fc))1\.", r"\g<1>2."),
        (r"(?<=blocks\.)(\d+\.(norm|mlp\.fc))0\.", r"\g<1>1."),
        (r"\.wo\.", ".attn.proj."),
        (r"\.encoder\.", "."),
        (r"\.blocks\.", ".layers."),
        (r"\.pos_emb\.weight", ".pos_emb.position_embeddings"),
        (r"\.proj\.0\.", ".in_proj."),
        (r"\.proj\.2\.", ".out_proj."),
    )

    def _describe(self) -> MediaInfo:
        from transformers import ImageProcessingMixin

        given, _ = ImageProcessingMixin.get_image_processor_dict(self._checkpoint.folder)
        self._options = options = _DEFAULTS | _FIXED | given
        if changed := [key for key, value in _FIXED.items() if options[key] != value]:
            raise ValueError(f"its image processor has {changed[0]}: {options[changed[0]]}")
        edge = options["patch_size"]
        resizing = Resizing(
            rule=RESIZE_RULE_PADDED,
            token_edge=edge * options["merge_size"],
            longest_edge=edge * options["size"]["max_height"],
            patch_edge=edge,
            max_patches=options["max_patches"],
        )
        return MediaInfo(placeholder_id=self._hf.image_token_id, resizing=resizing)

    def _build(self) -> nn.Module:
        from transformers.models.kimi_k25 import modeling_kimi_k25 as code

        tower = code.Kimi_K25VisionModel(self._hf.vision_config)
        projector = code.Kimi_K25MultimodalProjection(self._hf)
        return nn.ModuleDict({"vision_tower": tower, "mm_projector": projector})

    def _read(self, weights: Weights, names: dict[str, str], key: str, shape: Size) -> Tensor:
        """As published, Q, K and V are one matrix, in which RoPE turns neighbouring rows."""
        if key in names or not (part := _QKV.search(key)):
            return super()._read(weights, names, key, shape)
        fused_shape = Size([3 * shape[0], *shape[1:]])
        fused = super()._read(weights, names, _QKV.sub("wqkv", key), fused_shape)
        own = fused.chunk(3)["qkv".index(part[1])]
        by_pair = own.unflatten(0, (self._hf.vision_config.num_attention_heads, -1, 2))
        return own if part[1] == "v" else by_pair.transpose(1, 2).reshape(shape)

    def _encode(self, module: Any, media: Media) -> Tensor:
        image, resizing, options = read_image(media.data), self.info.resizing, self._options
        width, height = size_before_padding(image.width, image.height, resizing, media)
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None]
        pixels = F.interpolate(pixels, (height, width), mode="bicubic", antialias=True)
        pixels = F.pad(pixels, (0, -width % resizing.token_edge, 0, -height % resizing.token_edge))
        mean, std = (torch.tensor(options[f"image_{x}"]).view(-1, 1, 1) for x in ("mean", "std"))
        pixels, edge = (pixels[0] * options["rescale_factor"] - mean) / std, resizing.patch_edge
        patches = pixels.unfold(1, edge, edge).unfold(2, edge, edge).permute(1, 2, 0, 3, 4)
        grid = self._ints([[1, *patches.shape[:2]]])
        seen = module.vision_tower(self._floats(patches.flatten(0, 1)), grid)
        return module.mm_projector(seen.pooler_output)[:, 0]
