"""Packed weights on disk. All workers on a machine map one copy, and so does the next start.

A file has the packed tensors in the order that the loader asks for them, then a JSON trailer, then
the trailer's length and a checksum of all before it. It is used only if the checksum is right, and
if the checkpoint's files and the loader's source are still those that it was made from.
"""

import contextlib
import fcntl
import functools
import json
import logging
import mmap
import os
import shutil
import struct
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch
import xxhash
from torch import Tensor

from ...core.config import parallel
from ...core.utils.errors import first_line
from ...kernels import memory
from ...kernels.cpu.backend import CpuKernels
from ...kernels.memory import CACHE_LINE_BYTES, Arena, MappedArena
from ..layers.decoder import Decoder
from ..weights.reader import Weights

logger = logging.getLogger(__name__)

FOLDER_VARIABLE = "SPLITSERVE_WEIGHT_CACHE"

Report = Callable[[float], None]
Build = Callable[[Report, bool], Decoder]
"""Builds the decoder. The flag says that its matrices are filled already."""

_FOOTER = struct.Struct("<Q16s")
_WRITE_BYTES = 16 << 20  # long, aligned writes let the page cache keep the file in huge pages
_ANY_NAME = "[0-9a-f]" * 32  # the folder may have other programs' files too
_PATIENCE_S = 60  # with a worker that is packing the same weights and shows no progress


