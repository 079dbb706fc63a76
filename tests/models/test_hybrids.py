"""The families with recurrent layers against transformers, on tiny random checkpoints."""

import functools

import pytest
import tiny
import torch
import variants
from engines import NATIVE_KERNELS, load
from published import quantize
from shards import Ranks
from variants import HYBRIDS

from splitserve.core.config.parallel import ParallelConfig
from splitserve.core.utils.errors import SetupError
from splitserve.models.config.checkpoint import find_checkpoint
from splitserve.models.config.weight_sizes import decoder_bytes
from splitserve.models.loader.load import check_layout
from splitserve.models.loader.new_weights import NewWeights

PROMPTS = [tiny.random_prompt(length, length) for length in (70, 40)]
CUTS = (-4, -3, -2, -1)
OPTIONS = {
    "granite with rope and no experts": (
        "granitemoehybrid",
        {"position_embedding_type": "rope", "num_local_experts": 0, "mamba_n_groups": 2}
        | {"mamba_proj_bias": True, "mamba_conv_bias": False, "mamba_d_conv": 2},
    ),
    "latent experts": ("nemotron_h", {"moe_latent_size": 32, "mlp_bias": True}),
    "gelu": ("qwen3_next", {"hidden_act": "gelu"}),
}


def assert_matches(ranks, folder):
    expected = variants.their_logits(folder, tuple(PROMPTS[0]))[-1 - len(CUTS) :]
    torch.testing.assert_close(ranks.logits(PROMPTS, CUTS)[0], expected, atol=3e-5, rtol=0)


@functools.cache
def whole(family):
    return Ranks(variants.folder_of(family), ParallelConfig())


@pytest.mark.parametrize("kernels", [*NATIVE_KERNELS, "reference"])
@pytest.mark.parametrize("family", HYBRIDS)
def test_float32_logits_match_transformers(family, kernels):
    folder = variants.folder_of(family)
    assert_matches(Ranks(folder, ParallelConfig(), kernels), folder)


@pytest.mark.parametrize("name", OPTIONS)
def test_a_familys_options_match_transformers_in_shards(tmp_path, name):
    family, changes = OPTIONS[name]
    folder = variants.write(tmp_path, family, **changes)
    assert_matches(Ranks(folder, ParallelConfig(2)), folder)


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_the_language_model_of_a_multimodal_qwen3_5_is_served(tmp_path, family):
    variants.write_qwen3_5(tmp_path, family)
    assert_matches(Ranks(tmp_path, ParallelConfig()), tmp_path)


def test_a_dtype_that_only_the_text_config_names_is_the_checkpoints(tmp_path):
    """As in every published Qwen3.5."""
    checkpoint = find_checkpoint(str(variants.write_qwen3_5(tmp_path)))
    text = checkpoint.read_json("config.json")["text_config"] | {"dtype": "bfloat16"}
    tiny.edit_config(tmp_path, dtype=None, text_config=text)
    assert load(tmp_path).dtype == torch.bfloat16
    assert decoder_bytes(checkpoint, "auto", None) == decoder_bytes(checkpoint, "bfloat16", None)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *((family, ParallelConfig(2, 2)) for family in HYBRIDS),
        ("qwen3_next", ParallelConfig(4, expert_size=2)),  # two ranks have each head
        ("kimi_linear", ParallelConfig(3, has_attention_dp=True)),
        ("nemotron_h", ParallelConfig(pipeline_size=6)),  # some stages have no cache
    ],
    ids=str,
)
def test_shards_match_transformers_too(family, layout):
    ranks = Ranks(folder := variants.folder_of(family), layout)
    assert_matches(ranks, folder)
    assert ranks.digest == whole(family).digest


@pytest.mark.parametrize(
    ("family", "form"), [("qwen3_next", "fp8, by block"), ("lfm2", "gptq, v2")]
)
def test_a_quantized_checkpoint_matches_its_dequantized_weights_in_shards(tmp_path, family, form):
    sizes = {"linear_value_head_dim": 32, "moe_intermediate_size": 64, "intermediate_size": 96}
    sizes |= {"shared_expert_intermediate_size": 64}
    packed, plain = quantize(variants.write(tmp_path / "source", family, **sizes), tmp_path, form)
    assert_matches(Ranks(packed, ParallelConfig(2)), plain)


@pytest.mark.parametrize("family", ["lfm2", "qwen3_5_text"])  # no expert's choice can flip
def test_bfloat16_errs_no_more_than_transformers_does(family):
    folder, prompt = variants.folder_of(family), tuple(PROMPTS[0])
    exact, theirs = (
        variants.their_logits(folder, prompt, each) for each in (torch.float32, torch.bfloat16)
    )
    ours = Ranks(folder, ParallelConfig(), dtype="bfloat16").logits([prompt], range(1, len(prompt)))
    assert 0 < (ours[0] - exact).abs().mean() <= (theirs - exact).abs().mean()


@pytest.mark.parametrize("family", HYBRIDS)
def test_a_rank_has_the_whole_models_state_of_its_own_heads(family):
    ranks, one = Ranks(variants.folder_of(family), ParallelConfig(4)), whole(family)
    ranks.logits(PROMPTS)
    one.logits(PROMPTS)
    ((*_, everything),) = one.pools.values()
    for shard, (*_, own) in ranks.pools.items():
        heads = shard.heads.of(everything.spec.num_kv_heads)
        expected = everything.states(1)[:, heads.start : heads.stop]
        torch.testing.assert_close(own.states(1), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", HYBRIDS)
def test_batches_and_chunks_change_no_bit(family, dtype):
    ranks = Ranks(variants.folder_of(family), ParallelConfig(), dtype=dtype)
    alone = torch.cat([ranks.logits([prompt], cuts=()) for prompt in PROMPTS])
    assert torch.equal(ranks.logits(PROMPTS, cuts=(1, 2, 4, 7, 35, -1))[:, -1:], alone)


@pytest.mark.parametrize("family", HYBRIDS)
def test_new_weights_make_it_the_other_model(tmp_path, family):
    ranks = Ranks(variants.write(tmp_path, family, seed=1), ParallelConfig())
    update = NewWeights(ranks.models[0])
    update.add_checkpoint(find_checkpoint(str(variants.folder_of(family))))
    ranks.models[0].parameters.write(update.values)
    assert torch.equal(ranks.logits(PROMPTS), whole(family).logits(PROMPTS))
    assert ranks.digest == whole(family).digest


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("lfm2", {"layer_types": ["conv"] * 4}, "has no attention layer"),
        ("lfm2", {"conv_L_cache": 5}, "span 5 tokens, and not 2 to 4"),
        ("qwen3_next", {"linear_num_key_heads": 3}, "linear_num_key_heads is 3"),
        ("granitemoehybrid", {"time_step_limit": [0.0, 0.1]}, "time_step_limit is"),
        ("granitemoehybrid", {"num_local_experts": 3}, "calls for 3 matrices"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(tmp_path, family, changes, message):
    with pytest.raises(SetupError, match=message):
        load(tiny.edit_config(variants.write(tmp_path, family), **changes))


def test_ranks_must_divide_the_states_heads_or_share_them_evenly(tmp_path):
    folder = variants.write(tmp_path, "nemotron_h", n_groups=3)
    with pytest.raises(SetupError, match=r"3 heads of the model's recurrent state.* Only 1 would"):
        check_layout(find_checkpoint(str(folder)), ParallelConfig(2))
