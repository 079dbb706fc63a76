"""A real checkpoint whose arithmetic costs next to nothing, for measuring all that surrounds it."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

from splitserve.core.config.settings import DEFAULT_MODEL
from splitserve.models.config.checkpoint import find_checkpoint

# The tokenizer is SmolLM2's, whole. The model knows only its commonest tokens, since even to
# write and scan logits for all of them would cost more than a token's way through the router.
VOCAB_SIZE = 2048
WIDTH = 16


def write_free_model(folder: Path, vocab_size: int = VOCAB_SIZE, max_positions: int = 1024) -> Path:
    """Its one layer adds nothing. Greedy decoding walks through all tokens, in a shuffled order."""
    generator = torch.Generator().manual_seed(0)
    embedding = torch.nn.functional.normalize(torch.randn(vocab_size, WIDTH, generator=generator))
    order = torch.randperm(vocab_size, generator=generator)
    head = torch.empty_like(embedding)
    head[order.roll(-1)] = embedding[order]  # each token is closest to its successor's row

    weights = {"model.embed_tokens": embedding, "lm_head": head, "model.norm": torch.ones(WIDTH)}
    for norm in ("input_layernorm", "post_attention_layernorm"):
        weights[f"model.layers.0.{norm}"] = torch.ones(WIDTH)
    for name in (*(f"self_attn.{x}" for x in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"):
        weights[f"model.layers.0.{name}_proj"] = torch.zeros(WIDTH, WIDTH)
    tensors = {f"{name}.weight": weight.bfloat16() for name, weight in weights.items()}
    save_file(tensors, folder / "model.safetensors")

    for path in find_checkpoint(DEFAULT_MODEL).tokenizer_files():
        shutil.copyfile(path, folder / path.name)
    config = {
        "model_type": "llama",
        "dtype": "bfloat16",
        "vocab_size": vocab_size,
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "max_position_embeddings": max_positions,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder
