"""Making a tokenizer.json of Kimi's tiktoken.model, without running the checkpoint's code."""

import base64
import functools
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from .hub import derived_folder

logger = logging.getLogger(__name__)

_KIMI_CLASS = "tokenization_kimi.TikTokenTokenizer"
_NUM_RESERVED = 256  # ids after the file's own, of which the config names some
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE_WORD, _AFTER_WORD = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_PATTERN = "|".join(
    (
        r"\p{Han}+",
        f"{_BEFORE_WORD}{_UPPER}*{_LOWER}+{_AFTER_WORD}",
        f"{_BEFORE_WORD}{_UPPER}+{_LOWER}*{_AFTER_WORD}",
        *(r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
    )
)
"""How text is cut before merging. The file does not say, so only a known tokenizer can be read."""


def convert(ranks_file: Path, config: dict[str, Any]) -> Path | None:
    """The path of the tokenizer.json, if one can be made. `config` is tokenizer_config.json."""
    return _convert(ranks_file, ranks_file.read_bytes(), json.dumps(config))


@functools.lru_cache(4)
def _convert(path: Path, ranks: bytes, config: str) -> Path | None:
    def files() -> Iterator[tuple[str, str]]:
        yield "tokenizer.json", _tokenizer_from(ranks, json.loads(config)).to_str()

    source = Path(__file__).read_bytes() + ranks + config.encode()
    try:
        return derived_folder("tiktoken", source, files()) / "tokenizer.json"
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        logger.warning(
            "Cannot use %s: %s. Set tokenizer to one with a tokenizer.json.", path, error
        )
        return None


def _tokenizer_from(ranks_file: bytes, config: dict[str, Any]) -> Tokenizer:
    from transformers.convert_slow_tokenizer import bytes_to_unicode  # a slow import

    classes = (config.get("auto_map") or {}).get("AutoTokenizer") or ()
    if not any(str(name).endswith(_KIMI_CLASS) for name in classes):
        raise ValueError(f"only its own code says how to use it, and that is not {_KIMI_CLASS}")
    lines = (line.split() for line in ranks_file.splitlines() if line)
    letters = bytes_to_unicode()
    vocab = {
        base64.b64decode(token).decode("latin-1").translate(letters): int(rank)
        for token, rank in lines
    }
    if sorted(vocab.values()) != list(range(len(vocab))):
        raise ValueError("its ranks have gaps or repeats")
    tokenizer: Any = Tokenizer(models.BPE(vocab, _merges(vocab), ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(KIMI_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    named = config.get("added_tokens_decoder") or {}
    ids = range(len(vocab), len(vocab) + _NUM_RESERVED)
    added = (
        named.get(str(i)) or {"content": f"<|reserved_token_{i}|>", "special": True} for i in ids
    )
    tokenizer.add_tokens(
        [AddedToken(t["content"], special=bool(t.get("special")), normalized=False) for t in added]
    )
    return tokenizer


def _merges(vocab: dict[str, int]) -> list[tuple[str, str]]:
    """tiktoken joins any two neighbours that make a token, the one of the lowest rank first."""
    merges = []
    for token in sorted(vocab, key=vocab.__getitem__):
        halves = ((token[:cut], token[cut:]) for cut in range(1, len(token)))
        known = [pair for pair in halves if pair[0] in vocab and pair[1] in vocab]
        merges += sorted(known, key=lambda pair: (vocab[pair[0]], vocab[pair[1]]))
    return merges
