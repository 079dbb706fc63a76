"""Checkpoints that compressed-tensors and ModelOpt wrote, and gpt-oss's experts."""

import json
import shutil

import pytest
import tiny
import torch
from engines import load, logits_after
from published import STORED
from safetensors.torch import load_file, save_file
from shards import Ranks
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from splitserve.core.config.parallel import ParallelConfig
from splitserve.core.utils.errors import SetupError
from splitserve.models.config.checkpoint import Checkpoint
from splitserve.models.config.decoder_config import Experts, Names
from splitserve.models.config.packing import read_packing
from splitserve.models.weights.quantized import read_quantized
from splitserve.models.weights.reader import Weights
from splitserve.models.weights.slices import Slice
from splitserve.models.weights.stacked_experts import split_experts

FORMS = ["W4A16", "W4A16_ASYM", "W8A8", "W8A16", "NVFP4", "MXFP4A16"]
FORMS += ["modelopt-FP8", "modelopt-NVFP4"]
each_form = pytest.mark.parametrize("form", FORMS)


def assert_matches(form, compute, atol=3e-5):
    expected = load_file(STORED / form / "expected.safetensors")
    logits = compute(expected["prompt"].tolist())
    torch.testing.assert_close(logits, expected["logits"][-len(logits) :], atol=atol, rtol=0)


def last_logits(model):
    return lambda prompt: torch.stack(logits_after(model, prompt, 2))


def rewrite(form, folder, change):
    shutil.copytree(STORED / form, folder, dirs_exist_ok=True)
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return folder


@each_form
@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_it_matches_its_own_librarys_dequantized_weights(form, kernels):
    assert_matches(form, last_logits(load(STORED / form, kernels, "float32")))


@pytest.mark.parametrize("form", ["W4A16", "W8A8", "NVFP4"])
def test_so_it_does_with_triton(form):
    assert_matches(form, last_logits(load(STORED / form, "triton", "float32")))


@each_form
def test_in_its_own_dtype_it_is_close_and_stays_packed(form):
    """Logits reach 3, and the inputs of each product are rounded to eight bits."""
    assert_matches(form, last_logits(load(STORED / form)), atol=0.15)
    stored_bytes = (STORED / form / "model.safetensors").stat().st_size
    for kernels in ("auto", "reference", "triton"):
        assert load(STORED / form, kernels, "float16").parameters.size_bytes <= 1.15 * stored_bytes


@each_form
def test_so_do_its_shards(form):
    """A rank's heads are half of a group of 128."""
    ranks = Ranks(STORED / form, ParallelConfig(2))
    assert_matches(form, lambda prompt: ranks.logits([prompt])[0])
    assert ranks.digest == load(STORED / form, dtype="float32").digest


@each_form
def test_so_do_experts_that_are_each_a_copy_of_its_mlp(form, tmp_path):
    def as_experts(tensors):
        for name in [name for name in tensors if ".mlp." in name]:
            tensor, own = tensors.pop(name), name.replace("mlp", "block_sparse_moe.experts.{}")
            own = own.replace("gate_proj", "w1").replace("up_proj", "w3").replace("down_proj", "w2")
            tensors |= {own.format(index): tensor.clone() for index in range(4)}
        return tensors | {"model.layers.0.block_sparse_moe.gate.weight": torch.randn(4, 128)}

    config = {"model_type": "mixtral", "architectures": None, "num_local_experts": 4}
    folder = tiny.edit_config(rewrite(form, tmp_path, as_experts), **config)
    ranks = Ranks(folder, ParallelConfig(2))
    assert_matches(form, lambda prompt: ranks.logits([prompt])[0])
    blocks = [model.layers[0].mlp.part for model in ranks.models]
    members = [x for block in blocks for x in (*block.gate_up.members, *block.down.members)]
    ours = [x for each in members for x in vars(each).values() if isinstance(x, torch.Tensor)]
    stored = [x for name, x in load_file(folder / "model.safetensors").items() if "experts" in name]
    assert sum(x.nbytes for x in ours) <= 1.15 * sum(x.nbytes for x in stored)


