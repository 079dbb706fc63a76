"""The parts that only some families have, with the features that they must work with."""

import math
import shutil

import pytest
import tiny
import torch
import transformers
import variants
from engines import load, worker_settings
from published_shapes import PUBLISHED, hf_config
from real_shapes import model_without_data
from safetensors.torch import load_file, save_file
from shards import Ranks
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from splitserve.core.config.parallel import ParallelConfig
from splitserve.core.config.window import NO_WINDOW, Window
from splitserve.core.utils.errors import SetupError
from splitserve.kernels.reference import ReferenceKernels
from splitserve.models.config.checkpoint import find_checkpoint
from splitserve.models.loader.load import check_layout
from splitserve.models.loader.new_weights import NewWeights
from splitserve.worker.requests.adapters import describe_limits

PROMPTS = [tiny.random_prompt(length, length) for length in (90, 9)]
FAMILIES = ["olmo2", "gpt_oss", "llama4_text", "gemma4_text"]
# As the smallest Gemma 4 is: no experts, one KV head, and layers of both kinds that borrow.
SMALL_GEMMA = {"num_kv_shared_layers": 3, "num_key_value_heads": 1, "attention_bias": True}
SMALL_GEMMA |= {"enable_moe_block": False, "attention_k_eq_v": False}
SCOUT_ROPE = variants.LLAMA3_ROPE | {"high_freq_factor": 1.0}  # as its low_freq_factor


def assert_matches(ranks, folder):
    expected = variants.their_logits(folder, tuple(PROMPTS[0]))[-2:]
    torch.testing.assert_close(ranks.logits(PROMPTS)[0], expected, atol=3e-5, rtol=0)


@pytest.mark.parametrize(
    ("family", "changes", "layout"),
    [
        ("olmo2", {}, ParallelConfig(4)),  # two ranks have each key
        ("minimax_m2", {}, ParallelConfig(2, expert_size=2, has_attention_dp=True)),
        ("gpt_oss", {}, ParallelConfig(4, expert_size=2)),
        ("llama4_text", {"rope_parameters": SCOUT_ROPE}, ParallelConfig(2, expert_size=2)),
        ("llama4_text", {"use_qk_norm": False}, ParallelConfig(2, has_attention_dp=True)),
        ("gemma4_text", {}, ParallelConfig(2, expert_size=2, has_attention_dp=True)),
        ("gemma4_text", SMALL_GEMMA, ParallelConfig(2)),
    ],
    ids=str,
)
def test_options_and_layouts_match_transformers(tmp_path, family, changes, layout):
    folder = variants.write(tmp_path, family, **changes) if changes else variants.folder_of(family)
    assert_matches(Ranks(folder, layout), folder)


def test_gpt_oss_in_mxfp4_matches_its_dequantized_weights_and_stays_packed(tmp_path):
    plain = variants.write(tmp_path / "plain", "gpt_oss", intermediate_size=64)
    packed = shutil.copytree(plain, tmp_path / "packed")
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (packed, plain))
    for name in [name for name in ours if name.endswith(("gate_up_proj", "down_proj"))]:
        count, num_inputs, num_outputs = ours.pop(name).shape
        shape = count, num_outputs, num_inputs // 32
        blocks, scales = torch.randint(256, (*shape, 16)), torch.randint(120, 123, shape)
        ours |= {f"{name}_blocks": blocks.byte(), f"{name}_scales": scales.byte()}
        theirs[name] = convert_moe_packed_tensors(blocks.byte(), scales.byte()).contiguous()
    for folder, tensors in ((packed, ours), (plain, theirs)):
        save_file(tensors, folder / "new.safetensors")  # the old file is still mapped
        (folder / "new.safetensors").replace(folder / "model.safetensors")
    tiny.edit_config(packed, quantization_config={"quant_method": "mxfp4"})
    for layout in (ParallelConfig(), ParallelConfig(2)):
        assert_matches(Ranks(packed, layout), plain)
    expert = load(packed).layers[0].mlp.gate_up.members[0]
    assert expert.weight.nbytes < 0.6 * expert.out_features * expert.in_features


