"""The slices of stored matrices that a rank takes, and who hashes what they are cut from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ...core.config.parallel import Split
from .reader import Stored, WeightSource


@dataclass(frozen=True)
class Slice:
    """Some outputs and inputs of a module's matrix, whose shape is `[out, in]`."""

    module: str
    shape: tuple[int, int]
    rows: range
    columns: range

    @classmethod
    def of(
        cls, module: str, *shape: int, rows: range | None = None, columns: range | None = None
    ) -> "Slice":
        num_rows, num_columns = shape
        rows, columns = rows or range(num_rows), columns or range(num_columns)
        return cls(module, (num_rows, num_columns), rows, columns)


def merged_slices(
    modules: Sequence[str], outputs: Sequence[tuple[int, range]], num_inputs: int
) -> list[Slice]:
    """Slices of matrices with one input, each given as its size and the rows to take.

    Either each is a module, or one module has them fused.
    """
    if len(modules) == len(outputs):
        pairs = zip(modules, outputs, strict=True)
        return [Slice.of(module, size, num_inputs, rows=rows) for module, (size, rows) in pairs]
    whole, start, slices = Slice.of(modules[0], sum(size for size, _ in outputs), num_inputs), 0, []
    for size, rows in outputs:
        slices.append(replace(whole, rows=shifted(rows, start)))
        start += size
    return [whole] if sum(len(piece.rows) for piece in slices) == start else slices


def scaled(run: range, factor: int) -> range:
    return range(run.start * factor, run.stop * factor)


def shifted(run: range, offset: int) -> range:
    return range(run.start + offset, run.stop + offset)


def covering(run: range, unit: int) -> range:
    """The indices of the units that overlap `run`."""
    return range(run.start // unit, -(-run.stop // unit))


class HashingSource:
    """A `WeightSource` that hashes the tensors that are read, sharing the work among ranks.

    All `readers` read the same tensors in the same order, so they agree on whose turn it is.
    """

    def __init__(self, weights: WeightSource, readers: Split, digests: dict[str, bytes]) -> None:
        self._weights = weights
        self._own_turn = readers.part
        self._digests = digests
        self._seen = set[str]()
        self._elements_hashed = [0] * readers.num_parts

    def __contains__(self, name: str) -> bool:
        return name in self._weights

    def describe(self, name: str) -> Stored:
        return self._weights.describe(name)

    def digest(self, name: str) -> bytes:
        return self._weights.digest(name)

    def read(self, name: str, *shape: int, **selection: Any) -> Tensor:
        tensor = self._weights.read(name, *shape, **selection)
        if name not in self._seen:
            self._seen.add(name)
            turn = self._elements_hashed.index(min(self._elements_hashed))
            self._elements_hashed[turn] += math.prod(shape)
            if turn == self._own_turn:
                self._digests[name] = self.digest(name)
        return tensor
