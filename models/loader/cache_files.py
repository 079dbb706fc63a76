"""What the weight cache's files have in common: their folder, their owner and their source code."""

import functools
import importlib.util
import os
from pathlib import Path
from typing import IO

import xxhash

from ...core.config import parallel

FOLDER_VARIABLE = "SPLITSERVE_WEIGHT_CACHE"
ANY_NAME = "[0-9a-f]" * 32  # the folder may have other programs' files too


def cache_folder() -> Path:
    """Raises `OSError` if there can be none."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    folder = os.environ.get(FOLDER_VARIABLE) or caches / "splitserve" / "weights"
    expanded = Path(os.path.expanduser(folder))  # noqa: PTH111 (Path's would raise)
    if str(expanded).startswith("~"):
        raise OSError(f"this user has no home, so set {FOLDER_VARIABLE}")
    return expanded


def cache_path(key: bytes, suffix: str) -> Path:
    """Makes the folder if it must."""
    (folder := cache_folder()).mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder / (xxhash.xxh3_128_hexdigest(key) + suffix)


def check_owner(file: IO[bytes]) -> None:
    """A checksum finds damage, but anyone can compute it."""
    if os.fstat(file.fileno()).st_uid != os.geteuid():
        raise PermissionError(f"a file in {cache_folder()} is another user's")


@functools.cache
def source_digest() -> str:
    """Of the code that decides what is packed, how, and in which order."""
    spec = importlib.util.find_spec("splitserve.kernels.memory")  # importing it would import torch
    assert spec and spec.origin
    models, kernels = Path(__file__).parents[1], Path(spec.origin).parent
    paths = [*models.rglob("*.py"), *kernels.glob("*.py"), *kernels.glob("cpu/*.py")]
    paths += [*kernels.glob("cpu/*.so"), Path(parallel.__file__)]  # which part is each rank's
    return xxhash.xxh3_128_hexdigest(b"".join(path.read_bytes() for path in sorted(paths)))
