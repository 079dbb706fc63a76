"""Tiny models with this year's vision towers, and what their own processors make of a chat."""

import ast
import atexit
import copy
import functools
import importlib.resources
import json
import math
import shutil
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from unittest import mock

import media
import numpy as np
import pytest
import tiny
import torch
import transformers
import variants
from safetensors.torch import load_file, save_file

TEXT = "What is in these?"
IMAGE, START, END, OTHER = range(media.IMAGE_ID, media.IMAGE_ID + 4)  # as `_TOKENS` lists them
_SIZES = {"hidden_size": 48, "intermediate_size": 40, "initializer_range": 0.2}
_VIT = _SIZES | {"num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
_QWEN = {
    "vision_config": _SIZES
    | {"depth": 3, "num_heads": 2, "patch_size": 8, "num_position_embeddings": 16}
    | {"out_hidden_size": 64, "deepstack_visual_indexes": [0, 2]},
    "vision_start_token_id": START,
    "vision_end_token_id": END,
    "video_token_id": OTHER,
}
_QWEN3_VL = {"num_hidden_layers": 4, "head_dim": 32}
_QWEN3_VL["rope_parameters"] = variants.rope("default", mrope_section=[8, 5, 3])
_QWEN3_5 = {
    "rope_parameters": variants.rope("default", mrope_section=[3, 3, 2], partial_rotary_factor=0.5)
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}


def text_of(family, **changes):
    return {"model_type": family} | (variants.FAMILIES | variants.HYBRIDS)[family] | changes


CONFIGS = {
    "qwen3_vl": _QWEN | {"text_config": _QWEN3_VL, "tie_word_embeddings": True},
    "qwen3_vl_moe": _QWEN | {"text_config": _QWEN3_VL | _EXPERTS | {"mlp_only_layers": [1]}},
    "qwen3_5": _QWEN | {"text_config": text_of("qwen3_5_text", **_QWEN3_5)},
    "qwen3_5_moe": _QWEN | {"text_config": text_of("qwen3_5_moe_text", **_QWEN3_5)},
    "mistral3": {
        "text_config": text_of("mistral"),
        "vision_config": _VIT | {"model_type": "pixtral", "image_size": 96},
        "multimodal_projector_bias": True,
        "tie_word_embeddings": False,
    },
    "gemma3": {
        "text_config": text_of("gemma3_text"),
        "vision_config": _VIT | {"image_size": 80, "vision_use_head": False},
        "mm_tokens_per_image": 25,
        "boi_token_index": START,
        "eoi_token_index": END,
    },
    "gemma4": {
        "text_config": text_of("gemma4_text", use_bidirectional_attention="vision"),
        "vision_config": _VIT
        | {"num_key_value_heads": 1, "head_dim": 24, "pooling_kernel_size": 2}
        | {"position_embedding_size": 160, "use_clipped_linears": True, "standardize": True},
        "boi_token_id": START,
        "eoi_token_id": END,
        "video_token_id": OTHER,
    },
    "kimi_k25": {
        "text_config": text_of("deepseek_v3"),
        "vision_config": _VIT | {"pos_emb_height": 6, "pos_emb_width": 6},
        "projection_hidden_size": 48,
        "video_token_id": OTHER,
        "tie_word_embeddings": False,
    },
}
# The processor's class, the image processor's with its options, and what a template writes.
_PROCESSORS = {
    "qwen3": (
        "qwen3_vl.Qwen3VLProcessor",
        "qwen2_vl.Qwen2VLImageProcessorPil",
        {"patch_size": 8, "size": {"shortest_edge": 32**2, "longest_edge": 90**2}},
        "<start><image><end>",
    ),
    "mistral3": (
        "pixtral.PixtralProcessor",
        "pixtral.PixtralImageProcessorPil",
        {"patch_size": 8, "size": {"longest_edge": 96}},
        "<image>",
    ),
    "gemma3": ("gemma3.Gemma3Processor", "gemma3.Gemma3ImageProcessorPil", {"size": 80}, "<start>"),
    "gemma4": (
        "gemma4.Gemma4Processor",
        "gemma4.Gemma4ImageProcessorPil",
        {"patch_size": 8, "pooling_kernel_size": 2, "max_soft_tokens": 70},
        "<image>",
    ),
    "kimi_k25": (
        "kimi_k25.Kimi_K25Processor",
        None,
        {"patch_size": 8, "max_patches": 80, "size": {"max_height": 16, "max_width": 16}},
        "<start><image><end>",
    ),
}
_TOKENS = {"image": "<image>", "boi": "<start>", "eoi": "<end>", "boa": "<boa>", "eoa": "<eoa>"}
_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]\n\n{% for p in m.content %}"
    "{{ 'MARK' if p.type == 'image' else p.text }}{% endfor %}\n{% endfor %}[assistant] "
)


def _processor_of(name):
    return _PROCESSORS["qwen3" if name.startswith("qwen3") else name]


