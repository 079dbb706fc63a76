"""A fleet on a GGUF file of SmolLM2's real weights."""

import gguf
import gguf_files
import pytest
import torch
from engines import load, logits_after, make_engine, new_request, run_requests
from fleets import TRANSPORT, Router, make_request
from gguf import GGMLQuantizationType as Type
from prompts import LICENSE
from transformers import AutoModelForCausalLM

from splitserve.core.config.settings import DEFAULT_MODEL
from splitserve.models.config.checkpoint import find_checkpoint

pytestmark = pytest.mark.system


def metadata_of(checkpoint):
    config, (vocab, added) = checkpoint.read_json("config.json"), checkpoint.vocabulary()
    keys = {
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "attention.head_count": "num_attention_heads",
        "attention.head_count_kv": "num_key_value_heads",
        "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    }
    tokens = sorted(vocab, key=vocab.get)
    return {f"llama.{theirs}": config[ours] for theirs, ours in keys.items()} | {
        "general.architecture": "llama",
        "llama.rope.freq_base": float(config["rope_theta"]),
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in added else 1 for token in tokens],
        "tokenizer.ggml.merges": checkpoint.read_json("tokenizer.json")["model"]["merges"],
        "tokenizer.ggml.eos_token_id": config["eos_token_id"],
        "tokenizer.chat_template": checkpoint.read_json("tokenizer_config.json")["chat_template"],
    }


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """The file, in Q8_0 with keys in Q5_1, and transformers' model with the weights that it has."""
    checkpoint, names = (
        find_checkpoint(DEFAULT_MODEL),
        gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, 30),
    )
    model = AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=torch.float32)
    tensors = {}
    for name, weight in model.requires_grad_(False).named_parameters():
        kind = Type.F32 if weight.dim() == 1 else Type.Q5_1 if "k_proj" in name else Type.Q8_0
        data = gguf.quantize(weight.numpy().copy(), kind)
        weight.copy_(torch.from_numpy(gguf.dequantize(data, kind)))
        if "q_proj" in name or "k_proj" in name:  # the halves of each head take turns
            data = data.reshape(-1, 2, 32, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
        tensors[names.get_name(name, (".weight",))] = data, kind
    path = tmp_path_factory.mktemp("gguf") / "SmolLM2-Q8_0.gguf"
    yield gguf_files.write(path, metadata_of(checkpoint), tensors), model
    path.unlink()


def test_in_float32_it_equals_transformers_and_stays_packed(converted, real_tokenizer):
    (path, theirs), prompt = converted, real_tokenizer.encode(LICENSE)[300:340]
    model = load(path, dtype="float32")
    expected = theirs(torch.tensor([prompt])).logits[0, -2:]
    torch.testing.assert_close(
        torch.stack(logits_after(model, prompt, 2)), expected, atol=3e-4, rtol=0
    )
    assert model.parameters.size_bytes <= 1.15 * path.stat().st_size


def test_a_fleet_chats_with_the_files_own_tokenizer_and_template(converted, real_tokenizer):
    path, _ = converted
    messages = [{"role": "user", "content": "In 2024, what was the capital of France? 🇫🇷"}]
    prompt = real_tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    with Router("up", path, "--set", "kv_cache_config.max_tokens=1024") as fleet:
        body = {"model": str(path), "messages": messages, "temperature": 0, "max_tokens": 200}
        _, chat = fleet.ready().http("/v1/chat/completions", body)
        _, split = fleet.http("/tokenize", {"prompt": LICENSE})
        result = fleet.generate(make_request(prompt[1:], 8))
    assert "Paris" in chat["choices"][0]["message"]["content"]
    assert chat["choices"][0]["finish_reason"] == "stop"
    assert chat["usage"]["prompt_tokens"] == len(prompt)
    assert split["tokens"] == real_tokenizer.encode(LICENSE)

    assert result.perf_metrics.transport == TRANSPORT
    alone = new_request(prompt[1:], 8, wants_log_probs=True)
    ((token_ids, log_probs),) = run_requests(make_engine(load(path)), [alone])
    assert (list(result.output_token_ids), list(result.log_probs)) == (token_ids, log_probs)
