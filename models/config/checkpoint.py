"""Finding a model's files: in a folder, in a GGUF file, or on the Hugging Face hub."""

import fnmatch
import hashlib
import json
import logging
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...core.config.settings import WorkerSettings
from ...core.utils.errors import SetupError, first_line
from .gguf.header import Gguf, parts_of, read_gguf, read_local
from .gguf.on_hub import cached_parts, list_parts, split_quant
from .hub import Repo, without_progress_bars
from .packing import Packing, read_packing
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
REFUSED_STATUS = 3  # of a dry run
MODELOPT_CONFIG = "hf_quant_config.json"
_TIKTOKEN = "tiktoken.model"
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_GENERATION_CONFIG = "generation_config.json"
_ADAPTER_CONFIG = "adapter_config.json"
_SMALL_FILES = (
    *TOKENIZER_FILES,
    *PROCESSOR_FILES,
    *(_GENERATION_CONFIG, _INDEX, _ADAPTER_CONFIG, MODELOPT_CONFIG, _TIKTOKEN),
    *("modules.json", "*_Pooling/config.json"),  # these and the next are sentence-transformers'
    *("config_sentence_transformers.json", "sentence_bert_config.json"),
)
_NEEDED_BY_CHATS = ("tokenizer_config.json", _GENERATION_CONFIG)
_SAMPLE = 1024  # places in a file, and bytes at each


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path  # for a GGUF file, one that describes it
    tokenizer_folder: Path | None = None  # if the tokenizer is not its own
    gguf_files: tuple[Path, ...] = ()
    download_dir: str | None = None  # also for what goes with it, such as an adapter

    def path_of(self, file: str) -> Path:
        is_tokenizers = file in TOKENIZER_FILES and file != "config.json"
        path = ((self.tokenizer_folder if is_tokenizers else None) or self.folder) / file
        if file == "tokenizer.json" and not path.exists() and path.with_name(_TIKTOKEN).is_file():
            from .tiktoken_file import convert  # it imports tokenizers

            config = self.read_json_if_any("tokenizer_config.json")
            return convert(path.with_name(_TIKTOKEN), config) or path
        return path

    def read_json(self, file: str) -> dict[str, Any]:
        try:
            content = json.loads(self.path_of(file).read_bytes())
        except (OSError, ValueError) as error:
            raise SetupError(f"Cannot read {file} of {self.name}: {first_line(error)}") from None
        if not isinstance(content, dict):
            raise SetupError(f"{file} of {self.name} is not a JSON object.")
        return content

    def read_json_if_any(self, file: str) -> dict[str, Any]:
        return self.read_json(file) if self.path_of(file).is_file() else {}

    def read_config_json(self) -> dict[str, Any]:
        """With ModelOpt's quantization config, which older exports have only in its own file."""
        config = self.read_json("config.json")
        if not config.get("quantization_config") and (
            own := self.read_json_if_any(MODELOPT_CONFIG)
        ):
            config["quantization_config"] = own | {"quant_method": "modelopt"}
        return config

    def packing(self) -> Packing | None:
        return read_packing(self.name, self.read_config_json())

    def read_gguf(self) -> Gguf | None:
        return read_local(self.gguf_files) if self.gguf_files else None

    def generation_config(self) -> dict[str, Any]:
        """The model's defaults for generating, which older models keep in config.json."""
        config = self.read_json("config.json")
        own = self.read_json_if_any(_GENERATION_CONFIG) or config
        eos = config.get("eos_token_id", (config.get("text_config") or {}).get("eos_token_id"))
        return {"eos_token_id": eos} | {key: x for key, x in own.items() if x is not None}

    def weight_files(self) -> list[Path]:
        if self.gguf_files:
            return list(self.gguf_files)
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
        folder = self.tokenizer_folder or self.folder
        found = (
            path
            for name in TOKENIZER_FILES
            for path in (
                [self.path_of(name)] if name == "tokenizer.json" else sorted(folder.glob(name))
            )
        )
        return [path for path in found if path.is_file()]


Check = Callable[[Checkpoint], None]


def model_of(settings: WorkerSettings) -> Repo:
    return Repo(settings.model, settings.revision, settings.download_dir)


def tokenizer_of(settings: WorkerSettings) -> Repo | None:
    """None if it is the model's own."""
    name, revision = settings.tokenizer or settings.model, settings.tokenizer_revision
    if name == settings.model and revision in (None, settings.revision):
        return None
    return Repo(name, revision, settings.download_dir)


