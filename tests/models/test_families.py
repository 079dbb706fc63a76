"""Each family against transformers, on tiny random checkpoints."""

import json
import shutil
from unittest import mock

import pytest
import tiny
import torch
import transformers
import variants
from engines import NATIVE_KERNELS, load, logits_after, make_engine, new_request, run_requests
from safetensors.torch import load_file, save_file
from tiny import edit_config
from variants import LLAMA3_ROPE, STRETCHED, rope

from splitserve.core.config.window import NO_WINDOW, Window
from splitserve.core.utils.errors import SetupError
from splitserve.engine.runner.graphs import GraphSizes
from splitserve.models.loader.load import DTYPES
from splitserve.models.loader.parts import context

PROMPT = tuple(tiny.random_prompt(300, seed=0))
NUM_LAST = 12
KERNELS = [*NATIVE_KERNELS, "reference"]
OPTIONS = {
    "llama 3, tied and sharded": (
        "llama",
        {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True, "shard": "50KB"},
    ),
    "linear": ("llama", {"rope_parameters": rope("linear", factor=3.0)}),
    "yarn": ("llama", {"rope_parameters": rope("yarn", **STRETCHED)}),
    "yarn, unrounded": (
        "llama",
        {"rope_parameters": rope("yarn", **STRETCHED, truncate=False, beta_fast=4)},
    ),
    "proportional": ("llama", {"rope_parameters": rope("proportional", partial_rotary_factor=0.5)}),
    "unscaled scores": ("gpt2", {"scale_attn_weights": False, "initializer_range": 0.05}),
    "normalized routing": ("qwen3_moe", {"norm_topk_prob": True, **variants.WINDOWED}),
    "greedy routing": ("deepseek_v2", {"topk_method": "greedy", "q_lora_rank": 24}),
    "rotated halves": ("deepseek_v3", {"rope_interleave": False, "norm_topk_prob": False}),
}


def their_logits(folder, dtype=torch.float32, prompt=PROMPT):
    return variants.their_logits(folder, prompt, dtype)[-NUM_LAST:]


def our_logits(folder, kernels="auto", dtype="float32", prompt=PROMPT, **options):
    return torch.stack(
        logits_after(load(folder, kernels, dtype, **options), list(prompt), NUM_LAST)
    )


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=3e-5, rtol=0)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("family", variants.FAMILIES)
def test_float32_logits_match_transformers(family, kernels):
    folder = variants.folder_of(family)
    assert_close(our_logits(folder, kernels), their_logits(folder))


@pytest.mark.parametrize("name", OPTIONS)
def test_a_familys_options_match_transformers(tmp_path, name):
    family, changes = OPTIONS[name]
    folder = variants.write(tmp_path, family, **changes)
    assert_close(our_logits(folder), their_logits(folder))


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gpt2"])
def test_half_precision_errs_no_more_than_transformers_does(family, kernels, dtype):
    folder = variants.folder_of(family)
    exact = their_logits(folder)
    theirs = (their_logits(folder, DTYPES[dtype]) - exact).abs().mean()
    assert 0 < (our_logits(folder, kernels, dtype) - exact).abs().mean() <= theirs


@pytest.mark.parametrize(
    "family",
    [
        *("gemma2", "gemma3_text", "gpt2", "qwen3_moe", "deepseek_v3"),
        *("olmo2", "gpt_oss", "llama4_text", "gemma4_text"),
    ],
)
def test_batches_chunks_and_cache_hits_change_no_bit(family):
    def make_requests():
        return [
            new_request(list(PROMPT[:length]), 8, wants_log_probs=True) for length in (1, 33, 150)
        ]

    model = load(variants.folder_of(family))
    alone = [run_requests(make_engine(model), [state])[0] for state in make_requests()]
    engine, warm = make_engine(model, "max_num_tokens=37"), make_requests()
    assert run_requests(engine, make_requests()) == run_requests(engine, warm) == alone
    assert warm[-1].stats.num_cached_tokens


