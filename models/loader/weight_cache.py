"""Packed weights on disk. All workers on a machine map one copy, and so does the next start.

A file has the packed tensors in the order that the loader asks for them, then a JSON trailer, then
the trailer's length and a checksum of all before it. It is used only if the checksum is right, and
if the checkpoint's files and the loader's source are still those that it was made from.
"""

import contextlib
import fcntl
import json
import logging
import mmap
import os
import shutil
import struct
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch
import xxhash
from torch import Tensor

from ...core.utils.errors import first_line
from ...kernels.cpu.backend import CpuKernels
from ...kernels.memory import CACHE_LINE_BYTES, Arena, MappedArena, on_huge_pages
from ...kernels.release import drop_pages
from ..layers.decoder import Decoder
from ..weights.reader import Weights
from .cache_files import ANY_NAME, cache_folder, cache_path, check_owner, source_digest

logger = logging.getLogger(__name__)

Report = Callable[[float], None]
Build = Callable[[Report, bool], Decoder]
"""Builds the decoder, and reports whenever all that it has packed is filled. The flag says that
its matrices are filled already."""

Trailer = dict[str, Any]

_FOOTER = struct.Struct("<Q16s")
_WRITE_BYTES = 16 << 20  # long, aligned writes let the page cache keep the file in huge pages
_PATIENCE_S = 60  # with a worker that is packing the same weights and shows no progress


