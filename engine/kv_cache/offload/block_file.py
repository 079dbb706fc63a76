"""One block as a file. docs/caching.md describes the format."""

import os
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from .tier import Data, Key

FORMAT_VERSION = 1

_MAGIC = b"SPLITKV\n"
_HEADER = struct.Struct("<8sI32s32sIQI")  # magic, version, fingerprint, hash, group, size, CRC-32
_NAME = re.compile(r"([0-9a-f]{16})-([0-9]{1,4})-([0-9a-f]{64})\.kv")
_UNFINISHED = "unfinished.tmp"
_PAGE_BYTES = 4096


def size_on_disk(size_bytes: int) -> int:
    return -(-size_bytes // _PAGE_BYTES) * _PAGE_BYTES


def is_ours(path: Path) -> bool:
    """Whether a disk cache wrote it, with any weights and in any version."""
    return path.name == _UNFINISHED or _NAME.fullmatch(path.name) is not None


class BlockFiles:
    """The files in a folder that have one fingerprint: the same weights, kernels and shapes."""

    def __init__(self, folder: Path, fingerprint: bytes, block_sizes: list[int]) -> None:
        self.folder = folder
        self.file_sizes = [_HEADER.size + size for size in block_sizes]
        self._fingerprint = fingerprint
        self._prefix = fingerprint[:8].hex()
        self._block_sizes = block_sizes

    def with_fingerprint(self, fingerprint: bytes) -> "BlockFiles":
        return BlockFiles(self.folder, fingerprint, self._block_sizes)

    def path(self, key: Key) -> Path:
        return self.folder / f"{self._prefix}-{key.group}-{key.hash.hex()}.kv"

    def key_of(self, path: Path, size_bytes: int) -> Key | None:
        """If its name and size are those of one of these files."""
        match = _NAME.fullmatch(path.name)
        if match is None or match[1] != self._prefix:
            return None
        key = Key(int(match[2]), bytes.fromhex(match[3]))
        return key if self.file_sizes[key.group :][:1] == [size_bytes] else None

    def write(self, key: Key, data: Data) -> None:
        """Not synced, since the checksum shows what a crash has torn. Raises `OSError`."""
        unfinished = self.folder / _UNFINISHED
        try:
            with open(
                unfinished, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)
            ) as f:
                f.write(self._header(key, data))
                f.write(data.data)
            unfinished.replace(self.path(key))
        except OSError:
            unfinished.unlink(missing_ok=True)
            raise

    def read(self, key: Key) -> Data | None:
        """None unless it is whole, and the very block that was asked for."""
        data = np.empty(self._block_sizes[key.group], np.uint8)
        try:
            with self.path(key).open("rb") as file:
                header, size_bytes = file.read(_HEADER.size), file.readinto(data.data)
        except OSError:
            return None
        return data if size_bytes == len(data) and header == self._header(key, data) else None

    def _header(self, key: Key, data: Data) -> bytes:
        names = (_MAGIC, FORMAT_VERSION, self._fingerprint, key.hash, key.group)
        return _HEADER.pack(*names, len(data), zlib.crc32(data.data))
