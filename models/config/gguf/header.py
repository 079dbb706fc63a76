"""Reading the metadata and the list of tensors with which a GGUF file starts.

The `gguf` package takes many seconds over a large vocabulary, and cannot read from the hub.
"""

import array
import functools
import io
import math
import re
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from ....core.utils.errors import SetupError, first_line

Opener = Callable[[str], IO[bytes]]

_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
_NUMBERS = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "?",
    10: "Q",
    11: "q",
    12: "d",
}
_STRING, _ARRAY = 8, 9
_MAX_AXES = 4
_MAX_HEADER_BYTES = 128 << 20  # or one damaged length could have most of a large file read


class TensorType(NamedTuple):
    name: str
    block_size: int  # in weights
    block_bytes: int


TENSOR_TYPES = {
    0: TensorType("F32", 1, 4),
    1: TensorType("F16", 1, 2),
    30: TensorType("BF16", 1, 2),
    2: TensorType("Q4_0", 32, 18),
    3: TensorType("Q4_1", 32, 20),
    6: TensorType("Q5_0", 32, 22),
    7: TensorType("Q5_1", 32, 24),
    8: TensorType("Q8_0", 32, 34),
    10: TensorType("Q2_K", 256, 84),
    11: TensorType("Q3_K", 256, 110),
    12: TensorType("Q4_K", 256, 144),
    13: TensorType("Q5_K", 256, 176),
    14: TensorType("Q6_K", 256, 210),
    20: TensorType("IQ4_NL", 32, 18),
    23: TensorType("IQ4_XS", 256, 136),
    39: TensorType("MXFP4", 32, 17),
}
_OTHER_TYPES = {
    16: "IQ2_XXS",
    17: "IQ2_XS",
    18: "IQ3_XXS",
    19: "IQ1_S",
    21: "IQ3_S",
    22: "IQ2_S",
    29: "IQ1_M",
    34: "TQ1_0",
    35: "TQ2_0",
    40: "NVFP4",
    41: "Q1_0",
    42: "Q2_0",
}


class TensorInfo(NamedTuple):
    type: TensorType
    shape: tuple[int, ...]  # as torch counts axes, so the file's reversed
    file: str
    span: range  # its bytes in that file


@dataclass(frozen=True)
class Gguf:
    """A model, in one file or in several parts."""

    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]
    open: Opener

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))

    def read_floats(self, name: str) -> list[float]:
        tensor = self.tensors[name]
        if tensor.type.name != "F32":
            raise ValueError(f"{name} is {tensor.type.name}, and not F32")
        with self.open(tensor.file) as file:
            file.seek(tensor.span.start)
            return array.array("f", file.read(len(tensor.span))).tolist()


def parts_of(file: str) -> list[str]:
    """The names of all files of a model, from that of any."""
    if not (match := _PART.fullmatch(file)):
        return [file]
    stem, _, count = match.groups()
    return [f"{stem}-{n:05}-of-{count}.gguf" for n in range(1, max(1, int(count)) + 1)]


def stem_of(file: str) -> str:
    return match[1] if (match := _PART.fullmatch(file)) else file.removesuffix(".gguf")


def read_local(paths: Sequence[Path]) -> Gguf:
    """A start reads it for several purposes, so the last is kept while its files stay the same."""
    try:
        states = [(s.st_ino, s.st_size, s.st_ctime_ns) for s in map(Path.stat, paths)]
    except OSError as error:
        raise SetupError(f"Cannot read {error.filename}: {error.strerror}.") from None
    return _read_unchanged(tuple(map(str, paths)), tuple(states))


@functools.lru_cache(1)
def _read_unchanged(files: Sequence[str], states: object) -> Gguf:
    return read_gguf(files, lambda file: Path(file).open("rb"))


