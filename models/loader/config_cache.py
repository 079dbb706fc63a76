"""Parsed configs, kept beside the packed weights, so that a worker need not import transformers.

That import takes a second, and 100 MB for good. So a config that is new is parsed by a process of
its own, which runs this module. An entry is a checksum and the `repr` of a `NativeConfig`.
"""

import ast
import contextlib
import importlib.metadata
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import xxhash

from ..config import decoder_config
from ..config.checkpoint import MODELOPT_CONFIG, Checkpoint
from ..config.parsing import NativeConfig, parse_config
from ..config.wrappers.rule import is_native
from .cache_files import cache_path, check_owner, source_digest

_CLASSES: dict[str, Any] = vars(decoder_config) | {"NativeConfig": NativeConfig}
_PLAIN_DTYPES = ("bfloat16", "float16", "float32", "None")  # only torch can make sense of others


def cached_config(checkpoint: Checkpoint) -> NativeConfig | None:
    """As `parse_config`, which it falls back on for errors and for a folder that it cannot use."""
    if is_native(checkpoint.read_json("config.json").get("model_type")):
        with contextlib.suppress(OSError):
            if (found := _read(checkpoint)) is None and "transformers" not in sys.modules:
                command = [sys.executable, "-P", "-m", __name__, checkpoint.folder.absolute()]
                subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
                found = _read(checkpoint)
            return found or _parse_and_store(checkpoint)
    return parse_config(checkpoint)


def _path_of(checkpoint: Checkpoint) -> Path:
    """config.json may name other files, for some versions of transformers."""
    files = sorted(checkpoint.folder.glob("config.*json"))
    files += checkpoint.folder.glob(MODELOPT_CONFIG)
    return cache_path(b"".join(path.read_bytes() for path in files), ".config")


def _checksum(text: bytes) -> bytes:
    """It also covers the code that does the parsing."""
    origin = f"{importlib.metadata.version('transformers')} {source_digest()}"
    return xxhash.xxh3_128_hexdigest(origin.encode() + text).encode()


def _read(checkpoint: Checkpoint) -> NativeConfig | None:
    with contextlib.suppress(FileNotFoundError, ValueError):  # infinity is no literal
        with _path_of(checkpoint).open("rb") as file:
            check_owner(file)
            checksum, _, text = file.read().partition(b" ")
        if checksum == _checksum(text):
            return _evaluate(ast.parse(text, mode="eval").body)
    return None


def _evaluate(node: ast.expr) -> Any:
    """It tells 1 from 1.0, as the model's digest does."""
    if isinstance(node, ast.Call):
        fields = {str(each.arg): _evaluate(each.value) for each in node.keywords}
        return _CLASSES[ast.unparse(node.func)](**fields)
    return ast.literal_eval(node)


def _parse_and_store(checkpoint: Checkpoint) -> NativeConfig | None:
    path, parsed = _path_of(checkpoint), parse_config(checkpoint)
    if parsed and parsed.dtype_name in _PLAIN_DTYPES and path == _path_of(checkpoint):
        text = repr(parsed).encode()
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (new := Path(folder, path.name)).touch(0o600)
            new.write_bytes(_checksum(text) + b" " + text)
            new.replace(path)
    return parsed


if __name__ == "__main__":
    # transformers reads configs without torch too, and then starts in a fifth of the time.
    sys.modules["torch"] = None  # pyright: ignore[reportArgumentType]
    for folder in sys.argv[1:]:
        _parse_and_store(Checkpoint(folder, Path(folder)))
