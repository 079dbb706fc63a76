"""Writes the tiny checkpoints in stored/ with compressed-tensors and ModelOpt.

Run it with a Python that has `pip install compressed-tensors nvidia-modelopt accelerate`. Each
folder also gets transformers' float32 logits, for the weights as its own library dequantizes them.
"""

import shutil
from pathlib import Path

import compressed_tensors.quantization as ct
import modelopt.torch.quantization as mtq
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor
from safetensors.torch import load_file, save_file

STORED = Path(__file__).with_name("stored")
SIZES = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
PROMPT = torch.randint(64, (1, 12), generator=torch.Generator().manual_seed(0))


def new_model():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, architectures=["LlamaForCausalLM"])
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def compress(preset, folder):
    model, scheme = new_model(), ct.preset_name_to_scheme(preset, ["Linear"])
    config = ct.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    ct.apply_quantization_config(model, config)
    for module in (each for each in model.modules() if hasattr(each, "weight_scale")):
        groups = module.weight.data.unflatten(1, (module.weight_scale.shape[1], -1))
        whole = None
        if hasattr(module, "weight_global_scale"):
            whole = module.weight_global_scale.data = generate_gparam(*groups.aminmax())
            module.input_global_scale.data.fill_(1)
        scales, zeros = calculate_qparams(*groups.aminmax(dim=2), scheme.weights, whole)
        module.weight_scale.data.copy_(scales)
        if not scheme.weights.symmetric:
            module.weight_zero_point.data.copy_(zeros)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    own = BaseCompressor.get_value_from_registry(compressor.quantization_config.format)

    def dequantize(tensors):
        scales, packed = tensors["weight_scale"], tensors.get("weight_packed")
        if packed is None or packed.dtype != torch.uint8:
            return own.decompress(tensors | {"weight_scale": scales.float()}, scheme)["weight"]
        # Its `decompress` would round to bfloat16.
        values = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
        scales, whole = (
            own._decompress_scale(scales, torch.float32),
            tensors.get("weight_global_scale"),
        )
        return ct.dequantize(values, scales, args=scheme.weights, global_scale=whole)

    return dequantize


def export(config, folder):
    export_hf_checkpoint(mtq.quantize(new_model(), config, lambda m: m(PROMPT)), export_dir=folder)

    def dequantize(tensors):
        weight, scales = tensors["weight"], tensors["weight_scale"]
        if weight.dtype != torch.uint8:
            return FP8QTensor(weight.shape, torch.float32, weight).dequantize(scale=scales)
        shape = torch.Size([len(weight), 2 * weight.shape[1]])
        return NVFP4QTensor(shape, torch.float32, weight).dequantize(
            scale=scales, double_scale=tensors["weight_scale_2"], block_sizes={-1: 16}
        )

    return dequantize


def write(name, quantize, scheme):
    shutil.rmtree(folder := STORED / name, ignore_errors=True)
    dequantize = quantize(scheme, folder)
    (folder / "generation_config.json").unlink()
    stored, model = load_file(folder / "model.safetensors"), new_model().float()
    for module_name, module in model.named_modules():
        prefix = f"{module_name}."
        own = {k.removeprefix(prefix): x for k, x in stored.items() if k.startswith(prefix)}
        if "weight_scale" in own:
            module.weight.data.copy_(dequantize(own))
    expected = {"prompt": PROMPT[0], "logits": model(PROMPT).logits[0, -3:].clone()}
    save_file(expected, folder / "expected.safetensors")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for preset in ("W4A16", "W4A16_ASYM", "W8A8", "W8A16", "NVFP4", "MXFP4A16"):
        write(preset, compress, preset)
    write("modelopt-FP8", export, mtq.FP8_DEFAULT_CFG)
    write("modelopt-NVFP4", export, mtq.NVFP4_DEFAULT_CFG)