def read_gguf(files: Sequence[str], open_file: Opener) -> Gguf:
    metadata, tensors = dict[str, Any](), dict[str, TensorInfo]()
    for name in files:
        try:
            with open_file(name) as file:
                own, own_tensors = _Parser(file).read_header(name)
        except (OSError, ValueError) as error:
            raise SetupError(f"Cannot read {name}: {first_line(error).rstrip('.')}.") from None
        metadata, tensors = own | metadata, tensors | own_tensors
    if (count := metadata.get("split.count") or 1) != len(files):
        raise SetupError(
            f"{files[0]} is one of {count} parts, whose names must end in "
            f"-00001-of-{count:0>5}.gguf and so on."
        )
    if (count := metadata.get("split.tensors.count", len(tensors))) != len(tensors):
        raise SetupError(f"The parts of {files[0]} have {len(tensors)} of its {count} tensors.")
    return Gguf(metadata, tensors, open_file)


class _Parser:
    """Its methods raise a `ValueError` that says what is wrong with the file."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._size = file.seek(0, io.SEEK_END)
        self._left = min(self._size, _MAX_HEADER_BYTES)
        file.seek(0)

    def read_header(self, file_name: str) -> tuple[dict[str, Any], dict[str, TensorInfo]]:
        if self._left < 4 or self._take(4) != b"GGUF":
            raise ValueError("it is not a GGUF file")
        if (version := self._number("I")) not in (2, 3):
            raise ValueError(f"its GGUF version is {version}, and not 2 or 3 in little-endian")
        num_tensors, num_keys = self._count(), self._count()
        metadata = {self._string(): self._value(self._number("I")) for _ in range(num_keys)}
        listed = [self._tensor(file_name) for _ in range(num_tensors)]
        if not isinstance(alignment := metadata.get("general.alignment", 32), int) or alignment < 1:
            raise ValueError(f"its general.alignment is {alignment!r:.80}")
        start, tensors = self._file.tell(), dict[str, TensorInfo]()
        start += -start % alignment
        for name, tensor in listed:
            span = range(start + tensor.span.start, start + tensor.span.stop)
            if span.stop > self._size:
                raise ValueError(f"it has been cut short, since {name} ends after its last byte")
            tensors[name] = tensor._replace(span=span)
        return metadata, tensors

    def _tensor(self, file_name: str) -> tuple[str, TensorInfo]:
        name, num_axes = self._string(), self._number("I")
        if not 0 < num_axes <= _MAX_AXES:
            raise ValueError(f"it is damaged, since {name:.80} has {num_axes} axes")
        shape = tuple(reversed([self._number("Q") for _ in range(num_axes)]))
        number, offset = self._number("I"), self._number("Q")
        if (kind := TENSOR_TYPES.get(number)) is None:
            supported = ", ".join(each.name for each in TENSOR_TYPES.values())
            stored = _OTHER_TYPES.get(number, f"type {number}")
            raise ValueError(f"{name} is stored as {stored}. Supported: {supported}")
        if shape[-1] % kind.block_size or 0 in shape:
            raise ValueError(f"it is damaged, since {name} has shape {shape} in {kind.name}")
        size = math.prod(shape) // kind.block_size * kind.block_bytes
        return name, TensorInfo(kind, shape, file_name, range(offset, offset + size))

    def _value(self, kind: int) -> Any:
        if kind == _STRING:
            return self._string()
        if kind != _ARRAY:
            return self._number(self._code_of(kind))
        kind, count = self._number("I"), self._count()
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        code = self._code_of(kind)
        return list(struct.unpack(f"<{count}{code}", self._take(count * struct.calcsize(code))))

    def _code_of(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise ValueError(f"it is damaged, since a value in its metadata has type {kind}")
        return _NUMBERS[kind]

    def _string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _count(self) -> int:
        self._check_room(count := self._number("Q"))
        return count

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(code)))[0]

    def _take(self, size: int) -> bytes:
        self._check_room(size)
        self._left -= size
        return self._file.read(size)

    def _check_room(self, size: int) -> None:
        if size > self._left:
            raise ValueError("it is damaged or has been cut short, since its header has no end")
