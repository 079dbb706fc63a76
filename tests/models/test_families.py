"""Each family against transformers, on tiny random checkpoints."""

import json

import pytest
import tiny
import torch
from engines import NATIVE_KERNELS, load, logits_after
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from splitserve.core.errors import SetupError
from splitserve.models.loader import DTYPES

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "llama": {},
    "llama with biases": {"attention_bias": True, "mlp_bias": True},
    "llama 3, tied and sharded": {
        "rope_parameters": LLAMA3_ROPE,
        "tie_word_embeddings": True,
        "shard": "50KB",
    },
    "mistral": {"model_type": "mistral", "sliding_window": None, "head_dim": 32},
    "qwen2": {"model_type": "qwen2"},
    "qwen3": {"model_type": "qwen3", "head_dim": 48, "tie_word_embeddings": True},
}
PROMPT = tiny.random_prompt(300, seed=0)
NUM_LAST = 40


@pytest.fixture(scope="module", params=VARIANTS)
def folder(request, tmp_path_factory):
    # Stored in bfloat16, so that every dtype holds the same weights.
    options = VARIANTS[request.param] | {"dtype": torch.bfloat16, "initializer_range": 0.1}
    return tiny.write_model(tmp_path_factory.mktemp("model"), **options)


@torch.inference_mode()
def their_logits(folder, dtype=torch.float32):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    return model(torch.tensor([PROMPT])).logits[0, -NUM_LAST:].float()


def our_logits(folder, kernels="auto", dtype="float32"):
    return torch.stack(logits_after(load(folder, kernels, dtype), PROMPT, NUM_LAST))


@pytest.mark.parametrize("kernels", [*NATIVE_KERNELS, "reference"])
def test_float32_logits_match_transformers(folder, kernels):
    torch.testing.assert_close(our_logits(folder, kernels), their_logits(folder), atol=3e-5, rtol=0)


@pytest.mark.parametrize("kernels", [*NATIVE_KERNELS, "reference"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_errs_no_more_than_transformers_does(folder, kernels, dtype):
    exact = their_logits(folder)
    theirs = (their_logits(folder, DTYPES[dtype]) - exact).abs().mean()
    assert 0 < (our_logits(folder, kernels, dtype) - exact).abs().mean() <= theirs


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def test_a_config_in_the_older_spelling_loads(tmp_path):
    tiny.write_model(tmp_path, rope_parameters=LLAMA3_ROPE)
    expected = our_logits(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert torch.equal(our_logits(tmp_path), expected)


def test_a_stored_head_wins_over_the_claim_that_it_is_tied(tmp_path):
    edit_config(tiny.write_model(tmp_path, initializer_range=0.1), tie_word_embeddings=True)
    torch.testing.assert_close(our_logits(tmp_path), their_logits(tmp_path), atol=3e-5, rtol=0)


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
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "architecture, Mamba"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "unsupported architecture"),
        ({"model_type": "mistral", "sliding_window": 128}, "sliding_window of 128"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4}}, "yarn"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized"),
        ({"hidden_act": "gelu"}, "hidden_act is gelu"),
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
