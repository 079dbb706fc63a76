"""A repository on the Hugging Face hub, and its copy in the cache."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import huggingface_hub
import xxhash
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import (
    are_progress_bars_disabled,
    disable_progress_bars,
    enable_progress_bars,
)

from ...core.utils.errors import SetupError, first_line


class Repo(NamedTuple):
    """A name that may be a path instead. Call its downloads within `explaining_failures`."""

    name: str
    revision: str | None = None
    download_dir: str | None = None  # in place of the hub client's own cache

    def local_path(self, setting: str = "revision") -> Path | None:
        if not (path := Path(self.name).expanduser()).exists():
            return None
        if self.revision is not None:
            raise SetupError(
                f"{setting} is {self.revision}, but {self.name} is a path on this machine, and "
                "only a name on Hugging Face has revisions."
            )
        return path

    def at(self, snapshot: Path) -> "Repo":
        """At the commit of a cached copy, so that all files are of one revision."""
        return self._replace(revision=snapshot.name)

    def look_up(self, file: str) -> Any:
        """The cached file's path as text, None if the cache knows nothing, or a mark of absence."""
        try:
            return huggingface_hub.try_to_load_from_cache(self.name, file, **self._options)
        except ValueError:  # no repository could have such a name
            return None

    def cached_snapshot(self) -> Path | None:
        """Whichever files it has."""
        cache = Path(self._options["cache_dir"] or huggingface_hub.constants.HF_HUB_CACHE)
        root, commit = cache / f"models--{self.name.replace('/', '--')}", self.revision or "main"
        with contextlib.suppress(OSError):
            commit = (root / "refs" / commit).read_text()
        return snapshot if (snapshot := root / "snapshots" / commit).is_dir() else None

    def list_cached_tree(self) -> list[str]:
        """All of the repository's files. It raises if the cache has no such list."""
        return [x.path for x in huggingface_hub.get_cached_repo_tree(self.name, **self._options)]

    def list_files(self) -> list[str]:
        return huggingface_hub.list_repo_files(self.name, revision=self.revision)

    def open(self, file: str) -> IO[bytes]:
        """Without downloading more of it than is read."""
        system: Any = huggingface_hub.HfFileSystem()
        return system.open(f"{self.name}/{file}", "rb", revision=self.revision)

    def download(self, file: str) -> Path:
        return Path(huggingface_hub.hf_hub_download(self.name, file, **self._options))

    def download_if_any(self, file: str) -> None:
        with contextlib.suppress(hub_errors.RemoteEntryNotFoundError):
            self.download(file)

    def download_matching(self, patterns: Iterable[str]) -> Path:
        options: dict[str, Any] = self._options | {"allow_patterns": list(patterns)}
        return Path(huggingface_hub.snapshot_download(self.name, **options))

    @contextlib.contextmanager
    def explaining_failures(self, kind: str = "model") -> Iterator[None]:
        try:
            yield
            return
        except SetupError:
            raise
        except hub_errors.GatedRepoError:
            cause = "it is gated. Accept its licence on huggingface.co, and set HF_TOKEN"
        except hub_errors.RevisionNotFoundError:
            cause = f"on Hugging Face it has no revision {self.revision}"
        except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
            cause = "Hugging Face has no such model (a private one needs HF_TOKEN)"
        except hub_errors.RemoteEntryNotFoundError:
            cause = "on Hugging Face it lacks a file. Name a GGUF repository as REPO:QUANT"
        except Exception as error:  # the hub client lets its HTTP library's errors through
            cause = f"downloading it failed: {first_line(error).rstrip('.')}"
        raise SetupError(f"Cannot find the {kind} {self.name}: it is not a folder, and {cause}.")

    @property
    def _options(self) -> dict[str, Any]:
        cache = self.download_dir and Path(self.download_dir).expanduser()
        return {"revision": self.revision, "cache_dir": cache}


@contextlib.contextmanager
def without_progress_bars() -> Iterator[None]:
    """In the hub clients that transformers 5.17 takes, disabling them is no context manager."""
    were_shown = not are_progress_bars_disabled()
    disable_progress_bars()
    try:
        yield
    finally:
        if were_shown:
            enable_progress_bars()


def derived_folder(kind: str, source: bytes, files: Iterable[tuple[str, str]]) -> Path:
    """A folder in the hub's cache with texts by name. `files` is consumed only if it is new.

    It is named by its `source`, so a machine's workers share it, and workers on any machine have
    the same bytes.
    """
    name = xxhash.xxh3_128_hexdigest(source)
    folder = Path(huggingface_hub.constants.HF_ASSETS_CACHE, "splitserve", kind, name)
    if folder.is_dir():
        return folder
    texts = dict(files)
    try:
        return _write(folder, texts)
    except OSError:  # there is no cache, so this process has a folder of its own
        return _write(Path(tempfile.mkdtemp(prefix="splitserve-"), kind), texts)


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
