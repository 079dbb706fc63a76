"""Reading tensors, or slices of them, from safetensors or GGUF files.

No file is mapped, since a mapped page counts as resident even if most of it is another rank's.
"""

import contextlib
import hashlib
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...core.utils.errors import SetupError, first_line
from ..config.checkpoint import Checkpoint
from ..config.gguf.header import TensorInfo, TensorType

STORED_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

_BYTES_AT_ONCE = 512 << 10
_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I8": torch.int8,
    "U8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
}


class WeightSource(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def describe(self, name: str) -> "Stored": ...

    def read(
        self,
        name: str,
        *shape: int,
        rows: range | None = None,
        columns: range | None = None,
        dtypes: Sequence[torch.dtype] = STORED_DTYPES,
    ) -> Tensor:
        """A copy of a tensor as it is stored, or of a slice. `shape` is that of the whole."""
        ...

    def digest(self, name: str) -> bytes:
        """As `digest_of` gives for the whole tensor."""
        ...


class Stored(NamedTuple):
    dtype: torch.dtype | str  # the file's word, if it is of no use here
    shape: tuple[int, ...]
    path: Path
    span: range  # its bytes in that file
    convert: Callable[[Tensor], Tensor] | None = None  # from those, flat, if they lie otherwise
    blocks: TensorType | None = None  # if each row is the bytes of GGUF's quantized blocks
    column_runs: tuple[int, ...] = ()  # where those have each equal run of columns, if reordered


class Weights:
    def __init__(self, checkpoint: Checkpoint, normalize: Callable[[str], str] = str) -> None:
        self.model = checkpoint.name
        self.used = set[str]()  # the names that have been read or hashed
        self.digests: dict[str, bytes] = {}  # those that are known
        self._converted: tuple[Stored, Tensor] | None = None  # the last, which is read in parts
        if gguf := checkpoint.read_gguf():
            self._stored = {name: _from_gguf(tensor) for name, tensor in gguf.tensors.items()}
        else:
            files = map(_list_tensors, checkpoint.weight_files())
            self._stored = {normalize(name): stored for file in files for name, stored in file}
        self.state = self.read_state()

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def names(self) -> list[str]:
        return sorted(self._stored)

    def files(self) -> list[Path]:
        return sorted(path.resolve() for path in {stored.path for stored in self._stored.values()})

    def read_state(self) -> str:
        """Text that changes whenever the files do."""
        stats = map(Path.stat, self.files())
        return str([(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats])

    def rename(self, name: str, new_name: str) -> None:
        self._stored[new_name] = self._stored.pop(name)

    def unstack(self, name: str, new_names: Sequence[Sequence[str]]) -> None:
        """Name each matrix of a stack. One with several names is cut into equal runs of rows."""
        stack, count, num_runs = self._stored.pop(name), len(new_names), len(new_names[0])
        if len(stack.shape) != 3 or stack.shape[0] != count or stack.shape[1] % num_runs:
            raise SetupError(
                f"{name} of {self.model} has shape {stack.shape}, "
                f"but its config.json calls for {count} matrices like {new_names[0][0]}."
            )
        shape, size = (
            (stack.shape[1] // num_runs, stack.shape[2]),
            len(stack.span) // count // num_runs,
        )
        for index, new_name in enumerate(each for names in new_names for each in names):
            span = stack.span[index * size : (index + 1) * size]
            self._stored[new_name] = stack._replace(shape=shape, span=span)

    def replace(self, name: str, parts: Mapping[str, Stored]) -> None:
        """Replace a tensor by parts or conversions of it."""
        del self._stored[name]
        self._stored |= parts

    def describe(self, name: str) -> Stored:
        if name not in self._stored:
            raise SetupError(f"The weights of {self.model} lack {name}.")
        return self._stored[name]

    def read(
        self,
        name: str,
        *shape: int,
        rows: range | None = None,
        columns: range | None = None,
        dtypes: Sequence[torch.dtype] = STORED_DTYPES,
    ) -> Tensor:
        stored = self.describe(name)
        dtype, stored_shape, path, span, *_ = stored
        self.used.add(name)
        if isinstance(dtype, str) or dtype not in dtypes:
            kind = str(dtype).removeprefix("torch.")
            raise SetupError(f"{name} of {self.model} is stored as {kind}, which is not supported.")
        if stored_shape != shape:
            raise SetupError(
                f"{name} of {self.model} has shape {stored_shape}, "
                f"but its config.json calls for {shape}."
            )
        if stored.convert:
            runs = (slice(run.start, run.stop) if run else slice(None) for run in (rows, columns))
            part = self._read_converted(stored, dtype)[tuple(runs)[: len(shape)]]
            return part.clone(memory_format=torch.contiguous_format)
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        with _open(path, span.start + (0 if rows is None else rows.start * row_bytes)) as file:
            shape = shape if rows is None else (len(rows), *shape[1:])
            if columns is None or len(columns) == shape[1]:
                return _fill(torch.empty(shape, dtype=dtype), file)
            tensor = torch.empty(shape[0], len(columns), dtype=dtype)
            for part in tensor.split(_BYTES_AT_ONCE // row_bytes + 1):
                whole_rows = _fill(torch.empty(len(part), shape[1], dtype=dtype), file)
                part.copy_(whole_rows[:, columns.start : columns.stop])
            return tensor

    def _read_converted(self, stored: Stored, dtype: torch.dtype) -> Tensor:
        assert stored.convert
        if self._converted is None or self._converted[0] is not stored:
            flat = torch.empty(len(stored.span) // dtype.itemsize, dtype=dtype)
            with _open(stored.path, stored.span.start) as file:
                self._converted = stored, stored.convert(_fill(flat, file))
        return self._converted[1]

    def digest(self, name: str) -> bytes:
        dtype, _, path, span, convert, blocks, _ = stored = self.describe(name)
        self.used.add(name)
        if name not in self.digests and convert and not blocks and not isinstance(dtype, str):
            self.digests[name] = digest_of(self._read_converted(stored, dtype).contiguous())
        if name not in self.digests:
            digest = hashlib.sha256(str(blocks.name if blocks else dtype).encode())
            with _open(path, span.start) as file:
                for start in span[::_BYTES_AT_ONCE]:
                    digest.update(file.read(min(_BYTES_AT_ONCE, span.stop - start)))
            self.digests[name] = digest.digest()
        return self.digests[name]

    def is_zero(self, name: str) -> bool:
        _, _, path, span, *_ = self.describe(name)
        with _open(path, span.start) as file:
            return not file.read(len(span)).strip(b"\0")


def digest_of(tensor: Tensor) -> bytes:
    digest = hashlib.sha256(str(tensor.dtype).encode())
    digest.update(_bytes_of(tensor))
    return digest.digest()


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.reshape(-1).view(torch.uint8).numpy().data


def _fill(tensor: Tensor, file: Any) -> Tensor:
    if file.readinto(_bytes_of(tensor)) != tensor.nbytes:
        raise OSError("it has been cut short")
    return tensor


def _from_gguf(tensor: TensorInfo) -> Stored:
    kind, (*rows, width), path = tensor.type, tensor.shape, Path(tensor.file)
    if kind.name in _DTYPES:
        return Stored(_DTYPES[kind.name], tensor.shape, path, tensor.span)
    shape = *rows, width // kind.block_size * kind.block_bytes
    return Stored(torch.uint8, shape, path, tensor.span, blocks=kind)


def _list_tensors(path: Path) -> Iterator[tuple[str, Stored]]:
    with _open(path) as file, safe_open(path, framework="numpy") as checked:
        names = checked.keys()
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    for name in names:
        dtype, shape = str(header[name]["dtype"]), tuple(header[name]["shape"])
        span = range(*(start + offset for offset in header[name]["data_offsets"]))
        yield name, Stored(_DTYPES.get(dtype, dtype), shape, path, span)


@contextlib.contextmanager
def _open(path: Path, offset: int = 0) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            yield file
    except (SafetensorError, OSError) as error:
        raise SetupError(f"Cannot read {path}: {first_line(error)}") from None
