"""A reply's tensors, stored apart from its results so that joining those copies none."""

import base64
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from splitserve.v1.inference_pb2 import Result

from ....core.utils.tensors import ELEMENT_TYPES
from .parsing import Json
from .writing import LongString, numbers

TENSOR_FIELDS = (
    "context_logits",
    "generation_logits",
    "context_hidden_states",
    "generation_hidden_states",
)


@dataclass
class Stack:
    """One tensor, built row by row."""

    dtype: str
    shape: list[int]
    pieces: deque[bytes] = field(default_factory=deque)

    def add(self, data: bytes, num_rows: int = 1) -> None:
        self.pieces.append(data)
        self.shape[0] += num_rows

    def to_json(self) -> Json:
        """Lazy. Writing the value frees the rows."""
        return {"dtype": self.dtype, "shape": self.shape, "data": LongString(self._base64())}

    def numbers(self, data: bytes) -> list[float]:
        return numbers(np.frombuffer(data, ELEMENT_TYPES[self.dtype]))

    def _base64(self) -> Iterator[str]:
        rest = b""
        while self.pieces:
            data = rest + self.pieces.popleft()
            end = len(data) - len(data) % 3  # so that nothing is padded but the end
            rest = data[end:]
            yield base64.b64encode(memoryview(data)[:end]).decode()
        yield base64.b64encode(rest).decode()


class Stacks:
    """The tensors of one prompt's sequences."""

    def __init__(self) -> None:
        self._by_field: dict[tuple[int, str], Stack] = {}
        self._encoded: dict[int, dict[int, tuple[Stack, Json | None]]] = {}  # by sequence and input

    def __bool__(self) -> bool:
        return bool(self._by_field or self._encoded)

    def take_from(self, result: Result) -> None:
        index = result.sequence_index
        for name in TENSOR_FIELDS:
            if rows := getattr(result, name):
                empty = Stack(rows[0].dtype, [0, *rows[0].shape])
                stack = self._by_field.setdefault((index, name), empty)
                for row in rows:
                    stack.add(row.data)
                result.ClearField(name)
        for entry in result.encoder_output:
            part, grid = entry.embedding, entry.grid
            plain_grid = {"rows": grid.rows, "columns": grid.columns} if grid.rows else None
            empty = Stack(part.dtype, [0, *part.shape[1:]]), plain_grid
            stack, _ = self._encoded.setdefault(index, {}).setdefault(entry.index, empty)
            stack.add(part.data, part.shape[0])
        result.ClearField("encoder_output")

    def pop(self, index: int, name: str) -> Stack | None:
        return self._by_field.pop((index, name), None)

    def pop_fields(self, index: int) -> Json:
        """One choice's tensors. `encoder_output` has the form that `multimodal_embedding` takes."""
        stacks = {name: self.pop(index, name) for name in TENSOR_FIELDS}
        fields: Json = {name: stack.to_json() for name, stack in stacks.items() if stack}
        if encoded := self._encoded.pop(index, None):
            fields["encoder_output"] = [
                {"embedding": stack.to_json(), "grid": grid} for stack, grid in encoded.values()
            ]
        return fields