def test_an_older_modelopt_export_says_what_it_is_only_in_its_own_file(tmp_path):
    folder = tiny.edit_config(rewrite("modelopt-NVFP4", tmp_path, dict), quantization_config=None)
    assert_matches("modelopt-NVFP4", last_logits(load(folder, dtype="float32")))
    given = json.loads((path := folder / "hf_quant_config.json").read_text())
    path.write_text(json.dumps(given | {"quantization": {"quant_algo": "NVFP4_AWQ"}}))
    with pytest.raises(SetupError, match="its quant_algo is nvfp4_awq"):
        load(folder)


def test_a_group_may_have_any_inputs(tmp_path):
    """Older versions wrote `actorder: group`. Here the two groups of `down_proj` are swapped."""

    def reorder(tensors):
        for name in [name for name in tensors if name.endswith("weight_scale")]:
            scales = tensors[name] = tensors[name].flip(1)
            groups = torch.arange(scales.shape[1]).flip(0).repeat_interleave(128)
            tensors[name.replace("scale", "g_idx")] = groups.int()
        return tensors

    config = json.loads((STORED / "W4A16" / "config.json").read_text())["quantization_config"]
    config["config_groups"]["group_0"]["weights"]["actorder"] = "group"
    folder = tiny.edit_config(rewrite("W4A16", tmp_path, reorder), quantization_config=config)
    assert_matches("W4A16", last_logits(load(folder, dtype="float32")))


@pytest.mark.parametrize(
    ("form", "ending", "change", "message"),
    [
        ("NVFP4", "weight_global_scale", None, "lack .*q_proj.weight_global_scale"),
        ("NVFP4", "weight_scale", torch.Tensor.float, "weight_scale .* is stored as float32"),
        ("MXFP4A16", "weight_scale", lambda x: x[1:], r"weight_scale .* has shape \(127, 4\)"),
        ("W4A16_ASYM", "weight_zero_point", None, "quantized in different ways"),
        ("modelopt-FP8", "pre_quant_scale", lambda _: torch.ones(128), "stores .*pre_quant_scale"),
    ],
)
def test_files_that_contradict_the_config_are_named(tmp_path, form, ending, change, message):
    def spoil(tensors):
        tensor = tensors.pop(name := f"model.layers.0.self_attn.q_proj.{ending}", None)
        return tensors | ({name: change(tensor)} if change else {})

    with pytest.raises(SetupError, match=message):
        load(rewrite(form, tmp_path, spoil))


@pytest.mark.parametrize("is_packed", [True, False])
def test_one_of_gpt_osss_experts_is_read_as_transformers_reads_it(tmp_path, is_packed):
    torch.manual_seed(0)
    prefix, tensors, plain = "model.layers.0.mlp.experts", {}, {}
    for stack, shape in {"gate_up_proj": (3, 192, 2), "down_proj": (3, 64, 3)}.items():
        blocks, scales = (
            torch.randint(256, (*shape, 16)).byte(),
            torch.randint(118, 130, shape).byte(),
        )
        plain[stack] = convert_moe_packed_tensors(blocks, scales)  # [expert, in, out]
        own = {"_blocks": blocks, "_scales": scales} if is_packed else {"": plain[stack]}
        own["_bias"] = torch.randn(shape[:2])
        tensors |= {f"{prefix}.{stack}{ending}": tensor for ending, tensor in own.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    split_experts(
        weights := Weights(Checkpoint("tiny", tmp_path)), Names(), Experts((0,), 3, 96, 1)
    )
    packing = read_packing("tiny", {"quantization_config": {"quant_method": "mxfp4"}})
    for module, stack, taken in [
        ("gate_proj", "gate_up_proj", slice(0, None, 2)),
        ("up_proj", "gate_up_proj", slice(1, None, 2)),
        ("down_proj", "down_proj", slice(None)),
    ]:
        whole, name = plain[stack][2].T[taken], f"{prefix}.2.{module}"
        piece = Slice.of(name, *whole.shape, rows=range(5, 40), columns=range(32, 64))
        if is_packed:
            ours = read_quantized(weights, packing, [piece]).dequantize()
        else:
            ours = weights.read(
                f"{name}.weight", *whole.shape, rows=piece.rows, columns=piece.columns
            )
        assert torch.equal(ours.float(), whole[5:40, 32:64].float())
        bias = weights.read(f"{name}.bias", len(whole))
        assert torch.equal(bias, tensors[f"{prefix}.{stack}_bias"][2, taken])
