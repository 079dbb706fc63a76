"""Checkpoints that are published quantized, against their dequantized weights in transformers."""

import functools

import published
import pytest
import tiny
import torch
import variants
from engines import NATIVE_KERNELS, load, logits_after
from published import FORMATS
from safetensors.torch import load_file, save_file
from shards import Ranks

from splitserve.core.config.parallel import ParallelConfig
from splitserve.core.utils.errors import SetupError
from splitserve.kernels.release import ReleasedMemory, TensorBackup
from splitserve.models.config.checkpoint import find_checkpoint
from splitserve.models.config.packing import Packing, read_packing
from splitserve.models.config.supported import check_supported
from splitserve.models.loader.load import check_layout
from splitserve.models.loader.new_weights import NewWeights, find_name

PROMPT = tiny.random_prompt(70, seed=0)
# Some matrices end inside a group, and some ranks' slices start inside one.
SIZES = {
    "llama": {"hidden_size": 96, "head_dim": 32, "intermediate_size": 224},
    "phi3": {"intermediate_size": 160},
    "mixtral": {"intermediate_size": 96},
    "deepseek_v3": {"intermediate_size": 160, "moe_intermediate_size": 64, "v_head_dim": 32}
    | {"n_routed_experts": 8, "num_hidden_layers": 2},
}
Q_PROJ = "model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    @functools.cache
    def source(family):
        return variants.write(tmp_path_factory.mktemp(family), family, **SIZES[family])

    @functools.cache
    def quantized(family, form):
        return published.quantize(source(family), tmp_path_factory.mktemp("quantized"), form)

    return quantized


def assert_matches(logits, plain):
    expected = variants.their_logits(plain, tuple(PROMPT))[-len(logits) :]
    torch.testing.assert_close(logits, expected, atol=3e-5, rtol=0)


@pytest.mark.parametrize("kernels", [*NATIVE_KERNELS, "reference"])
@pytest.mark.parametrize(
    ("family", "form"),
    [
        *(("llama", form) for form in FORMATS),
        ("phi3", "gptq"),
        ("mixtral", "awq"),
        ("mixtral", "gptq, desc_act"),
        ("deepseek_v3", "fp8, by block"),
    ],
)
def test_a_checkpoint_matches_its_dequantized_weights(folders, family, form, kernels):
    packed, plain = folders(family, form)
    assert_matches(torch.stack(logits_after(load(packed, kernels, "float32"), PROMPT, 3)), plain)


@pytest.mark.parametrize(
    ("family", "form", "layout"),
    [
        *(("llama", form, ParallelConfig(4)) for form in FORMATS if form != "gptq, desc_act"),
        ("llama", "gptq, desc_act", ParallelConfig(pipeline_size=2)),
        ("phi3", "gptq", ParallelConfig(2)),
        ("mixtral", "awq", ParallelConfig(2)),
        ("deepseek_v3", "fp8, by block", ParallelConfig(2, expert_size=2)),
    ],
    ids=str,
)
def test_so_do_its_shards(folders, family, form, layout):
    packed, plain = folders(family, form)
    ranks = Ranks(packed, layout)
    assert_matches(ranks.logits([PROMPT])[0], plain)
    assert ranks.digest == load(packed, dtype="float32").digest


@pytest.mark.parametrize(("form", "most_bits"), [("fp8, by block", 9), ("awq", 5)])
def test_experts_stay_quantized_in_a_shard(folders, form, most_bits):
    model = Ranks(folders("mixtral", form)[0], ParallelConfig(2, expert_size=2)).models[0]
    members = model.layers[0].mlp.part.gate_up.members
    tensors = [x for each in members for x in (each.weight, each.scales, each.zeros)]
    num_weights = 2 * 2 * 96 * 64  # two of the experts, with their gates
    assert 8 * sum(x.nbytes for x in tensors if x is not None) <= most_bits * num_weights


@pytest.mark.parametrize("kernels", [NATIVE_KERNELS[0], "reference"])
def test_released_weights_come_back(folders, kernels, tmp_path):
    packed, plain = folders("mixtral", "gptq, desc_act")
    model = load(packed, kernels, "float32")
    tensors = model.parameters.tensors()
    backup, released = TensorBackup(tensors, lambda: tmp_path), ReleasedMemory(tensors)
    released.reacquire()
    backup.restore()
    assert_matches(torch.stack(logits_after(model, PROMPT, 1)), plain)


def compressed(**changes):
    (group,) = FORMATS["compressed, by channel"]["config_groups"].values()
    groups = {"group_0": {"weights": group["weights"] | changes}}
    return FORMATS["compressed, by channel"] | {"config_groups": groups}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method is bitsandbytes"),
        (FORMATS["gptq"] | {"bits": 8}, "bits is 8"),
        (FORMATS["gptq"] | {"checkpoint_format": "marlin"}, "checkpoint_format is marlin"),
        (FORMATS["gptq"] | {"group_size": 16}, "group of weights with one scale is 1 x 16"),
        (FORMATS["gptq"] | {"dynamic": {"+:.*": {"bits": 8}}}, "dynamic"),
        (FORMATS["awq"] | {"version": "gemv"}, "version is gemv"),
        (FORMATS["awq"] | {"zero_point": False}, "zero_point is False"),
        (FORMATS["fp8, by block"] | {"fmt": "e5m2"}, "fmt is e5m2"),
        (FORMATS["fp8, by block"] | {"weight_block_size": [128]}, "is not valid"),
        (compressed() | {"format": "pack-quantized"}, "type is float"),
        (compressed() | {"format": "mixed-precision"}, "format is mixed-precision"),
        (compressed(type="int", num_bits=4), "num_bits is 4"),
        (compressed(type="int", symmetric=False), "symmetric is False"),
        (compressed(num_bits=4, group_size=64), "group_size is 64"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "quant_algo is w4a8_awq"),
        (compressed(strategy="group"), "strategy is group"),
        ("awq", "is not valid"),
    ],
)
def test_another_format_is_refused_from_the_config_alone(given, message):
    with pytest.raises(SetupError, match=message):
        check_supported("model", {"model_type": "llama", "quantization_config": given})


def test_fp8_may_have_torchs_name_as_it_has_in_minimax_m2():
    given = {"quant_method": "fp8", "fmt": "float8_e4m3fn", "weight_block_size": [128, 128]}
    assert read_packing("model", {"quantization_config": given}) == Packing("fp8", 128, 128)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"quantization": "int8"}, "quantized already"), ({"tensor_size": 2}, "desc_act")],
)
def test_settings_are_refused_before_a_download(folders, monkeypatch, settings, message):
    asked, (packed, _) = [], folders("llama", "gptq, desc_act")

    def download(model, file, **options):
        asked.append(file)
        return str(packed / file)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: asked.append("more"))
    with pytest.raises(SetupError, match=message):
        find_checkpoint("nobody/quantized", **settings)
    assert asked == ["config.json"]


def test_what_does_not_go_with_a_quantized_checkpoint_is_refused_by_name(folders):
    packed, plain = folders("llama", "gptq, desc_act")
    with pytest.raises(SetupError, match=r"tensor_parallel_size is 2, .* desc_act.* Only 1 would"):
        check_layout(find_checkpoint(str(packed)), ParallelConfig(2))
    with pytest.raises(SetupError, match=r"heads have 16 elements.* 1 or 2 would do"):
        check_layout(find_checkpoint(str(folders("phi3", "gptq")[0])), ParallelConfig(4))
    with pytest.raises(SetupError, match=r"quantization is int8, .* quantized already"):
        load(packed, quantization="int8")
    model = load(packed)
    with pytest.raises(SetupError, match="its checkpoint is quantized, with gptq"):
        NewWeights(model).add_checkpoint(find_checkpoint(str(plain)))
    with pytest.raises(SetupError, match="its checkpoint is quantized, with gptq"):
        find_name(model.parameters, "model.norm.weight")


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        ("g_idx", lambda groups: groups.flip(0), "different orders"),
        ("g_idx", torch.zeros_like, "does not fit the group_size"),
        ("scales", lambda scales: scales[1:], r"scales .* has shape \(2, 128\)"),
        ("qweight", None, "lack .*q_proj.weight"),
    ],
)
def test_files_that_contradict_the_config_are_named(folders, tmp_path, suffix, change, message):
    packed, _ = folders("llama", "gptq, desc_act")
    tensors = load_file(packed / "model.safetensors")
    tensor = tensors.pop(name := f"{Q_PROJ}.{suffix}")
    save_file(tensors | ({name: change(tensor)} if change else {}), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((packed / "config.json").read_bytes())
    with pytest.raises(SetupError, match=message):
        load(tmp_path)