def find_checkpoint(
    model: str | Repo,
    may_download: bool = True,
    quantization: str | None = None,
    tensor_size: int = 1,
    tokenizer: Repo | None = None,
    max_seq_len: int | None = None,
) -> Checkpoint:
    """A supported model's files, downloaded (with progress bars) unless they are all here.

    One that cannot run, or not with the given settings, is refused before its weights download.
    """
    repo = Repo(model) if isinstance(model, str) else model
    name, tokenizer_folder = repo.name, tokenizer and find_tokenizer(tokenizer)
    if (
        tokenizer
        and tokenizer_folder
        and not Checkpoint(tokenizer.name, tokenizer_folder).path_of("tokenizer.json").is_file()
    ):
        raise SetupError(f"The tokenizer {tokenizer.name} has no tokenizer.json.")

    def check(checkpoint: Checkpoint) -> None:
        check_supported(name, checkpoint.read_config_json())
        if packing := checkpoint.packing():
            packing.check_settings(quantization, tensor_size)
        if (checkpoint.folder / _ADAPTER_CONFIG).is_file():
            raise SetupError(
                f"{name} has an {_ADAPTER_CONFIG} beside its weights, which transformers applies. "
                "Serve a folder without it, and name any adapter in lora_config.lora_dir."
            )

    if (found := _find_here(repo, needs_tokenizer=tokenizer is None)) is None:
        if not may_download:
            cause = "it is neither a folder nor in the Hugging Face cache. Download it first"
            raise SetupError(f"Cannot find the model {name}: {cause}.")
        if split_quant(repo) is None:
            found = _download(repo, check, max_seq_len)
        else:
            found = _download_gguf(repo, check, tokenizer is None)
    elif may_download and not (found.gguf_files or repo.local_path()):
        _complete(repo, found.folder)
    check(
        found := replace(found, tokenizer_folder=tokenizer_folder, download_dir=repo.download_dir)
    )
    for path in found.weight_files():
        if not path.is_file():
            raise SetupError(
                f"{name} has no {path.name}. Only safetensors and GGUF weights are loaded."
            )
    if tokenizer is not None:
        _check_vocabulary(found, tokenizer.name)
    return found


def find_config(model: str | Repo, needs_tokenizer: bool = False) -> Checkpoint:
    """A checkpoint that may have nothing but its config.json and, if asked, its tokenizer."""
    repo = Repo(model) if isinstance(model, str) else model
    if found := _find_here(repo, needs_tokenizer):
        return found
    with repo.explaining_failures(), without_progress_bars():
        if split_quant(repo):
            return _describe_on_hub(repo, needs_tokenizer)[0]
        cached = repo.look_up("config.json")
        folder = Path(cached).parent if isinstance(cached, str) else _download_config(repo)
    return Checkpoint(repo.name, folder, find_tokenizer(repo) if needs_tokenizer else None)


def find_tokenizer(repo: Repo) -> Path:
    """The folder of a tokenizer's files. Once they have been downloaded, this needs no network."""
    folder = repo.local_path("tokenizer_revision")
    if folder and not folder.is_dir():
        raise SetupError(
            f"The tokenizer {repo.name} is a file. Name the folder of a tokenizer.json."
        )
    if folder is None and isinstance(cached := repo.look_up("tokenizer.json"), str):
        _complete(repo, folder := Path(cached).parent)
    return folder or find_files(repo, _SMALL_FILES, "tokenizer")


def find_files(repo: Repo, files: Sequence[str], kind: str) -> Path:
    """A folder, or the copy of those of these files that Hugging Face has under this name."""
    if (folder := Path(repo.name).expanduser()).is_dir():
        return folder
    if repo.name.startswith(("/", ".", "~")):
        raise SetupError(f"Cannot find the {kind} {repo.name}: it is not a folder.")
    with repo.explaining_failures(kind), without_progress_bars():
        return repo.download_matching(files)


def _find_here(repo: Repo, needs_tokenizer: bool) -> Checkpoint | None:
    """At its path, or the copy that an earlier start downloaded. This needs no network."""
    if path := repo.local_path():
        if path.is_file():
            return _from_gguf(
                repo.name, [*map(path.with_name, parts_of(path.name))], needs_tokenizer
            )
        if not (path / "config.json").exists() and (files := sorted(path.glob("*.gguf"))):
            raise SetupError(f"{repo.name} has no config.json. Name a GGUF file, as in {files[0]}.")
        return Checkpoint(repo.name, path)
    if named := split_quant(repo):
        files = cached_parts(*named)
        return _from_gguf(repo.name, files, needs_tokenizer) if files else None
    if repo.name.endswith(".gguf"):
        raise SetupError(f"There is no file {repo.name}. On Hugging Face, name one as REPO:QUANT.")
    if not isinstance(config := repo.look_up("config.json"), str):
        return None
    checkpoint = Checkpoint(repo.name, Path(config).parent)
    needed = [*checkpoint.weight_files(), *[checkpoint.path_of("tokenizer.json")] * needs_tokenizer]
    return checkpoint if all(path.is_file() for path in needed) else None


