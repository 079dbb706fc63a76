"""Quantizing a checkpoint into the layouts that quantized ones are published in."""

import shutil
import zlib
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tiny import edit_config

# Tiny checkpoints that each format's own library wrote, with the scripts beside this folder
STORED = Path(__file__).parents[1] / "models" / "formats" / "stored"
K_QUANTS = STORED / "gguf" / "llama-Q4_K_M-00001-of-00002.gguf"


def _compressed(strategy, block=None):
    weights = {"type": "float", "num_bits": 8, "strategy": strategy, "block_structure": block}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": False, "desc_act": False}
FORMATS = {
    "fp8, by tensor": {"quant_method": "fp8", "activation_scheme": "static"},
    "fp8, by block": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [48, 64]},
    "fbgemm": {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0},
    "compressed, by tensor": _compressed("tensor"),
    "compressed, by channel": _compressed("channel"),
    "compressed, by block": _compressed("block", [32, 32]),
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"},
    "gptq": _GPTQ,
    "gptq, v2": _GPTQ | {"checkpoint_format": "gptq_v2", "group_size": 32},
    "gptq, symmetric rows": _GPTQ | {"sym": True, "group_size": -1},
    "gptq, desc_act": _GPTQ | {"desc_act": True, "group_size": 32},
}
# The name of the scales, and how many rows and columns share one. None is all.
_FP8_SCALES = {
    "fp8, by tensor": ("weight_scale", None, None),
    "fp8, by block": ("weight_scale_inv", 48, 64),
    "fbgemm": ("weight_scale", 1, None),
    "compressed, by tensor": ("weight_scale", None, None),
    "compressed, by channel": ("weight_scale", 1, None),
    "compressed, by block": ("weight_scale", 32, 32),
}
_LEFT_ALONE = ("embed_tokens", "lm_head", "gate")


def quantize(source, folder, form):
    """Two new folders: the quantized checkpoint, and one that has its weights in float32."""
    packed, plain = {}, {}
    for name, tensor in load_file(source / "model.safetensors").items():
        module = name.rpartition(".")[0]
        if tensor.dim() != 2 or module.endswith(_LEFT_ALONE):
            packed[name], plain[name] = tensor, tensor.float()
            continue
        convert = _to_fp8 if form in _FP8_SCALES else _to_four_bits
        tensors, plain[name] = convert(tensor.float(), form, module)
        packed |= {f"{module}.{key}": each.contiguous() for key, each in tensors.items()}
    for name, tensors in (("packed", packed), ("plain", plain)):
        shutil.copytree(source, folder / name)
        save_file(tensors, folder / name / "model.safetensors")
    return edit_config(folder / "packed", quantization_config=FORMATS[form]), folder / "plain"


def _generator(seed):
    return torch.Generator().manual_seed(zlib.crc32(seed.encode()))


def _to_fp8(weight, form, module):
    name, *block = _FP8_SCALES[form]
    rows, columns = (torch.arange(n) // (k or n) for n, k in zip(weight.shape, block, strict=True))
    spread = 1 + torch.rand(rows[-1] + 1, columns[-1] + 1, generator=_generator(module))
    scales = (weight.abs().max() / 440 * spread).bfloat16()
    each = scales.float()[rows][:, columns]
    values = (weight / each).to(torch.float8_e4m3fn)
    shapes = {"fp8, by tensor": (), "compressed, by tensor": (1,)}
    scales = scales.view(shapes.get(form, scales.shape))
    scales = scales if form.startswith("compressed") else scales.float()
    return {"weight": values, name: scales, "input_scale": torch.ones(1)}, values.float() * each


def _to_four_bits(weight, form, module):
    config, (num_outputs, num_inputs) = FORMATS[form], weight.shape
    groups = torch.arange(num_inputs) // (config["group_size"] % (1 << 30))
    if config.get("desc_act"):  # matrices with one input have one order
        groups = groups[torch.randperm(num_inputs, generator=_generator(module.rpartition(".")[0]))]
    shape, generator = (int(groups.max()) + 1, num_outputs), _generator(module)
    scales = (weight.std() / 4 * (1 + torch.rand(shape, generator=generator))).half()
    zeros = torch.full(shape, 8)
    if not config.get("sym"):
        zeros = torch.randint(6, 10, shape, generator=generator)
        zeros[0, :2] = torch.tensor([0, 15])
    values = (weight.T / scales[groups] + zeros[groups]).round().clamp(0, 15).long()
    if config["quant_method"] == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        tensors = {"qweight": _words(values, order), "qzeros": _words(zeros, order)}
    else:
        zeros_as_stored = zeros if "checkpoint_format" in config else zeros - 1
        tensors = {"qweight": _words(values.T).T, "qzeros": _words(zeros_as_stored)}
        tensors["g_idx"] = groups.int()
    plain = (values - zeros[groups]) * scales[groups].float()
    return tensors | {"scales": scales}, plain.T.contiguous()


def _words(nibbles, order=range(8)):
    """Along the last axis. `order` says which of eight goes into each place, from the lowest."""
    return sum(nibbles[:, index::8] * 16**place for place, index in enumerate(order)).int()
