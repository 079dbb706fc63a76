"""The tier on disk: a file for each block, written and deleted in order by one thread.

No other thread of the worker touches the disk, or waits for it without a deadline.
"""

import contextlib
import fcntl
import itertools
import logging
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import IO

from grpc import StatusCode

from splitserve.v1.worker_pb2 import TierLoad

from ....core.utils.errors import RequestError
from ..blocks.entry import Entry, Level
from .block_file import BlockFiles, is_ours, size_on_disk
from .disk_thread import DiskThread
from .tier import Data, Key, Tier

logger = logging.getLogger(__name__)

_MOST_UNWRITTEN_BYTES = 512 << 20  # past which a slow disk misses blocks, and holds nobody up
_MOST_LATE_READS = 16  # each of which keeps a thread


class DiskTier(Tier):
    """`_data` has the blocks that are not written yet."""

    level = Level.DISK

    def __init__(
        self,
        root: Path,
        name: str,
        capacity_bytes: int,
        fingerprint: bytes,
        block_sizes: list[int],
        state_group: int | None = None,
    ) -> None:
        """It takes a folder under `root` for itself, and finds what was left. Raises `OSError`."""
        self._files = BlockFiles(root, fingerprint, block_sizes)
        super().__init__(
            capacity_bytes, list(map(size_on_disk, self._files.file_sizes)), state_group
        )
        self._writer, self._reader = self._new_thread(), self._new_thread()
        self._late_readers: list[DiskThread] = []
        self._failure = ""  # why it takes no more until a restart
        self._lock: IO[bytes] | None = None
        try:
            scan = self._writer.call(f"the scan of {root}", lambda: self._scan(root, name))
        except TimeoutError:
            scan = root, None, []
            self._fail(f"the scan of {root} hung at start-up")
        folder, self._lock, found = scan
        self._files = BlockFiles(folder, fingerprint, block_sizes)
        self._writes: deque[tuple[Key, Data, Future[bool]]] = deque()
        self._unwritten_bytes = 0
        self._useless: deque[tuple[Path, int]] = deque()  # of other weights or kernels, or torn
        for path, stat in sorted(found, key=lambda each: each[1].st_mtime_ns):
            if key := self._files.key_of(path, stat.st_size):
                self._enter(key, Entry(key.hash))
            else:
                self._useless.append((path, size_on_disk(stat.st_size)))
                self._size_bytes += self._useless[-1][1]
        while self._size_bytes > capacity_bytes:
            self._evict(Entry(b"").priority.value)
        logger.info("The disk cache in %s has %d blocks to reuse.", folder, len(self._order))

    def put(self, key: Key, entry: Entry, data: Data) -> None:
        if self._unwritten_bytes < _MOST_UNWRITTEN_BYTES:
            super().put(key, entry, data)

    def touch(self, key: Key, entry: Entry | None = None) -> None:
        super().touch(key, entry)
        if not self._writer.stall:  # or these would pile up
            self._change(_stamp, self._files.path(key))

    def reader(self, key: Key) -> Callable[[], Data | None]:
        """It raises `TimeoutError` if the read is late, which then fills a buffer of its own."""
        return super().reader(key) if key in self._data else lambda: self._read(key)

    def poll(self) -> None:
        while self._writes and self._writes[0][2].done():
            key, data, write = self._writes.popleft()
            self._unwritten_bytes -= len(data)
            if self._data.get(key) is data:
                del self._data[key]
                if not write.result():
                    self.remove(key)
        self.problem = self._failure or self._writer.stall
        super().poll()

    def flush(self) -> None:
        super().flush()
        self._useless.clear()
        if self._lock is not None:
            self._change(self._delete_all, self._files.folder)

    def set_fingerprint(self, fingerprint: bytes) -> None:
        """Right after a flush."""
        self._files = self._files.with_fingerprint(fingerprint)

    def settle(self) -> None:
        try:
            self._writer.call("", lambda: None)
        except TimeoutError as stall:
            message = f"The disk cache is no longer read, but its files are not gone: {stall}."
            raise RequestError(StatusCode.UNAVAILABLE, message) from None

    def load(self) -> TierLoad:
        load = super().load()
        load.problem = self.problem or next(filter(None, (r.stall for r in self._late_readers)), "")
        return load

    def _new_thread(self) -> DiskThread:
        return DiskThread(on_change=lambda: self.wake())

    def _scan(
        self, root: Path, name: str
    ) -> tuple[Path, IO[bytes], list[tuple[Path, os.stat_result]]]:
        folder, lock = _take_folder(root, name)
        return folder, lock, [(path, path.stat()) for path in self._list(folder)]

    def _list(self, folder: Path) -> Iterator[Path]:
        with os.scandir(folder) as entries:
            for entry in entries:
                self._writer.note_progress()
                if is_ours(path := Path(entry)):
                    yield path

    def _change(self, change: Callable[[Path], None], path: Path) -> None:
        self._writer.submit(f"a change to {path}", lambda: change(path))

    def _evict(self, highest_priority: int) -> bool:
        if not self._useless:
            return super()._evict(highest_priority)
        path, size_bytes = self._useless.popleft()
        self._size_bytes -= size_bytes
        self._change(_delete, path)
        return True

    def _store(self, key: Key, data: Data) -> None:
        super()._store(key, data)
        self._unwritten_bytes += len(data)
        files = self._files  # which have another fingerprint once the weights have changed
        write = self._writer.submit(
            f"a write to {files.folder}", lambda: self._write(files, key, data)
        )
        self._writes.append((key, data, write))
        write.add_done_callback(lambda _: self.wake())

    def _discard(self, key: Key) -> None:
        super()._discard(key)
        self._change(_delete, self._files.path(key))

    def _read(self, key: Key) -> Data | None:
        """A thread whose read is late is left to it, so that one bad file spoils no other hit."""
        files = self._files
        late = self._late_readers = [reader for reader in self._late_readers if reader.stall]
        if len(late) >= _MOST_LATE_READS or (late and self._writer.stall):
            raise TimeoutError("The whole disk hangs.")
        try:
            data = self._reader.call(f"a read of {files.path(key)}", lambda: files.read(key))
        except TimeoutError:
            self._late_readers, self._reader = [*late, self._reader], self._new_thread()
            raise
        if data is None:
            logger.warning("%s is damaged or gone, so it is a miss.", files.path(key))
        return data

    def _write(self, files: BlockFiles, key: Key, data: Data) -> bool:
        if self._failure:
            return False
        try:
            files.write(key, data)
        except OSError as error:
            self._fail(f"a write to {files.folder} failed: {error.strerror}")
            return False
        _stamp(files.path(key))
        return True

    def _fail(self, cause: str) -> None:
        self.problem = self._failure = cause
        logger.warning("The disk cache takes no more blocks, because %s.", cause)

    def _delete_all(self, folder: Path) -> None:
        with contextlib.suppress(OSError):
            for path in list(self._list(folder)):
                self._writer.note_progress()
                _delete(path)


def _take_folder(root: Path, name: str) -> tuple[Path, IO[bytes]]:
    """The first of `name-0`, `name-1` and so on that no running worker has locked."""
    indices = itertools.count()
    while True:
        folder = root / f"{name}-{next(indices)}"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (folder / "lock").open("ab")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
        else:
            return folder, lock


def _stamp(path: Path) -> None:
    """The order of eviction outlives a restart in these times. The kernel's own are too coarse."""
    with contextlib.suppress(OSError):
        os.utime(path, ns=(now := time.time_ns(), now))


def _delete(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
