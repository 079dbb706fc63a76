"""Writes the tiny GGUF files in stored/gguf with llama.cpp's converter and its quantizer.

Usage: write_gguf.py LLAMA_CPP_SOURCE LLAMA_QUANTIZE

Run it with a Python that has torch, transformers, accelerate and sentencepiece. The environment in
which benchmarks/peers builds llama.cpp has both arguments. Beside each file go transformers'
float32 logits for the original model, and the original tokenizer's ids for some texts.
"""

import inspect
import json
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import sentencepiece
import tokenizers
import torch
import transformers

STORED = Path(__file__).with_name("stored") / "gguf"
CORPUS = inspect.getdoc(json).splitlines()
TEXTS = ["Encoding basic Python objects", "  json.dumps(12345)\n\n", "It's naïve 😀"]
PROMPT = torch.randint(300, (1, 40), generator=torch.Generator().manual_seed(0))
TEMPLATE = "{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}"
SIZES = {"vocab_size": 340, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}
SIZES |= {
    "max_position_embeddings": 512,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}

_STRETCHED = {"rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
_LLAMA3 = _STRETCHED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONGROPE = {"rope_type": "longrope", "rope_theta": 500.0, "partial_rotary_factor": 0.75}
_LONGROPE |= {"short_factor": [1.0, 1.5, 2.0], "long_factor": [1.0, 3.0, 5.0]}
_GEMMA = {"head_dim": 8, "query_pre_attn_scalar": 8, "sliding_window": 16}
_GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 500.0, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
_QWEN35 = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_QWEN35 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 16}
_QWEN35 |= {"linear_key_head_dim": 8, "linear_value_head_dim": 32}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MODELS = {
    "llama": {"rope_parameters": _LLAMA3, "attention_bias": True, "mlp_bias": True},
    "qwen2": {"rope_parameters": _STRETCHED | {"rope_type": "yarn"}},
    "qwen3": {"head_dim": 16, "tie_word_embeddings": True},
    "qwen3_moe": _EXPERTS | {"norm_topk_prob": True, "head_dim": 8},
    "qwen3_5_text": _QWEN35,
    "qwen3_5_moe_text": _QWEN35 | _EXPERTS | {"shared_expert_intermediate_size": 24},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}
    | {"block_auto_adjust_ff_dim": False},
    "gpt_oss": {"num_hidden_layers": 2, "head_dim": 8, "sliding_window": 16}
    | {"num_local_experts": 4, "num_experts_per_tok": 2}
    | {"rope_parameters": _STRETCHED | {"rope_type": "yarn", "truncate": False}},
    "smollm3": {"num_hidden_layers": 4},
    "granite": {"attention_multiplier": 0.2, "embedding_multiplier": 2.0}
    | {"residual_multiplier": 0.7, "logits_scaling": 1.5},
    "mixtral": {"num_local_experts": 4},
    "gemma2": _GEMMA
    | {"num_hidden_layers": 2, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA | {"num_hidden_layers": 6, "rope_parameters": _GEMMA3_ROPE},
    "phi3": {"original_max_position_embeddings": 64, "rope_parameters": _LONGROPE}
    | {"sliding_window": 16},
}
# K-quants need rows of 256. The quantizer gives `down_proj` another type, as it does in SmolLM2.
WIDE = {"hidden_size": 256, "intermediate_size": 192, "initializer_range": 0.05}
WIDE |= {"tie_word_embeddings": True}


def write_byte_level(folder):
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(CORPUS, 330, show_progress=False, special_tokens=["<|im_end|>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=trained._tokenizer, eos_token="<|im_end|>"
    )
    tokenizer.save_pretrained(folder)
    return [tokenizer.encode(text) for text in TEXTS]


def write_sentencepiece(folder, has_prefix):
    options = {"model_type": "bpe", "vocab_size": 340, "byte_fallback": True, "minloglevel": 2}
    options |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    options |= {"model_prefix": str(folder / "tokenizer"), "add_dummy_prefix": has_prefix}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), character_coverage=0.98, **options
    )
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    trained = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    return trained.encode(TEXTS, add_bos=True)


def convert(family, options, path, *flags):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, tensor in model.named_parameters():
        tensor -= 4 * name.endswith("A_log")  # so that a state lasts
        is_vector = tensor.dim() == 1 or name.endswith("bias")
        tensor.copy_((tensor + 0.3 * torch.randn_like(tensor) * is_vector).bfloat16())
    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(folder := Path(scratch))
        if not family.startswith(("gemma", "mixtral", "phi3")):
            ids = write_byte_level(folder)
        else:
            ids = write_sentencepiece(folder, has_prefix=not family.startswith("gemma"))
        flags += ("--no-mtp",) * family.startswith("qwen3_5")
        (folder / "chat_template.jinja").write_text(TEMPLATE)
        arguments = [
            "",
            scratch,
            "--outtype=bf16",
            f"--outfile={path}",
            "--model-name=tiny",
            *flags,
        ]
        # It knows a way of splitting text only by a published tokenizer's results.
        splitting = mock.patch("conversion.base.TextModel.get_vocab_base_pre", lambda *_: "gpt-2")
        with splitting, mock.patch("sys.argv", arguments):
            runpy.run_path(f"{SOURCE}/convert_hf_to_gguf.py", run_name="__main__")
    return model, dict(zip(TEXTS, ids, strict=True))


def expect(name, model, ids):
    logits = [round(x, 6) for x in model.eval()(PROMPT).logits[0, -1].tolist()]
    expected = {"prompt": PROMPT[0].tolist(), "logits": logits, "texts": ids}
    (STORED / f"{name}.json").write_text(json.dumps(expected) + "\n")


def write_k_quants():
    """In two parts. Its logits are those of the weights as transformers dequantizes them."""
    with tempfile.TemporaryDirectory() as folder:
        convert("llama", WIDE, Path(folder, "one.gguf"))
        _, ids = convert("llama", WIDE, Path(folder, "two.gguf"), "--split-max-tensors=6")
        parts = [f"{folder}/two-00001-of-00002.gguf", STORED / "llama-Q4_K_M.gguf"]
        for files in ([f"{folder}/one.gguf", f"{folder}/whole.gguf"], ["--keep-split", *parts]):
            subprocess.run([QUANTIZE, *files, "Q4_K_M"], check=True, capture_output=True)
        options = {"gguf_file": "whole.gguf", "dtype": torch.float32}
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    expect("llama-Q4_K_M", model, ids)


if __name__ == "__main__":
    SOURCE, QUANTIZE = sys.argv[1:]
    sys.path[:0] = [SOURCE, f"{SOURCE}/gguf-py"]
    os.environ["HF_HUB_OFFLINE"] = "1"
    torch.set_grad_enabled(False)
    shutil.rmtree(STORED, ignore_errors=True)
    STORED.mkdir()
    for family, options in MODELS.items():
        expect(family, *convert(family, options, STORED / f"{family}.gguf"))
    write_k_quants()