@pytest.mark.parametrize("family", ["gpt2", "deepseek_v3"])
def test_padding_changes_neither_logits_nor_the_load_on_experts(family):
    plain, padded = (load(variants.folder_of(family)) for _ in range(2))
    expected = logits_after(plain, list(PROMPT[:9]), 3)
    logits = logits_after(padded, list(PROMPT[:9]), 3, GraphSizes((4,), pads=True))
    assert torch.equal(torch.stack(logits), torch.stack(expected))
    assert all(map(torch.equal, padded.expert_loads.values(), plain.expert_loads.values()))


def test_longrope_takes_its_short_factors_unless_a_longer_length_is_chosen(tmp_path, caplog):
    folder = variants.write(tmp_path, "phi3", original_max_position_embeddings=64)
    with caplog.at_level("INFO"):
        assert load(folder).max_seq_len == 64
    assert "max_seq_len is 64" in caplog.text
    assert_close(our_logits(folder, prompt=PROMPT[:40]), their_logits(folder, prompt=PROMPT[:40]))
    assert_close(our_logits(folder, max_seq_len=4096), their_logits(folder))
    default, short, long, longer = (load(folder, max_seq_len=n).digest for n in (0, 64, 65, 4096))
    assert default == short != long == longer


def test_the_default_length_keeps_the_table_of_angles_small(tmp_path, caplog):
    folder = variants.write(tmp_path, "llama4_text", max_position_embeddings=10 << 20)  # as Scout
    with caplog.at_level("INFO"), mock.patch.object(context, "rotation_table") as table:
        assert load(folder).max_seq_len == 1 << 20
    assert {call.args[2] for call in table.call_args_list} == {1 << 20}
    assert "may be set as high as 10485760" in caplog.text
    assert "LongRoPE" not in caplog.text


def test_dynamic_rope_is_stretched_to_max_seq_len(tmp_path):
    dynamic = rope("dynamic", factor=4.0)
    folder = variants.write(tmp_path, "llama", rope_parameters=dynamic, max_position_embeddings=100)
    assert_close(our_logits(folder, max_seq_len=len(PROMPT)), their_logits(folder))
    assert_close(our_logits(folder, prompt=PROMPT[:50]), their_logits(folder, prompt=PROMPT[:50]))
    digests = [load(folder, max_seq_len=n).digest for n in (50, 100, 101, 400)]
    assert digests[0] == digests[1] != digests[2] != digests[3]
    with pytest.raises(SetupError, match="only 400 positions"):
        load(folder, max_seq_len=401)


def test_the_language_model_of_a_multimodal_gemma_3_is_served(tmp_path):
    variants.write_gemma3(tmp_path)
    assert "language_model.model.norm.weight" in load_file(tmp_path / "model.safetensors")
    assert_close(our_logits(tmp_path), their_logits(tmp_path))


def test_the_narrower_window_wins_and_only_a_layer_without_its_own_has_sinks():
    model, own = load(variants.folder_of("qwen2")), Window(variants.WINDOW)
    assert model.windows == model.with_windows(lambda _: NO_WINDOW).windows == [NO_WINDOW, own]
    assert model.with_windows(lambda _: Window(100, 4)).windows == [Window(100, 4), own]
    assert model.with_windows(lambda _: Window(20, 4)).windows == [Window(20, 4), Window(20)]


def test_latent_attention_caches_only_the_latent():
    model = load(variants.folder_of("deepseek_v3"))
    (group,) = model.cache_groups(32)
    assert group.block_size_bytes == 3 * 32 * (32 + 16) * 2  # layers, tokens, elements, bytes
    with pytest.raises(SetupError, match=r"kv_cache_config.dtype is int8, .*MLA"):
        model.cache_groups(32, "int8")
    with pytest.raises(SetupError, match=r"max_attention_window is set, .*MLA"):
        model.with_windows(lambda layer: Window(64))


def test_the_load_on_experts_is_what_transformers_routes_to_them():
    folder = variants.folder_of("mixtral")
    ours = load(folder, dtype="float32")
    logits_after(ours, list(PROMPT), NUM_LAST)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    routed = theirs(torch.tensor([PROMPT]), output_router_logits=True).router_logits
    expected = [logits.topk(2).indices.flatten().bincount().tolist() for logits in routed]
    assert {i: x.tolist() for i, x in ours.expert_loads.items()} == dict(enumerate(expected))