def _from_gguf(name: str, files: Sequence[Path], needs_tokenizer: bool) -> Checkpoint:
    return replace(_describe(name, read_local(files), needs_tokenizer), gguf_files=tuple(files))


def _describe(name: str, gguf: Gguf, needs_tokenizer: bool) -> Checkpoint:
    from .gguf.folder import describe_in_folder  # it imports tokenizers

    return Checkpoint(name, describe_in_folder(name, gguf, needs_tokenizer))


def _describe_on_hub(model: Repo, needs_tokenizer: bool) -> tuple[Checkpoint, Repo, list[str]]:
    """From the headers alone. The others are its repository, and its files there."""
    named = split_quant(model)
    assert named
    files, repo = list_parts(*named), named[0]
    return _describe(model.name, read_gguf(files, repo.open), needs_tokenizer), repo, files


def _check_vocabulary(checkpoint: Checkpoint, tokenizer: str) -> None:
    """Added tokens are left out, since some published tokenizers have one too many."""
    config, (vocab, added) = checkpoint.read_json("config.json"), checkpoint.vocabulary()
    size = (config.get("text_config") or config).get("vocab_size")
    needed = max(set(vocab.values()).difference(added.values()), default=0) + 1
    if isinstance(size, int) and needed > size:
        raise SetupError(
            f"The tokenizer {tokenizer} has {needed} tokens, but {checkpoint.name} only {size}."
        )


def _complete(repo: Repo, folder: Path) -> None:
    """Fetch the small files that a cached copy lacks, as when another program downloaded it."""
    if not _may_lack(repo := repo.at(folder), folder):
        return
    try:
        with repo.explaining_failures(), without_progress_bars():
            repo.download_matching(_SMALL_FILES)
            # Offline, that may pass without a word. This fails, or else notes what is not there.
            for name in _may_lack(repo, folder):
                repo.download_if_any(name)
        return
    except SetupError as error:
        logger.debug("%s", error)
    missing = _may_lack(repo, folder)
    problem = (
        f"The cached copy of {repo.name} may lack {', '.join(missing)}, which cannot be fetched."
    )
    if not set(missing).isdisjoint(_NEEDED_BY_CHATS):
        raise SetupError(f"{problem} To serve it as it is, give its folder: {folder}")
    logger.warning("%s", problem)


def _may_lack(repo: Repo, folder: Path) -> list[str]:
    """The small files that the repository may have and the cached copy does not."""
    try:
        listed = repo.list_cached_tree()
    except Exception:  # there is no list, or the hub client is too old to keep one
        return [name for name in _SMALL_FILES if "*" not in name and repo.look_up(name) is None]
    wanted = (name for pattern in _SMALL_FILES for name in fnmatch.filter(listed, pattern))
    return [name for name in wanted if not (folder / name).is_file()]


def _dry_run(checkpoint: Checkpoint, max_seq_len: int | None) -> None:
    """In a process of its own, since it may import torch, and this one may become a router."""
    command = [sys.executable, "-P", "-m", "splitserve.models.loader.dry_run"]
    command += [checkpoint.name, str(checkpoint.folder), str(max_seq_len or 0)]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    if run.returncode == REFUSED_STATUS:  # after any other failure, loading it will tell
        raise SetupError(run.stdout.strip())


def _download_config(repo: Repo) -> Path:
    return repo.download("config.json").parent


def _download(repo: Repo, check: Check, max_seq_len: int | None) -> Checkpoint:
    with repo.explaining_failures():
        with without_progress_bars():
            check(checkpoint := Checkpoint(repo.name, _download_config(repo)))
            logger.info("Downloading %s", repo.name)
            (repo := repo.at(checkpoint.folder)).download_matching(_SMALL_FILES)
            check(checkpoint)
        _dry_run(checkpoint, max_seq_len)
        # The weights come last, so that a download that was cut short never looks complete.
        for path in checkpoint.weight_files():
            repo.download_if_any(path.name)  # the caller says if there is none
    return checkpoint


def _download_gguf(model: Repo, check: Check, needs_tokenizer: bool) -> Checkpoint:
    with model.explaining_failures():
        described, repo, (first, *others) = _describe_on_hub(model, needs_tokenizer)
        check(described)
        logger.info("Downloading %s", model.name)
        files = [repo.download(first)]
        files += map(repo.at(files[0].parents[first.count("/")]).download, others)
    return _from_gguf(model.name, files, needs_tokenizer)
