"""Finding a model's files, in a folder or on the Hugging Face hub."""

import contextlib
import fnmatch
import functools
import hashlib
import json
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import (
    are_progress_bars_disabled,
    disable_progress_bars,
    enable_progress_bars,
)

from ...core.utils.errors import SetupError, first_line
from .packing import read_packing
from .supported import check_supported

logger = logging.getLogger(__name__)

TOKENIZER_FILES = (
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_GENERATION_CONFIG = "generation_config.json"
_ADAPTER_CONFIG = "adapter_config.json"
_SMALL_FILES = (
    *TOKENIZER_FILES,
    *PROCESSOR_FILES,
    *(_GENERATION_CONFIG, _INDEX, _ADAPTER_CONFIG),
    *("modules.json", "*_Pooling/config.json"),  # these and the next are sentence-transformers'
    *("config_sentence_transformers.json", "sentence_bert_config.json"),
)
_NEEDED_BY_CHATS = ("tokenizer_config.json", _GENERATION_CONFIG)
_SAMPLE = 1024  # places in a file, and bytes at each


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path

    def read_json(self, file: str) -> dict[str, Any]:
        try:
            content = json.loads((self.folder / file).read_bytes())
        except (OSError, ValueError) as error:
            raise SetupError(f"Cannot read {file} of {self.name}: {first_line(error)}") from None
        if not isinstance(content, dict):
            raise SetupError(f"{file} of {self.name} is not a JSON object.")
        return content

    def read_json_if_any(self, file: str) -> dict[str, Any]:
        return self.read_json(file) if (self.folder / file).is_file() else {}

    def generation_config(self) -> dict[str, Any]:
        """The model's defaults for generating, which older models keep in config.json."""
        config = self.read_json("config.json")
        own = self.read_json_if_any(_GENERATION_CONFIG) or config
        eos = config.get("eos_token_id", (config.get("text_config") or {}).get("eos_token_id"))
        return {"eos_token_id": eos} | {key: x for key, x in own.items() if x is not None}

    def weight_files(self) -> list[Path]:
        if (self.folder / _WEIGHTS).is_file() or not (self.folder / _INDEX).is_file():
            return [self.folder / _WEIGHTS]
        shards = self.read_json(_INDEX).get("weight_map", {}).values()
        return [self.folder / shard for shard in sorted(set(shards))]

    def sample(self) -> str:
        """A quick digest of parts of its weights, which tells two revisions apart."""
        digest = hashlib.sha256()
        for path in self.weight_files():
            with path.open("rb", buffering=0) as file:
                for start in range(0, size := path.stat().st_size, max(_SAMPLE, size // _SAMPLE)):
                    file.seek(start)
                    digest.update(file.read(_SAMPLE))
        return digest.hexdigest()[:16]

    def vocabulary(self) -> tuple[dict[str, int], dict[str, int]]:
        """Token ids by their text, from tokenizer.json: the plain tokens, and the added ones."""
        tokenizer = self.read_json_if_any("tokenizer.json")
        vocab = tokenizer.get("model", {}).get("vocab", {})
        if isinstance(vocab, list):  # a unigram model's pieces, with their scores
            vocab = {piece: token_id for token_id, (piece, _) in enumerate(vocab)}
        return vocab, {each["content"]: each["id"] for each in tokenizer.get("added_tokens") or ()}

    def tokenizer_files(self) -> list[Path]:
        found = (path for pattern in TOKENIZER_FILES for path in sorted(self.folder.glob(pattern)))
        return [path for path in found if path.is_file()]


def find_checkpoint(
    model: str, may_download: bool = True, quantization: str | None = None, tensor_size: int = 1
) -> Checkpoint:
    """A supported model's files, downloaded (with progress bars) unless they are all here.

    A quantized one that rules out the given settings is refused before its weights are downloaded.
    """

    def check(checkpoint: Checkpoint) -> None:
        check_supported(model, config_json := checkpoint.read_json("config.json"))
        if packing := read_packing(model, config_json):
            packing.check_settings(quantization, tensor_size)
        if (checkpoint.folder / _ADAPTER_CONFIG).is_file():
            raise SetupError(
                f"{model} has an {_ADAPTER_CONFIG} beside its weights, which transformers applies. "
                "Serve a folder without it, and name any adapter in lora_config.lora_dir."
            )

    folder = Path(model).expanduser()
    if not folder.is_dir():
        cached = _cached(model)
        if cached is None and not may_download:
            cause = "it is neither a folder nor in the Hugging Face cache. Download it first"
            raise SetupError(f"Cannot find the model {model}: {cause}.")
        if cached is not None and may_download:
            _complete(model, cached)
        folder = cached or _download(model, check)
    checkpoint = Checkpoint(model, folder)
    check(checkpoint)
    for path in checkpoint.weight_files():
        if not path.is_file():
            raise SetupError(f"{model} has no {path.name}. Only safetensors weights are loaded.")
    return checkpoint


def find_config(model: str) -> Checkpoint:
    """A checkpoint that may have nothing but its config.json."""
    if (folder := Path(model).expanduser()).is_dir():
        return Checkpoint(model, folder)
    with _explaining_downloads(model), _without_progress_bars():
        cached = huggingface_hub.try_to_load_from_cache(model, "config.json")
        is_cached = isinstance(cached, str)
        file = cached if is_cached else huggingface_hub.hf_hub_download(model, "config.json")
    return Checkpoint(model, Path(file).parent)


def find_files(name: str, files: list[str], kind: str) -> Path:
    """A folder, or the copy of those of these files that Hugging Face has under this name."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    if name.startswith(("/", ".", "~")):
        raise SetupError(f"Cannot find the {kind} {name}: it is not a folder.")
    with _explaining_downloads(name, kind), _without_progress_bars():
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=files))


def _cached(model: str) -> Path | None:
    """The copy that an earlier start downloaded. Using it needs no network."""
    try:
        config = huggingface_hub.try_to_load_from_cache(model, "config.json")
    except ValueError:
        return None
    if not isinstance(config, str):
        return None
    checkpoint = Checkpoint(model, Path(config).parent)
    needed = [*checkpoint.weight_files(), checkpoint.folder / "tokenizer.json"]
    return checkpoint.folder if all(path.is_file() for path in needed) else None


def _complete(model: str, folder: Path) -> None:
    """Fetch the small files that a cached copy lacks, as when another program downloaded it."""
    if not _may_lack(model, folder):
        return
    try:
        with _explaining_downloads(model), _without_progress_bars():
            files = list(_SMALL_FILES)
            huggingface_hub.snapshot_download(model, revision=folder.name, allow_patterns=files)
            # Offline, that may pass without a word. This fails, or else notes what is not there.
            for name in _may_lack(model, folder):
                with contextlib.suppress(hub_errors.RemoteEntryNotFoundError):
                    huggingface_hub.hf_hub_download(model, name, revision=folder.name)
        return
    except SetupError as error:
        logger.debug("%s", error)
    missing = _may_lack(model, folder)
    problem = f"The cached copy of {model} may lack {', '.join(missing)}, which cannot be fetched."
    if not set(missing).isdisjoint(_NEEDED_BY_CHATS):
        raise SetupError(f"{problem} To serve it as it is, give its folder: {folder}")
    logger.warning("%s", problem)


def _may_lack(model: str, folder: Path) -> list[str]:
    """The small files that the repository may have and the cached copy does not."""
    try:
        listed = [f.path for f in huggingface_hub.get_cached_repo_tree(model, revision=folder.name)]
    except Exception:  # there is no list, or the hub client is too old to keep one
        look_up = functools.partial(huggingface_hub.try_to_load_from_cache, revision=folder.name)
        return [name for name in _SMALL_FILES if "*" not in name and look_up(model, name) is None]
    wanted = (name for pattern in _SMALL_FILES for name in fnmatch.filter(listed, pattern))
    return [name for name in wanted if not (folder / name).is_file()]


def _download(model: str, check: Callable[[Checkpoint], None]) -> Path:
    with _explaining_downloads(model):
        with _without_progress_bars():
            folder = Path(huggingface_hub.hf_hub_download(model, "config.json")).parent
            checkpoint, revision = Checkpoint(model, folder), folder.name
            check(checkpoint)
            logger.info("Downloading %s", model)
            small = list(_SMALL_FILES)
            huggingface_hub.snapshot_download(model, revision=revision, allow_patterns=small)
            check(checkpoint)
        # The weights come last, so that a download that was cut short never looks complete.
        for path in checkpoint.weight_files():
            with contextlib.suppress(hub_errors.RemoteEntryNotFoundError):  # the caller says so
                huggingface_hub.hf_hub_download(model, path.name, revision=revision)
    return folder


@contextlib.contextmanager
def _without_progress_bars() -> Iterator[None]:
    """In the hub clients that transformers 5.17 takes, disabling them is no context manager."""
    were_shown = not are_progress_bars_disabled()
    disable_progress_bars()
    try:
        yield
    finally:
        if were_shown:
            enable_progress_bars()


@contextlib.contextmanager
def _explaining_downloads(model: str, kind: str = "model") -> Iterator[None]:
    try:
        yield
        return
    except SetupError:
        raise
    except hub_errors.GatedRepoError:
        cause = "it is gated. Accept its licence on huggingface.co, and set HF_TOKEN"
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        cause = "Hugging Face has no such model (a private one needs HF_TOKEN)"
    except Exception as error:  # the hub client lets its HTTP library's errors through
        cause = f"downloading it failed: {first_line(error).rstrip('.')}"
    raise SetupError(f"Cannot find the {kind} {model}: it is not a folder, and {cause}.")
