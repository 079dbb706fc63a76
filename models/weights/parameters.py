"""A decoder's weights by their names in the checkpoint, read and written where they lie.

Nothing moves when they change, so captured graphs stay valid and no second copy need fit.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.utils.errors import SetupError
from ...kernels.cpu.native import INT4_WORDS
from ...kernels.cpu.packing import int4_words
from ...kernels.interface import Kernels, Linear
from ...kernels.memory import MappedArena
from ...kernels.quantization import quantize_weight
from ...kernels.streams import wait_for_stream

_ROWS_AT_ONCE = 4096  # a GPU has little room beside its pool


class Value(NamedTuple):
    """A weight on the host."""

    elements: Tensor
    scales: Tensor | None  # if it has been quantized already
    digest: bytes  # of the tensor that it was made from


@dataclass(frozen=True)
class Vector:
    """A tensor that is not packed, such as a norm's weight or a bias."""

    memory: Tensor
    keeps_float32: bool = False  # it is not rounded to the model's dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.memory.shape)

    def read(self, kernels: Kernels, wanted: range) -> tuple[Tensor, None]:
        return self.memory[wanted.start : wanted.stop].to("cpu", copy=True), None

    def write(self, kernels: Kernels, value: Value) -> None:
        self.memory.copy_(value.elements)


@dataclass(frozen=True)
class Matrix:
    """Some rows of a packed matrix."""

    linear: Linear
    rows: range

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), self.linear.in_features

    def read(self, kernels: Kernels, wanted: range) -> tuple[Tensor, Tensor | None]:
        rows, scales = self.rows[wanted.start : wanted.stop], self.linear.scales
        panels, own = self._find(kernels, rows)
        elements = _plain(panels)[own].to("cpu", copy=True).contiguous()
        if scales is None:
            return elements, None
        return elements, scales[rows.start : rows.stop].to("cpu", copy=True)

    def write(self, kernels: Kernels, value: Value) -> None:
        own_scales = self.linear.scales
        for start in range(0, len(self.rows), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            rows, elements = self.rows[part], value.elements[part].to(kernels.device)
            if self.linear.weight.dtype == INT4_WORDS:
                elements = int4_words(elements)
            elif own_scales is not None:
                if value.scales is None:  # on the device, which then rounds as it does at a start
                    elements, scales = quantize_weight(elements)
                else:
                    scales = value.scales[part]
                own_scales[rows.start : rows.stop] = scales
            panels, own = self._find(kernels, rows)
            if elements.numel() < panels.numel():  # they have other rows too, or padding
                plain = _plain(panels).clone()
                plain[own] = elements
                elements = plain
            _copy_runs(panels, elements.reshape(panels.shape))

    def _find(self, kernels: Kernels, rows: range) -> tuple[Tensor, tuple[slice, slice]]:
        """The panels that have these rows, and where those are once the panels are made plain."""
        panels = kernels.panels(self.linear)
        size = panels.shape[1]
        first, offset = divmod(rows.start, size)
        is_words = panels.dtype == INT4_WORDS  # which have no padding
        own = (
            slice(offset, offset + len(rows)),
            slice(None if is_words else self.linear.in_features),
        )
        return panels[first : -(-rows.stop // size)], own


@dataclass(frozen=True)
class Transposed:
    """A matrix that the checkpoint stores transposed. It is not int8."""

    matrix: Matrix

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrix.shape[::-1]

    def read(self, kernels: Kernels, wanted: range) -> tuple[Tensor, None]:
        elements, _ = self.matrix.read(kernels, range(self.shape[1]))
        return elements.T[wanted.start : wanted.stop].contiguous(), None

    def write(self, kernels: Kernels, value: Value) -> None:
        self.matrix.write(kernels, value._replace(elements=value.elements.T))


@dataclass(frozen=True)
class Joined:
    """A matrix whose rows are stored in several places. It is not int8."""

    places: Sequence[Matrix | Transposed]

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(place.shape[0] for place in self.places), self.places[0].shape[1]

    def read(self, kernels: Kernels, wanted: range) -> tuple[Tensor, None]:
        parts = [place.read(kernels, range(place.shape[0]))[0] for place in self.places]
        return torch.cat(parts)[wanted.start : wanted.stop], None

    def write(self, kernels: Kernels, value: Value) -> None:
        parts = value.elements.split([place.shape[0] for place in self.places])
        for place, elements in zip(self.places, parts, strict=True):
            place.write(kernels, value._replace(elements=elements))


def _plain(panels: Tensor) -> Tensor:
    return panels.flatten(2).flatten(0, 1)


def _copy_runs(panels: Tensor, source: Tensor) -> None:
    """Copy as words, which torch does much faster than their parts. Requests stall meanwhile."""
    if panels.shape[-1] > 1 and panels.shape[-1] * panels.element_size() == 4:
        panels, source = panels.view(torch.int32), source.contiguous().view(torch.int32)
    panels.copy_(source)


class Parameters:
    def __init__(self, kernels: Kernels, dtype: torch.dtype, description: str) -> None:
        """`description` has all but the weights that shapes the model's KV."""
        self.dtype = dtype
        self.places: dict[str, Vector | Matrix | Transposed | Joined] = {}
        self.held: list[Tensor] = []  # every packed matrix, and any other memory but a `Vector`'s
        self.shared: MappedArena | None = None  # the weight cache's file, if those are in one
        self.refusal = ""  # why its weights cannot be read or written by name, if so
        self.normalize: Callable[[str], str] = str  # for names that start in another way
        self.aliases: dict[str, str] = {}  # the other name of tied embeddings
        self.digests: dict[str, bytes] = {}
        self.config_digest = hashlib.sha256(description.encode()).digest()
        self._kernels = kernels

    def digest(self, changes: dict[str, Value] | None = None) -> bytes:
        """A digest of the description and the weights' names and content, however sharded."""
        digests = self.digests | {name: value.digest for name, value in (changes or {}).items()}
        return hashlib.sha256(repr(sorted(digests.items())).encode() + self.config_digest).digest()

    def hold(self, *matrices: Linear) -> None:
        self.held += [x for each in matrices for x in vars(each).values() if isinstance(x, Tensor)]

    def tensors(self) -> list[Tensor]:
        """All of the memory that they take."""
        found = [place.memory for place in self.places.values() if isinstance(place, Vector)]
        return list({id(tensor): tensor for tensor in found + self.held}.values())

    @property
    def size_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())

    def private_tensors(self) -> list[Tensor]:
        """Those whose content no file has."""
        return [x for x in self.tensors() if self.shared is None or x not in self.shared]

    def detach(self) -> None:
        """Stop sharing their memory with other workers. Steps may run meanwhile."""
        shared, self.shared = self.shared, None
        if shared is not None:
            shared.detach()

    def check_access(self) -> None:
        if self.refusal:
            raise SetupError(f"The model's weights cannot be updated or read: {self.refusal}.")

    def read(self, name: str, rows: range | None = None) -> Value:
        place = self.places[name]
        wanted = range(place.shape[0]) if rows is None else rows
        return Value(*place.read(self._kernels, wanted), self.digests[name])

    def write(self, changes: dict[str, Value]) -> None:
        """Overwrite weights in place. No step may be running."""
        self.detach()
        for name, value in changes.items():
            self.places[name].write(self._kernels, value)
            self.digests[name] = value.digest
        wait_for_stream(self._kernels.device)