def _class(path, kind):
    """Pixtral's processor imports a function from a module that needs torchvision."""
    package, name = path.split(".")
    pixtral = "transformers.models.pixtral.image_processing_{}pixtral"
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, pixtral.format(""), import_module(pixtral.format("pil_")))
        return getattr(import_module(f"transformers.models.{package}.{kind}_{package}"), name)


def write(folder, name, is_as_published=True, **changes):
    """With the names and shapes that the published weights have, or else transformers' own."""
    keys = copy.deepcopy(CONFIGS[name] | changes)
    keys["text_config"] = tiny.SIZES | {"initializer_range": 0.1} | keys["text_config"]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **keys)
    config.image_token_id = IMAGE
    model = tiny.vary(transformers.AutoModelForImageTextToText.from_config(config))
    for key, tensor in model.state_dict().items():
        if key.endswith(("_min", "_max")):  # Gemma 4's clipping
            tensor.fill_(2.0 if key.endswith("_max") else -2.0)
        elif ".std_" in key:  # which start as whatever memory held
            tensor.uniform_(0.5, 1.5)
        elif "language_model" not in key and tensor.dim() > 1:  # some start as zeros or ones
            tensor.normal_(std=0.15)
    is_original = is_as_published and not name.startswith("qwen3")
    model.save_pretrained(folder, save_original_format=is_original)
    if is_as_published and name == "qwen3_vl_moe":  # each matrix is [in, out]
        tensors = load_file(file := folder / "model.safetensors")
        tensors |= {k: x.mT.contiguous() for k, x in tensors.items() if ".experts." in k}
        save_file(tensors, file)
    *_, options, mark = _processor_of(name)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tiny.write_tokenizer(folder))
    special = [*_TOKENS.values(), "[IMG_BREAK]", "[IMG_END]"]
    tokenizer.add_special_tokens({"additional_special_tokens": special})
    tokenizer.add_tokens(["\n" * count for count in (2, 3, 4)])  # as Gemma has them
    tokenizer.chat_template = _TEMPLATE.replace("MARK", mark)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(options))
    return folder


@functools.cache
def folder_of(name):
    """Tests share it, so none may change it."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    return write(folder, name)


@functools.cache
def kimis_resize():
    """transformers' own function, out of a module that cannot be imported without torchvision."""
    file = (
        importlib.resources.files("transformers") / "models/kimi_k25/image_processing_kimi_k25.py"
    )
    tree, names = ast.parse(file.read_text()), {"math": math}
    tree.body = [node for node in tree.body if getattr(node, "name", "") == "navit_resize"]
    exec(compile(tree, str(file), "exec"), names)
    return names["navit_resize"]


class _KimiImages(transformers.BaseImageProcessor):
    """Stands in for the one that needs torchvision."""

    merge_size = 2
    model_input_names = ("pixel_values", "image_grid_thw")

    def __init__(self, patch_size, max_patches, size):
        self._edge, self._limits = patch_size, (max_patches, size["max_height"])

    def __call__(self, images, **options):
        edge, patches, grids = self._edge, [], []
        for image in transformers.image_utils.make_flat_list_of_images(images):
            size, padded = kimis_resize()(image.height, image.width, edge, 2, *self._limits)
            pixels, whole = (
                torch.tensor(np.array(image)).movedim(2, 0)[None],
                torch.zeros(3, *padded),
            )
            pixels = torch.nn.functional.interpolate(pixels, size, mode="bicubic", antialias=True)
            whole[:, : size[0], : size[1]] = pixels[0]
            patches += [p / 127.5 - 1 for row in whole.split(edge, 1) for p in row.split(edge, 2)]
            grids.append([1, padded[0] // edge, padded[1] // edge])
        data = {"pixel_values": torch.stack(patches), "image_grid_thw": torch.tensor(grids)}
        return transformers.BatchFeature(data)


@functools.cache
def processor_of(folder):
    """Without its parts for video and sound, which need torchvision."""
    name = json.loads((folder / "config.json").read_text())["model_type"]
    kind, images_kind, options, _ = _processor_of(name)
    named = {f"{key}_token": token for key, token in _TOKENS.items()}
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(
        folder, model_specific_special_tokens=named, pad_token="<eos>"
    )
    if images_kind:
        images = _class(images_kind, "image_processing_pil").from_pretrained(folder)
    else:
        images = _KimiImages(**options)
    more = {
        "mistral3": {"patch_size": 8, "spatial_merge_size": 2, "image_token": "<image>"},
        "gemma3": {"image_seq_length": 25},
        "gemma4": {"feature_extractor": None, "video_processor": None},
    }.get(name, {})
    with mock.patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
        return _class(kind, "processing")(image_processor=images, tokenizer=tokenizer, **more)


def inputs_for(folder, images, text=TEXT):
    """transformers' inputs for a chat."""
    processor = processor_of(folder)
    content = [*[{"type": "image"}] * len(images), {"type": "text", "text": text}]
    messages = [{"role": "user", "content": content}]
    prompt = processor.tokenizer.apply_chat_template(messages, tokenize=False)
    return dict(
        processor(text=[prompt], images=[list(images)] if images else None, return_tensors="pt")
    )
