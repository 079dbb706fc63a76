"""Moving slices of stored tensors into the kernels' own forms.

A plain matrix is packed blank and then written a few rows at a time, as an update writes it, so
loading needs little memory beyond what stays.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.config.settings import Quantization
from ...core.utils.errors import SetupError
from ...kernels.cpu.backend import CpuKernels
from ...kernels.cpu.native import INT4_WORDS
from ...kernels.interface import (
    BIAS_SLACK,
    JoinedLinear,
    Kernels,
    Linear,
    LinearStack,
    QuantizedLinear,
)
from ...kernels.memory import CPU
from ...kernels.quantization import Coding, QuantizedMatrix, quantize_int4, quantize_weight
from ..config.decoder_config import CrossConfig, DecoderConfig
from .parameters import Joined, Matrix, Parameters, Transposed, Value, Vector
from .quantized import is_quantized, kind_of, read_quantized
from .reader import WeightSource
from .slices import Slice, shifted

_QUANTIZED = {"int8": torch.int8, "int4": INT4_WORDS}
_ROW_UNIT = 64  # no panel has more
# Quantizing them takes several copies in float32, and each copy to a GPU has a fixed cost.
_ELEMENTS_AT_ONCE_ON_CPU, _ELEMENTS_AT_ONCE_ON_GPU = 1 << 17, 1 << 25


class WeightPacker:
    """Everything that it packs is registered in `parameters`."""

    def __init__(
        self,
        config: DecoderConfig,
        weights: WeightSource,
        kernels: Kernels,
        parameters: Parameters,
        quantization: Quantization | None,
        is_filled: bool = False,
    ) -> None:
        """With `is_filled`, the memory that the kernels pack into has the matrices already."""
        self._is_filled = is_filled
        self._packing = config.packing
        self._names = config.names
        self._weights = weights
        self._kernels = kernels
        self._parameters = parameters
        self._dtype = parameters.dtype
        self._matrix_dtype = _QUANTIZED[quantization] if quantization else self._dtype
        # An error in the vocabulary's matrices costs the most, so they keep eight bits.
        self._vocabulary_dtype = torch.int8 if quantization else self._dtype

    def vector(self, name: str, size: int) -> Tensor:
        vector = self._kernels.pack_norm(self._convert(self._weights.read(name, size)))
        self._parameters.places[name] = Vector(vector)
        return vector

    def float32_vector(self, name: str, size: int) -> Tensor:
        vector = self._weights.read(name, size).to(self._kernels.device, torch.float32, copy=True)
        self._parameters.places[name] = Vector(vector, keeps_float32=True)
        return vector

    def positions(self, name: str, num_rows: int, width: int, first: int = 0) -> Tensor:
        """Learned position embeddings from position `first` on, with a spare row before row 0."""
        rows = self._convert(self._weights.read(name, num_rows - first, width))
        table = self._kernels.pack_norm(torch.cat([rows[:1].expand(1 + first, -1), rows]))
        self._parameters.held.append(table[: 1 + first])
        self._parameters.places[name] = Vector(table[1 + first :])
        return table[1:]

    def by_distance(self, name: str, cross: CrossConfig, num_heads: int, length: int) -> Tensor:
        by_bucket = self._weights.read(name, cross.num_buckets, num_heads).to(self._dtype)
        return distance_table(by_bucket, cross.max_distance, length).to(self._kernels.device)

    def table(self, piece: Slice) -> Linear:
        """An embedding table."""
        if self._packing and self._packing.method != "gguf" and self._is_quantized([piece]):
            raise SetupError(f"{piece.module} is quantized, which only a GGUF file's may be.")
        return self.head(piece)

    def head(self, piece: Slice) -> Linear:
        return self._fill(self._start([piece], self._vocabulary_dtype), [piece])

    def router(self, piece: Slice, has_bias: bool = False) -> Linear:
        """An MoE router, in float32, since a rounded score may choose another expert."""
        bias = self._bias([piece]) if has_bias else None
        return self._fill(self._start([piece], torch.float32, bias), [piece])

    def linear(self, *slices: Slice, has_bias: bool = False, adds_bias: bool = True) -> Linear:
        """One matrix from the slices' rows."""
        runs = [list(run) for _, run in itertools.groupby(slices, self._kind_of)]
        if len(runs) > 1:
            parts = tuple(self.linear(*x, has_bias=has_bias, adds_bias=adds_bias) for x in runs)
            shape = sum(part.out_features for part in parts), parts[0].in_features
            return JoinedLinear(parts[0].weight, None, *shape, parts=parts)
        bias = self._bias(slices, adds_bias) if has_bias else None
        return self._fill(self._start(slices, self._matrix_dtype, bias), slices)

    def stack(
        self, members: Sequence[Sequence[Slice]], has_bias: bool = False, adds_bias: bool = True
    ) -> LinearStack:
        kinds = {self._kind_of(piece): piece.module for slices in members for piece in slices}
        if len(kinds) > 1:
            listed = " and ".join(f"{module} is {kind}" for kind, module in kinds.items())
            raise SetupError(f"{listed}, but a layer's experts are multiplied as one.")
        pairs = ((x, self._bias(x, adds_bias) if has_bias else None) for x in members)
        stack = self._stack([self._start(x, self._matrix_dtype, bias) for x, bias in pairs])
        for linear, slices in zip(stack.members, members, strict=True):
            self._fill(linear, slices)
        return stack

    def by_head(
        self, piece: Slice, key_size: int, value_size: int
    ) -> tuple[LinearStack, LinearStack]:
        """MLA's matrices for each head: the keys', transposed, and the values'. Never quantized."""
        if self._is_quantized([piece]):
            matrix = self._read_quantized([piece]).dequantize()
        else:
            matrix = self._weights.read(f"{piece.module}.weight", *piece.shape, rows=piece.rows)
        num_heads, rank = len(piece.rows) // (key_size + value_size), piece.shape[1]
        keys, values = (
            self._stack([self._blank(*shape, self._dtype) for _ in range(num_heads)])
            for shape in ((rank, key_size), (value_size, rank))
        )
        places = []
        for key, value in zip(keys.members, values.members, strict=True):
            places += [Transposed(Matrix(key, range(rank))), Matrix(value, range(value_size))]
            self._parameters.hold(key, value)
        self._parameters.places[f"{piece.module}.weight"] = place = Joined(places)
        if not self._is_filled:
            place.write(self._kernels, Value(self._convert(matrix), None, b""))
        return keys, values

    def _bias(self, slices: Sequence[Slice], adds_bias: bool = True) -> Tensor | None:
        """It is read even if another rank adds it, for that one may not hash it."""
        biases = [self._read_bias(piece) for piece in slices]
        return torch.cat([self._convert(each) for each in biases]) if adds_bias else None

    def _read_bias(self, piece: Slice) -> Tensor:
        if piece.module.endswith(self._names.without_bias):
            return torch.zeros(len(piece.rows))
        return self._weights.read(f"{piece.module}.bias", piece.shape[0], rows=piece.rows)

    def _kind_of(self, piece: Slice) -> str:
        return kind_of(self._weights, self._packing, piece.module)

    def _is_quantized(self, slices: Sequence[Slice]) -> bool:
        """They are of one kind."""
        return is_quantized(self._weights, self._packing, slices[0].module)

    def _read_quantized(self, slices: Sequence[Slice]) -> QuantizedMatrix:
        """If the kernels have it already, they need only its form, which its first row shows."""
        assert self._packing
        if not self._is_filled:
            return read_quantized(self._weights, self._packing, slices)
        first, num_rows = slices[0], sum(len(piece.rows) for piece in slices)
        row = read_quantized(self._weights, self._packing, [replace(first, rows=first.rows[:1])])
        return row.map_rows(lambda x: x.expand(num_rows, -1))

    def _start(
        self, slices: Sequence[Slice], dtype: torch.dtype, bias: Tensor | None = None
    ) -> Linear:
        """A quantized matrix, or a blank one for `_fill`."""
        if self._is_quantized(slices):
            matrix = self._read_quantized(slices)
            if _is_int8_by_row(matrix) and self._dtype != torch.float32:  # as our own, it is faster
                values = (matrix.values ^ 128).view(torch.int8)
                return self._kernels.pack(values, bias, matrix.scales[:, 0].float())
            return self._kernels.pack_quantized(matrix, self._dtype, bias)
        shape = sum(len(piece.rows) for piece in slices), len(slices[0].columns)
        if dtype != INT4_WORDS:
            return self._blank(*shape, dtype, bias)
        if isinstance(self._kernels, CpuKernels):
            return self._kernels.blank_int4(*shape, bias)
        whole = torch.cat([self._read(piece, piece.rows, piece.columns) for piece in slices])
        return self._kernels.pack_quantized(quantize_int4(whole), self._dtype, bias)

    def _blank(
        self, num_rows: int, num_columns: int, dtype: torch.dtype, bias: Tensor | None = None
    ) -> Linear:
        device = self._kernels.device
        zeros = torch.zeros((), dtype=dtype, device=device).expand(num_rows, num_columns)
        scales = torch.ones(num_rows, device=device) if dtype == torch.int8 else None
        return self._kernels.pack(zeros, bias, scales)

    def _stack(self, members: Sequence[Linear]) -> LinearStack:
        stack = self._kernels.stack(members)
        if stack.table is not None:
            self._parameters.held.append(stack.table)
        return stack

    def _fill(self, linear: Linear, slices: Sequence[Slice]) -> Linear:
        self._parameters.hold(linear)
        if self._is_quantized(slices) or isinstance(linear, QuantizedLinear):
            return linear
        places, start = self._parameters.places, 0
        for piece in slices:
            name, rows = f"{piece.module}.weight", range(start, start + len(piece.rows))
            matrix = Matrix(linear, rows)
            if not self._is_filled:
                self._write(matrix, piece)
            places[name] = Transposed(matrix) if self._is_transposed(piece) else matrix
            if linear.bias is not None:
                places[f"{piece.module}.bias"] = Vector(linear.bias[rows.start : rows.stop])
            start = rows.stop
        return linear

    def _is_transposed(self, piece: Slice) -> bool:
        return self._names.are_transposed and piece.module.startswith(f"{self._names.layers}.")

    def _read(self, piece: Slice, rows: range, columns: range) -> Tensor:
        name, read = f"{piece.module}.weight", self._weights.read
        if self._is_transposed(piece):
            return self._convert(read(name, *piece.shape[::-1], rows=columns, columns=rows).T)
        return self._convert(read(name, *piece.shape, rows=rows, columns=columns))

    def _write(self, matrix: Matrix, piece: Slice) -> None:
        # A row's scale is that of the whole row, so int8 weights are the same under every layout.
        is_int8 = matrix.linear.scales is not None
        columns = range(piece.shape[1]) if is_int8 else piece.columns
        most = _ELEMENTS_AT_ONCE_ON_CPU if self._kernels.device == CPU else _ELEMENTS_AT_ONCE_ON_GPU
        count = -(-most // (_ROW_UNIT * len(columns))) * _ROW_UNIT
        if self._is_transposed(piece):  # each part would go through the whole tensor
            count = len(piece.rows)
        for start in range(0, len(piece.rows), count):
            rows = piece.rows[start : start + count]
            elements, scales = self._read(piece, rows, columns), None
            if is_int8:
                elements, scales = quantize_weight(elements)
                elements = elements[:, piece.columns.start : piece.columns.stop]
            own_rows = shifted(range(len(rows)), matrix.rows.start + start)
            Matrix(matrix.linear, own_rows).write(self._kernels, Value(elements, scales, b""))

    def _convert(self, stored: Tensor) -> Tensor:
        return stored.to(self._kernels.device).to(self._dtype)


def _is_int8_by_row(matrix: QuantizedMatrix) -> bool:
    return matrix.coding == Coding(8, 128) and matrix.scales.shape[1] == 1


def distance_table(by_bucket: Tensor, max_distance: int, length: int) -> Tensor:
    """T5's relative position bias, from `[bucket, head]` to a `KeySpans.bias`.

    Column `length - 1` is for distance 0. Half of the buckets have one distance each, and the
    rest widen by equal factors.
    """
    num_buckets, distances = len(by_bucket), torch.arange(length - 1, -1, -1)
    num_exact = num_buckets // 2
    share = (distances.clamp(num_exact) / num_exact).log() / math.log(max_distance / num_exact)
    wide = (num_exact + (share * (num_buckets - num_exact)).long()).clamp(max=num_buckets - 1)
    buckets = torch.where(distances < num_exact, distances, wide)
    return F.pad(by_bucket.float()[buckets].T, (0, BIAS_SLACK)).contiguous()