def cache_folder() -> Path:
    """It still starts with `~` if the user has no home."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    folder = os.environ.get(FOLDER_VARIABLE) or caches / "splitserve" / "weights"
    return Path(os.path.expanduser(folder))  # noqa: PTH111 (Path's would raise)


@dataclass
class WeightCache:
    """The entry for one checkpoint, packed in one way."""

    kernels: CpuKernels
    weights: Weights
    variant: str  # all that decides what is packed, besides the files and the kernels
    max_size_bytes: int

    def __post_init__(self) -> None:
        self._origin = self._describe_origin()
        name = f"{self.kernels.name} {self.variant} {self.weights.files()}"
        self._path = cache_folder() / f"{xxhash.xxh3_128_hexdigest(os.fsencode(name))}.weights"

    def load(self, build: Build, report: Report) -> Decoder:
        """If the cache cannot be used, the decoder has memory of its own."""
        model = self._load(build, report)
        if shared := model.parameters.shared:  # only now, or it would be locked beside a new copy
            shared.keep_resident()
        return model

    def _load(self, build: Build, report: Report) -> Decoder:
        model = None
        try:
            if self._path.parts[0] == "~":
                raise OSError(f"this user has no home, so set {FOLDER_VARIABLE}")
            if model := self._open(build, report):
                return model
            with self._claim() as file:
                if (model := self._open(build, report)) is None:  # another may have been first
                    with self.kernels.packing_into(arena := _ListingArena()):
                        model = build(functools.partial(_show_life, file, report), False)
                    if file and self._store(file, arena.tensors, model):
                        model = self._open(build, lambda fraction: None) or model
        except OSError as error:
            problem = f"{self._path.parent}: {first_line(error)}"
            logger.warning("The packed weights cannot be shared or kept in %s.", problem)
        return model or build(report, False)

    def _describe_origin(self) -> str:
        stats = map(Path.stat, self.weights.files())
        files = [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats]
        return f"{files} {self.kernels.panel_layout} {torch.__version__} {_source_digest()}"

    def _open(self, build: Build, report: Report) -> Decoder | None:
        try:
            with self._path.open("rb") as file:
                _check_owner(file)
                region = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        except (FileNotFoundError, ValueError):  # missing, or empty
            return None
        arena = MappedArena(region)
        if (trailer := _read_trailer(region)) is None:
            logger.warning("%s is damaged, so the weights are packed again.", self._path)
            self._path.unlink(missing_ok=True)
        if trailer is None or trailer["origin"] != self._origin:
            return None
        with self.kernels.packing_into(arena):
            model = build(report, True)
        model.parameters.digests.clear()
        model.parameters.digests |= {k: bytes.fromhex(v) for k, v in trailer["digests"].items()}
        model.parameters.shared = arena
        self.weights.used.update(trailer["used"])
        with contextlib.suppress(OSError):
            os.utime(self._path)  # the least recently used is deleted first
        return model

    @contextlib.contextmanager
    def _claim(self) -> Iterator[IO[bytes] | None]:
        """The file to write, or None if another worker has had it, or does not let go of it."""
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial = self._path.with_suffix(".partial")
        descriptor = os.open(partial, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        with os.fdopen(descriptor, "r+b", _WRITE_BYTES) as file:
            _check_owner(file)
            is_ours = _lock(file) and _is_at(file, partial)
            try:
                yield file if is_ours else None
            finally:
                if is_ours and _is_at(file, partial):
                    partial.unlink()

    def _store(self, file: IO[bytes], tensors: list[Tensor], model: Decoder) -> bool:
        size_bytes = sum(tensor.nbytes for tensor in tensors)
        if self._describe_origin() != self._origin or not self._make_room(size_bytes):
            return False
        digests = {name: digest.hex() for name, digest in model.parameters.digests.items()}
        fields = {"origin": self._origin, "digests": digests, "used": sorted(self.weights.used)}
        trailer, checksum = json.dumps(fields).encode(), xxhash.xxh3_128()
        file.truncate(0)
        for data in (*_aligned(tensors), trailer):
            checksum.update(data)
            file.write(data)
        file.write(_FOOTER.pack(len(trailer), checksum.digest()))
        file.flush()  # with no fsync, since the checksum finds what a crash has left
        self._path.with_suffix(".partial").replace(self._path)
        return True

    def _make_room(self, size_bytes: int) -> bool:
        """The cache takes at most half of the space that would be free without it."""
        self._path.unlink(missing_ok=True)
        for path in self._path.parent.glob(f"{_ANY_NAME}.partial"):
            _delete_if_abandoned(path)
        entries = []
        for path in self._path.parent.glob(f"{_ANY_NAME}.weights"):
            with contextlib.suppress(FileNotFoundError):
                entries.append(((stat := path.stat()).st_mtime, stat.st_size, path))
        total = sum(size for _, size, _ in entries)
        limit = min(self.max_size_bytes, (shutil.disk_usage(self._path.parent).free + total) // 2)
        if size_bytes > limit:
            problem = f"{size_bytes >> 20} MiB, and {self._path.parent} has room for {limit >> 20}"
            logger.warning("The packed weights cannot be shared or kept: they take %s.", problem)
            return False
        for _, size, path in sorted(entries):
            if total + size_bytes > limit:
                path.unlink(missing_ok=True)  # a worker that has mapped it keeps it
                total -= size
        return True


class _ListingArena(Arena):
    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []

    def copy(self, tensor: Tensor) -> Tensor:
        self.tensors.append(copy := super().copy(tensor))
        return copy


def _aligned(tensors: list[Tensor]) -> Iterator[Any]:
    """Their bytes, each padded as `MappedArena` expects."""
    for tensor in tensors:
        yield tensor.reshape(-1).view(torch.uint8).numpy().data
        yield bytes(-tensor.nbytes % CACHE_LINE_BYTES)


def _read_trailer(region: mmap.mmap) -> dict[str, Any] | None:
    if (end := len(region) - _FOOTER.size) < 0:
        return None
    length, checksum = _FOOTER.unpack_from(region, end)
    if length <= end and xxhash.xxh3_128_digest(memoryview(region)[:end]) == checksum:
        with contextlib.suppress(ValueError):  # the checksum does not cover the length
            return json.loads(region[end - length : end])
    return None


def _lock(file: IO[bytes]) -> bool:
    """Waits for as long as the holder keeps touching the file."""
    touched_ns, deadline = None, 0.0
    while True:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if touched_ns != (touched_ns := os.fstat(file.fileno()).st_mtime_ns):
            deadline = time.monotonic() + _PATIENCE_S
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)


def _check_owner(file: IO[bytes]) -> None:
    """A checksum finds damage, but anyone can compute it."""
    if os.fstat(file.fileno()).st_uid != os.geteuid():
        raise PermissionError("the file there is another user's")


def _delete_if_abandoned(partial: Path) -> None:
    """A worker that is killed as it writes leaves its file. An empty one may not be locked yet."""
    with contextlib.suppress(OSError):
        if partial.stat().st_size:
            with partial.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if _is_at(file, partial):
                    partial.unlink()


def _is_at(file: IO[bytes], path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    return False


def _show_life(file: IO[bytes] | None, report: Report, fraction: float) -> None:
    if file is not None:
        os.utime(file.fileno())
    report(fraction)


@functools.cache
def _source_digest() -> str:
    """Of the code that decides what is packed, how, and in which order."""
    models, kernels = Path(__file__).parents[1], Path(memory.__file__).parent
    paths = [*models.rglob("*.py"), *kernels.glob("*.py"), *kernels.glob("cpu/*.py")]
    paths.append(Path(parallel.__file__))  # which part is each rank's
    return xxhash.xxh3_128_hexdigest(b"".join(path.read_bytes() for path in sorted(paths)))
