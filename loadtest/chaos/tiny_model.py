"""A random model that loads at once, with one token for each byte."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_VOCAB_SIZE, _WIDTH, _MLP_WIDTH, _NUM_LAYERS = 257, 64, 128, 2


def write_tiny_model(folder: Path, max_positions: int = 1024, seed: int = 0) -> Path:
    """Its weights are large, so that attention is sharp and wrong KV changes the tokens."""
    shapes = {"model.embed_tokens": (_VOCAB_SIZE, _WIDTH), "lm_head": (_VOCAB_SIZE, _WIDTH)}
    norms = ["model.norm"]
    for layer in (f"model.layers.{index}" for index in range(_NUM_LAYERS)):
        shapes |= {f"{layer}.self_attn.{name}_proj": (_WIDTH, _WIDTH) for name in "qkvo"}
        shapes |= {f"{layer}.mlp.{name}_proj": (_MLP_WIDTH, _WIDTH) for name in ("gate", "up")}
        shapes[f"{layer}.mlp.down_proj"] = (_WIDTH, _MLP_WIDTH)
        norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
    random = np.random.default_rng(seed)
    weights = {name: random.normal(0, 0.3, lengths) for name, lengths in shapes.items()}
    weights |= {name: np.ones(_WIDTH) for name in norms}
    tensors = {f"{name}.weight": weight.astype(np.float32) for name, weight in weights.items()}
    save_file(tensors, folder / "model.safetensors")

    config = {
        "model_type": "llama",
        "dtype": "float32",
        "vocab_size": _VOCAB_SIZE,
        "hidden_size": _WIDTH,
        "intermediate_size": _MLP_WIDTH,
        "num_hidden_layers": _NUM_LAYERS,
        "num_attention_heads": 4,
        "max_position_embeddings": max_positions,
        "tie_word_embeddings": False,
        "eos_token_id": _VOCAB_SIZE - 1,
    }
    (folder / "config.json").write_text(json.dumps(config))

    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<eos>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