def test_a_config_in_the_older_spelling_loads(tmp_path):
    tiny.write_model(tmp_path, rope_parameters=LLAMA3_ROPE)
    expected = our_logits(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    older = config.pop("rope_parameters")
    config |= {"rope_theta": older.pop("rope_theta"), "rope_scaling": older}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert torch.equal(our_logits(tmp_path), expected)


def test_kimi_k2_is_the_deepseek_v3_with_its_weights(tmp_path):
    folder = shutil.copytree(variants.folder_of("deepseek_v3"), tmp_path / "kimi")
    edit_config(folder, model_type="kimi_k2", auto_map={"AutoConfig": "its_own.Config"})
    assert load(folder).digest == load(variants.folder_of("deepseek_v3")).digest


def test_a_model_that_was_saved_without_its_head_is_the_same_model(tmp_path):
    """Qwen3-Embedding is such a one."""
    whole = variants.folder_of("qwen3")
    transformers.AutoModel.from_pretrained(whole).save_pretrained(tmp_path)
    assert "layers.0.mlp.up_proj.weight" in load_file(tmp_path / "model.safetensors")
    assert load(tmp_path).digest == load(whole).digest


def test_a_stored_head_wins_over_the_claim_that_it_is_tied(tmp_path):
    edit_config(tiny.write_model(tmp_path, initializer_range=0.1), tie_word_embeddings=True)
    assert_close(our_logits(tmp_path), their_logits(tmp_path))


@pytest.mark.parametrize("stored", [["lm_head"], ["lm_head", "model.embed_tokens"]], ids=str)
def test_tied_embeddings_are_the_same_model_under_either_name(tmp_path, stored):
    path = tiny.write_model(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    digest, tensors = load(tmp_path).digest, load_file(path)
    table = tensors.pop("model.embed_tokens.weight")
    save_file(tensors | {f"{name}.weight": table.clone() for name in stored}, path)
    assert load(tmp_path).digest == digest


def test_the_digest_follows_weights_config_and_dtype_but_not_sharding(tmp_path):
    digest = load(tiny.write_model(tmp_path / "a")).digest
    sharded = tiny.write_model(tmp_path / "b", shard="50KB")
    assert len(list(sharded.glob("*.safetensors"))) > 1
    assert load(sharded).digest == digest
    assert load(tiny.write_model(tmp_path / "c", seed=1)).digest != digest
    assert load(tmp_path / "a", dtype="bfloat16").digest != digest
    assert load(edit_config(sharded, rms_norm_eps=0.1)).digest != digest


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "unheard_of"}, "does not know its model_type, unheard_of"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "unsupported architecture"),
        ({"rope_parameters": rope("spiral")}, "spiral"),
        ({"rope_parameters": rope("default", rope_theta=0.0)}, "rope_theta is 0"),
        ({"model_type": "mixtral", "intermediate_size": 0}, "experts' intermediate size is 0"),
        ({"num_key_value_heads": 3}, "4 heads cannot share 3 KV heads"),
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "num_experts_per_tok is 9, of 8"),
        ({"model_type": "deepseek_v2", "norm_topk_prob": True}, "norm_topk_prob is True"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "bidirectional"),
        ({"hidden_act": "mish"}, "hidden_act is mish"),
        ({"hidden_size": "wide"}, "config.json .* is not valid"),
        ({"intermediate_size": 99}, r"gate_proj.* has shape \(100, 64\)"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(SetupError, match=message):
        load(edit_config(tiny.write_model(tmp_path), **changes))


def test_broken_files_are_named(tmp_path):
    weights = tiny.write_model(tmp_path) / "model.safetensors"
    save_file({name: t.to(torch.int8) for name, t in load_file(weights).items()}, weights)
    with pytest.raises(SetupError, match="is stored as int8"):
        load(tmp_path)
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(SetupError, match=r"Cannot read .*model.safetensors"):
        load(tmp_path)
    weights.unlink()
    with pytest.raises(SetupError, match=r"has no model.safetensors"):
        load(tmp_path)
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(SetupError, match=r"Cannot read config.json"):
        load(tmp_path)


def test_gemma_is_not_given_float16_by_default(tmp_path):
    assert load(variants.write(tmp_path, "gemma2", dtype=torch.float16)).dtype == torch.bfloat16
