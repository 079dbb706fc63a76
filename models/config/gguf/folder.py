"""Writing out a GGUF file's config and tokenizer, so that all other code reads them as usual."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ....core.utils.errors import SetupError
from ..hub import derived_folder
from .architectures import read_config, shortest
from .header import Gguf
from .tokenizer import Vocabulary

_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def describe_in_folder(model: str, gguf: Gguf, with_tokenizer: bool) -> Path:
    config = read_config(model, gguf)
    try:
        vocabulary = Vocabulary(gguf)
        config["eos_token_id"] = vocabulary.end_token_ids()
        sampling = {key: gguf.metadata.get(f"general.sampling.{key}") for key in _SAMPLING_KEYS}
        files: dict[str, Any] = {
            "config.json": config,
            "generation_config.json": {
                _SAMPLING_KEYS[key]: shortest(x) for key, x in sampling.items() if x is not None
            },
        }
        own = [item for item in gguf.metadata.items() if item[0].startswith("tokenizer.")]
        code = Path(__file__).with_name("tokenizer.py").read_bytes()

        def texts() -> Iterator[tuple[str, str]]:
            yield from ((name, json.dumps(content)) for name, content in files.items())
            if with_tokenizer:
                yield "tokenizer_config.json", json.dumps(vocabulary.tokenizer_config())
                yield "tokenizer.json", vocabulary.tokenizer().to_str()

        return derived_folder(
            "gguf", code + json.dumps([files, with_tokenizer and own]).encode(), texts()
        )
    except (AttributeError, TypeError, ValueError) as error:
        raise SetupError(
            f"The tokenizer in {model} cannot be used: {error}. Set tokenizer to the name or the "
            "folder of the original model."
        ) from None