def room_bytes(max_size_bytes: int, partial_bytes: int = 0) -> int:
    """The cache takes at most half of the space that would be free without it."""
    taken_bytes = partial_bytes + sum(size for _, size, _ in _list_entries())
    try:
        free_bytes = shutil.disk_usage(cache_folder()).free
    except FileNotFoundError:  # it may be deleted at any time
        return 0
    return min(max_size_bytes, (free_bytes + taken_bytes) // 2)


@dataclass
class WeightCache:
    """The entry for one checkpoint, packed in one way."""

    kernels: CpuKernels
    weights: Weights
    variant: str  # all that decides what is packed, besides the files and the kernels
    max_size_bytes: int
    expected_bytes: int  # about what it will take
    spared_bytes: int = 0  # for the entry that was used last, which this must not push out

    def load(
        self, build: Build, report: Report, while_waiting: Callable[[Decoder], None] | None = None
    ) -> Decoder:
        """If the cache cannot be used, the decoder has memory of its own."""

        def on_wait() -> None:
            if while_waiting is not None:
                with self.kernels.packing_into(_EmptyArena()):
                    outline = build(lambda fraction: None, True)
                while_waiting(outline)

        try:
            model = self._load(build, report, on_wait)
        except OSError as error:
            logger.warning("The packed weights cannot be shared or kept: %s.", first_line(error))
            model = None
        if model is None:
            self.weights.digests.clear()  # the files may have changed since those were taken
        return model or build(report, False)

    def _load(self, build: Build, report: Report, on_wait: Callable[[], None]) -> Decoder | None:
        name = f"{self.kernels.name} {self.variant} {self.weights.files()}"
        path = cache_path(os.fsencode(name), ".weights")
        if (entry := self._open(path)) is None:
            with _claim(path, on_wait) as file:
                if file and (entry := self._open(path)) is None:  # another may have been first
                    entry, report = self._pack(file, path, build, report), lambda fraction: None
            if (entry := entry or self._open(path)) is None:
                return None
        region, trailer = entry
        digests = {name: bytes.fromhex(text) for name, text in trailer["digests"].items()}
        self.weights.digests |= digests
        self.weights.used.update(trailer["used"])
        with self.kernels.packing_into(arena := MappedArena(region)):
            model = build(report, True)
        model.parameters.digests.clear()
        model.parameters.digests |= {name: digests[name] for name in trailer["own"]}
        model.parameters.shared = arena
        with contextlib.suppress(OSError):
            os.utime(path)  # the least recently used is deleted first
        arena.keep_resident()
        return model

    @property
    def _origin(self) -> str:
        code = self.kernels.panel_layout, torch.__version__, source_digest()
        return f"{self.weights.state} {code}"

    def _open(self, path: Path) -> tuple[mmap.mmap, Trailer] | None:
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            check_owner(file)
            with contextlib.suppress(ValueError):
                trailer = _read_trailer(region := _map(file))
                if trailer.get("origin") != self._origin:  # first, since this costs nothing
                    return None
                if xxhash.xxh3_128_digest(memoryview(region)[: -_FOOTER.size]) == region[-16:]:
                    return region, trailer
            logger.warning("%s is damaged, so the weights are packed again.", path)
            if _is_at(file, path):
                path.unlink(missing_ok=True)
        return None

    def _pack(
        self, file: IO[bytes], path: Path, build: Build, report: Report
    ) -> tuple[mmap.mmap, Trailer]:
        file.truncate(0)
        self._make_room(path, self.expected_bytes)
        with ThreadPoolExecutor(1, "weight-cache") as thread:

            def on_filled(fraction: float) -> None:
                os.utime(file.fileno())  # for the workers that wait
                arena.write_out()
                report(fraction)

            with self.kernels.packing_into(arena := _WritingArena(file, thread)):
                own = sorted(build(on_filled, False).parameters.digests)
            digests = {name: digest.hex() for name, digest in sorted(self.weights.digests.items())}
            used = sorted(self.weights.used)
            trailer = {"origin": self._origin, "digests": digests, "own": own, "used": used}
            arena.finish(json.dumps(trailer).encode())
        if self.weights.read_state() != self.weights.state:
            raise OSError("the checkpoint has changed while it was read")
        self._make_room(path, file.tell(), written_bytes=file.tell())
        path.with_suffix(".partial").replace(path)
        return _map(file), trailer

    def _make_room(self, path: Path, size_bytes: int, written_bytes: int = 0) -> None:
        path.unlink(missing_ok=True)
        for partial in path.parent.glob(f"{ANY_NAME}.partial"):
            if partial.stem != path.stem:
                _delete_if_abandoned(partial)
        limit = room_bytes(self.max_size_bytes, written_bytes)
        if size_bytes > (room := max(0, limit - self.spared_bytes)):
            problem = f"{size_bytes >> 20} MiB, and {path.parent} has room for {room >> 20}"
            raise OSError(f"they take {problem}")
        entries = _list_entries()
        total = sum(size for _, size, _ in entries)
        for _, size, other in sorted(entries):
            if total + size_bytes > limit:
                other.unlink(missing_ok=True)  # a worker that has mapped it keeps it
                total -= size


class _EmptyArena(Arena):
    """A blank matrix stays one element that is repeated, and takes no memory."""

    def copy(self, tensor: Tensor) -> Tensor:
        return tensor


class _WritingArena(Arena):
    """Its tensors go to a file and lose their content, so that few are in memory at once."""

    def __init__(self, file: IO[bytes], thread: ThreadPoolExecutor) -> None:
        super().__init__()
        self._file, self._thread = file, thread
        self._tensors: list[Tensor] = []
        self._checksum = xxhash.xxh3_128()
        self._writing = thread.submit(lambda: None)

    def copy(self, tensor: Tensor) -> Tensor:
        self._tensors.append(copy := super().copy(tensor))
        return copy

    def write_out(self) -> None:
        """Write the tensors so far, while the next are packed into other memory."""
        self._writing.result()
        self._writing = self._thread.submit(self._write, self._tensors)
        self._tensors, self._spare = [], self._spare[:0]

    def finish(self, trailer: bytes) -> None:
        self.write_out()
        self._writing.result()
        self._checksum.update(trailer)
        self._file.write(trailer + _FOOTER.pack(len(trailer), self._checksum.digest()))
        self._file.flush()  # with no fsync, since the checksum finds what a crash has left

    def _write(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            padding = bytes(-tensor.nbytes % CACHE_LINE_BYTES)  # as `MappedArena` expects
            for data in (tensor.reshape(-1).view(torch.uint8).numpy().data, padding):
                self._checksum.update(data)
                self._file.write(data)
        for storage in {tensor.untyped_storage() for tensor in tensors}:
            drop_pages(storage.data_ptr(), storage.nbytes())


def _list_entries() -> list[tuple[float, int, Path]]:
    """Each with the time of its last use, and its size."""
    entries = []
    for path in cache_folder().glob(f"{ANY_NAME}.weights"):
        with contextlib.suppress(FileNotFoundError):
            entries.append(((stat := path.stat()).st_mtime, stat.st_size, path))
    return entries


def _map(file: IO[bytes]) -> mmap.mmap:
    return on_huge_pages(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))


def _read_trailer(region: mmap.mmap) -> Trailer:
    """Raises `ValueError` if it has none."""
    if (end := len(region) - _FOOTER.size) >= 0:
        length, _ = _FOOTER.unpack_from(region, end)
        if length <= end and isinstance(trailer := json.loads(region[end - length : end]), dict):
            return trailer
    raise ValueError("no trailer")


@contextlib.contextmanager
def _claim(path: Path, on_wait: Callable[[], None]) -> Iterator[IO[bytes] | None]:
    """The file to write, or None if another worker has had it, or does not let go of it."""
    partial = path.with_suffix(".partial")
    descriptor = os.open(partial, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    with os.fdopen(descriptor, "r+b", _WRITE_BYTES) as file:
        check_owner(file)
        if not _try_lock(file):
            on_wait()
        is_ours = _lock(file) and _is_at(file, partial)
        try:
            yield file if is_ours else None
        finally:
            if is_ours and _is_at(file, partial):
                partial.unlink()
            fcntl.flock(file, fcntl.LOCK_UN)  # a mapping of the file would keep the lock


def _lock(file: IO[bytes]) -> bool:
    """Waits for as long as the holder keeps touching the file."""
    touched_ns, deadline = None, 0.0
    while not _try_lock(file):
        if touched_ns != (touched_ns := os.fstat(file.fileno()).st_mtime_ns):
            deadline = time.monotonic() + _PATIENCE_S
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def _try_lock(file: IO[bytes]) -> bool:
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _delete_if_abandoned(partial: Path) -> None:
    """A worker that is killed as it writes leaves its file. An empty one may not be locked yet."""
    with contextlib.suppress(OSError):
        if partial.stat().st_size:
            with partial.open("r+b") as file:
                if _try_lock(file) and _is_at(file, partial):
                    partial.unlink()


def _is_at(file: IO[bytes], path: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    return False
