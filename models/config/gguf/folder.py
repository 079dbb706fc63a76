"""Writing out a GGUF file's config and tokenizer, so that all other code reads them as usual.

The folder is named by what it is made from, so a machine's workers share it, and workers on any
machine have the same bytes.
"""

import contextlib
import json
import tempfile
from pathlib import Path
from typing import Any

import huggingface_hub
import xxhash

from ....core.utils.errors import SetupError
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
        folder = _folder_for(json.dumps([files, with_tokenizer and own]))
        if folder.is_dir():
            return folder
        texts = {name: json.dumps(content) for name, content in files.items()}
        if with_tokenizer:
            texts["tokenizer_config.json"] = json.dumps(vocabulary.tokenizer_config())
            texts["tokenizer.json"] = vocabulary.tokenizer().to_str()
    except (AttributeError, TypeError, ValueError) as error:
        raise SetupError(
            f"The tokenizer in {model} cannot be used: {error}. Set tokenizer to the name or the "
            "folder of the original model."
        ) from None
    try:
        return _write(folder, texts)
    except OSError:  # there is no cache, so this process has a folder of its own
        return _write(Path(tempfile.mkdtemp(prefix="splitserve-"), "gguf"), texts)


def _folder_for(content: str) -> Path:
    code = Path(__file__).with_name("tokenizer.py").read_bytes()
    name = xxhash.xxh3_128_hexdigest(code + content.encode())
    return Path(huggingface_hub.constants.HF_ASSETS_CACHE, "splitserve", "gguf", name)


def _write(folder: Path, texts: dict[str, str]) -> Path:
    """It appears whole, or not at all."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (new := Path(scratch, folder.name)).mkdir()
        for name, text in texts.items():
            (new / name).write_text(text, "utf-8")
        with contextlib.suppress(OSError):  # another worker may have been first
            new.rename(folder)
    return folder
