"""Kimi's tokenizer, which comes as ranks for tiktoken. That library is the oracle."""

import base64
import json
import random

import huggingface_hub
import pytest
import tiktoken

from splitserve.models.config.checkpoint import Checkpoint
from splitserve.models.config.generation_config import end_token_ids
from splitserve.models.config.tiktoken_file import KIMI_PATTERN
from splitserve.router.text.tokenizer import Tokenizer
from splitserve.router.text.tool_parsers.selection import FORMATS

PARTS = ["the", "The", "THE", "'s", " ", "  ", "\n", "1234", "汉字", "、", "é", "😀", "a", "b"]
NAMED = {"[BOS]": True, "[EOS]": True, "<|im_end|>": True, FORMATS["kimi_k2"].opening: False}


def draw_text(rng):
    return "".join(rng.choices(PARTS, k=30))


@pytest.fixture
def ranks():
    """Each later token joins two earlier ones. Some span places where the pattern cuts."""
    rng, ranks = random.Random(0), {bytes([byte]): byte for byte in range(256)}
    while len(ranks) < 700:
        start = rng.randrange(20)
        token = draw_text(rng).encode()[start : start + rng.randint(2, 6)]
        if any(token[:cut] in ranks and token[cut:] in ranks for cut in range(1, len(token))):
            ranks.setdefault(token, len(ranks))
    return ranks


@pytest.fixture
def write(tmp_path, monkeypatch, ranks):
    monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))

    def write(module):
        added = {
            len(ranks) + 2 * index: {"content": text, "special": is_special}
            for index, (text, is_special) in enumerate(NAMED.items())
        }
        config = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added}
        config["auto_map"] = {"AutoTokenizer": [f"{module}.TikTokenTokenizer", None]}
        config |= {"bos_token": "[BOS]", "eos_token": "[EOS]"}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
        (tmp_path / "config.json").write_text("{}")
        (tmp_path / f"{module}.py").write_text("raise SystemExit")
        lines = (b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items())
        (tmp_path / "tiktoken.model").write_bytes(b"".join(lines))
        return Checkpoint("kimi", tmp_path)

    return write


def tokenizer_of(checkpoint):
    return Tokenizer({path.name: path.read_bytes() for path in checkpoint.tokenizer_files()}, None)


def test_it_has_the_tokens_of_tiktoken(write, ranks):
    checkpoint, rng = write("tokenization_kimi"), random.Random(1)
    named = {text: len(ranks) + 2 * index for index, text in enumerate(NAMED)}
    theirs = tiktoken.Encoding(
        "", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=named
    )
    ours = tokenizer_of(checkpoint)
    for _ in range(200):
        text = draw_text(rng) + rng.choice(list(NAMED)) + draw_text(rng)
        assert (token_ids := ours.encode(text, True)) == theirs.encode(text, allowed_special="all")
        assert ours.decode(token_ids) == text
    assert [named[text] in ours.special_ids for text in NAMED] == list(NAMED.values())
    assert ours.call_format is FORMATS["kimi_k2"]
    assert end_token_ids(checkpoint, 1000) == [named["[EOS]"]]


def test_another_models_is_refused_by_name(write, caplog):
    assert tokenizer_of(write("tokenization_other")).backend is None
    assert "tiktoken.model: only its own code says how to use it" in caplog.text
