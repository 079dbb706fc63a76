"""A Llama checkpoint with random weights, for what has to load one from disk."""

import contextlib
import itertools
import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from safetensors.torch import save_file
from shapes import RandomWeights
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from splitserve.models.config.decoder_config import DecoderConfig

from .card import Card
from .llama import LLAMA, TOY_LLAMA


@contextlib.contextmanager
def random_checkpoint(card: Card) -> Iterator[Path]:
    """Llama-3-8B's widths with 8 layers, which is 5.6 GB. No token ends an output."""
    config = TOY_LLAMA if card.is_toy else replace(LLAMA, num_layers=8)
    weights = RandomWeights(card.device, card.dtype)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_file(
            {key: weights.read(key, *shape).cpu() for key, shape in _shapes(config).items()},
            folder / "model.safetensors",
            metadata={"format": "pt"},
        )
        card.free_bytes()
        dtype = str(card.dtype).removeprefix("torch.")
        (folder / "config.json").write_text(json.dumps(_hf_config(config) | {"dtype": dtype}))
        _tokenizer(config.vocab_size).save(str(folder / "tokenizer.json"))
        yield folder


def _shapes(config: DecoderConfig) -> dict[str, tuple[int, ...]]:
    width, inner = config.hidden_size, config.intermediate_size
    queries, keys = (n * config.head_size for n in (config.num_heads, config.num_kv_heads))
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    shapes: dict[str, tuple[int, ...]] = {"model.norm": (width,)}
    shapes |= dict.fromkeys(("model.embed_tokens", "lm_head"), (config.vocab_size, width))
    for index in range(config.num_layers):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _hf_config(config: DecoderConfig) -> dict[str, object]:
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": config.num_heads,
        "num_key_value_heads": config.num_kv_heads,
        "head_dim": config.head_size,
        "max_position_embeddings": config.max_positions,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": None,
    }


def _tokenizer(vocab_size: int) -> Tokenizer:
    """Every id has text, so that the router has as much to decode as with a real one."""
    words = (f"w{number}" for number in itertools.count(10))
    tokens = itertools.chain(sorted(pre_tokenizers.ByteLevel.alphabet()), words)
    tokenizer = Tokenizer(models.BPE(dict(zip(tokens, range(vocab_size), strict=False)), []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