@pytest.mark.parametrize("family", FAMILIES)
def test_new_weights_make_it_the_other_model(tmp_path, family):
    folders = variants.write(tmp_path, family, seed=1), variants.folder_of(family)
    ranks, other = (Ranks(folder, ParallelConfig()) for folder in folders)
    update = NewWeights(ranks.models[0])
    update.add_checkpoint(find_checkpoint(str(folders[1])))
    ranks.models[0].parameters.write(update.values)
    assert torch.equal(ranks.logits(PROMPTS), other.logits(PROMPTS))
    assert ranks.digest == other.digest


def test_a_layer_that_borrows_kv_has_no_cache_and_its_lenders_window():
    model = load(variants.folder_of("gemma4_text"))
    shapes = [(g.layers, g.spec.num_kv_heads, g.spec.head_size) for g in model.cache_groups(32)]
    assert shapes == [((1, 3), 1, 16), ((0, 2), 2, 8)]
    narrowed = model.with_windows(lambda layer: Window(50 + layer))
    assert [window.size for window in narrowed.windows] == [40, 51, 40, 53, 53]


def test_the_key_matrix_that_a_borrower_may_store_is_passed_over(tmp_path):
    folder = shutil.copytree(variants.folder_of("gemma4_text"), tmp_path / "gemma")
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    tensors["model.layers.4.self_attn.k_proj.weight"] = torch.ones(16, 64)
    save_file(tensors, folder / "model.safetensors")
    assert load(folder).digest == load(variants.folder_of("gemma4_text")).digest


def test_a_model_with_per_layer_embeddings_takes_only_token_ids():
    models = (load(variants.folder_of(name)) for name in ("gemma4_text", "gemma4_unified_text"))
    limits = [describe_limits(model, worker_settings()) for model in models]
    assert [each.takes_embeddings for each in limits] == [False, True]


def test_a_stage_may_not_borrow_from_another():
    layout = ParallelConfig(pipeline_size=2, layers_per_stage=(4, 1))
    with pytest.raises(SetupError, match=r"last 2 layers share KV.*pp_partition.*\[3, 2\]"):
        check_layout(find_checkpoint(str(variants.folder_of("gemma4_text"))), layout)


def test_a_window_may_not_cut_into_a_chunk():
    model, own = load(variants.folder_of("llama4_text")), Window(variants.WINDOW, is_chunked=True)
    assert model.windows == [own, NO_WINDOW, own]
    assert model.with_windows(lambda _: Window(64, 4)).windows == [own, Window(64, 4), own]
    with pytest.raises(SetupError, match=r"max_attention_window has 39 .* chunks of 40"):
        model.with_windows(lambda _: Window(39))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gemma4_text", {"num_kv_shared_layers": 4}, "leaves no full_attention layer"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "bidirectional_attention is all"),
        ("gemma4_text", {"per_layer_config": {"0": {"skip": ["mlp"]}}}, "config has skip"),
        ("gemma4_text", {"per_layer_config": {"0": {"head_dim": 4}}}, "not homogeneous"),
        ("llama4_text", {"floor_scale": 0}, "grow every 0 positions"),
        ("llama4_text", {"rope_parameters": variants.rope("yarn", **variants.STRETCHED)}, "yarn"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers has 1 entries"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(tmp_path, family, changes, message):
    folder = shutil.copytree(variants.folder_of(family), tmp_path / family)
    with pytest.raises(SetupError, match=message):
        load(tiny.edit_config(folder, **changes))


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_shape_loads_as_many_weights_as_transformers_has(name):
    with torch.device("meta") as meta:
        theirs = transformers.AutoModelForCausalLM.from_config(hf_config(name))
    ours = model_without_data(name, ReferenceKernels(meta), torch.bfloat16, num_layers=None)
    stored = {id(x): x.numel() for x in theirs.state_dict(keep_vars=True).values()}
    assert sum(stored.values()) == sum(
        math.prod(place.shape) * (ours.config.experts.num_experts if ".experts." in own else 1)
        for own, place in ours.parameters.places.items()
    )
