"""Quantizing weights to eight or four bits, and KV to eight.

An eight-bit vector has one scale, which stretches its largest element to the type's limit. That is
a row of a weight matrix, or the KV of one token and head. Nothing is calibrated, so no value
depends on other requests, or on sample data. A checkpoint may also bring matrices that were
quantized before it was published.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

KV_DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
LARGEST = {torch.int8: 127, torch.float8_e4m3fn: 448}
SMALLEST_SCALE = 2.0**-100  # for a vector of zeros. As in csrc/dtypes.h.
KV_SCALE_DTYPE = torch.bfloat16
INT4_GROUP = 32
RUN = 32  # codes that take a whole number of words, however many bits they have

_SMALLEST_SPAN = 2.0**-60
_ROWS_AT_ONCE = 4096  # a vocabulary in float32 could take gigabytes
_WORDS_AT_ONCE = 1 << 16  # which the cache keeps


@dataclass(frozen=True)
class Coding:
    """What a matrix's small unsigned codes stand for: `code - zero`, or `levels[code]`."""

    bits: int  # 2 to 6, or 8
    zero: int = 0
    levels: tuple[int, ...] = ()  # for four bits only

    @property
    def planes(self) -> tuple[int, ...]:
        """The widths into which a code is cut for storage, from its lowest bits."""
        return tuple(width for width in (8, 4, 2, 1) if self.bits & width)


FOUR_BITS = Coding(4)
DOUBLED_E2M1 = Coding(4, levels=(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12))
"""The four-bit floats of MXFP4 and NVFP4, which are whole numbers once they are doubled."""

SCALE_FIELDS = ("scales", "zeros", "mins", "factors", "min_factors")


@dataclass(frozen=True)
class QuantizedMatrix:
    """An `[out, in]` matrix in FP8 or in codes, in one plain form whatever its file's.

    Each row's columns fall into groups, and into longer blocks. The last may be short. An element
    is `(value - zeros) * scales * factors - mins * min_factors`, of which only the scales must be
    there. A matrix with `zeros` has no `mins`.

    Scales keep the file's type: any float, or int8. In uint8, each has its group's min in its high
    four bits.
    """

    values: Tensor  # float8_e4m3fn, or uint8 codes
    scales: Tensor  # [out, group]
    group_size: int
    zeros: Tensor | None = None  # uint8 [out, group], for four-bit integers only
    input_order: Tensor | None = None  # int32 [in]: the input that each column multiplies
    coding: Coding = FOUR_BITS  # unless it is FP8, which has nothing below either
    mins: Tensor | None = None  # [out, group]
    factors: Tensor | None = None  # [out, block]
    min_factors: Tensor | None = None  # [out, block]
    block_size: int = 0

    @property
    def is_fp8(self) -> bool:
        return self.values.dtype != torch.uint8

    @property
    def form(self) -> tuple[object, ...]:
        """Matrices with the same form and input order can be joined."""
        dtypes = {name: tensor.dtype for name, tensor in self.by_row().items()}
        return self.coding, self.group_size, self.block_size, *dtypes.items()

    def by_row(self) -> dict[str, Tensor]:
        """The tensors that have a row for each output."""
        names = ("values", *SCALE_FIELDS)
        return {name: tensor for name in names if (tensor := getattr(self, name)) is not None}

    def map_rows(self, change: Callable[[Tensor], Tensor]) -> "QuantizedMatrix":
        return replace(self, **{name: change(each) for name, each in self.by_row().items()})

    def dequantize(self) -> Tensor:
        """In float32, with its columns in the order of the inputs."""
        columns = torch.arange(self.values.shape[1], device=self.values.device)

        def spread(by_group: Tensor | None, by_block: Tensor | None = None) -> Tensor | int:
            if by_group is None:
                return 0
            each = by_group.float()[:, columns // self.group_size]
            return each if by_block is None else each * by_block[:, columns // self.block_size]

        scales, mins, values = self.scales, self.mins, self.values.float() - self.coding.zero
        if scales.dtype == torch.uint8:
            scales, mins = scales & 15, scales >> 4
        if self.coding.levels:
            values = values.new_tensor(self.coding.levels)[self.values.int()]
        matrix = (values - spread(self.zeros)) * spread(scales, self.factors)
        matrix -= spread(mins, self.min_factors)
        return matrix if self.input_order is None else matrix[:, self.input_order.argsort()]


def join_rows(parts: Sequence[QuantizedMatrix]) -> QuantizedMatrix:
    """The parts have one form."""
    if len(parts) == 1:
        return parts[0]
    joined = {name: torch.cat([getattr(p, name) for p in parts]) for name in parts[0].by_row()}
    return replace(parts[0], **joined)


def pack_codes(codes: Tensor, coding: Coding) -> Tensor:
    """From `[out, in]` to int32 `[out, run, bits]`, padded with zeros.

    A run has `width` words for each plane. A word's four bytes hold neighbouring codes in their
    lowest bits, then the next four above those, and so on. So a shift and a mask give four bytes.
    """
    padded = F.pad(codes, (0, -codes.shape[1] % RUN)) if codes.shape[1] % RUN else codes
    quads = padded.contiguous().view(-1, RUN).view(torch.int32)
    if coding.bits == 8:
        return quads.view(len(codes), -1, 8)
    words, count = quads.new_empty(len(quads), coding.bits), _WORDS_AT_ONCE // 8
    for some_quads, some_words in zip(quads.split(count), words.split(count), strict=True):
        done = 0
        for width in coding.planes:
            first, *others = (some_quads >> done & _mask(width)).view(-1, 8 // width).unbind(1)
            for index, quad in enumerate(others, start=1):
                first = first | quad << index * width
            some_words[:, done : done + width] = first.view(-1, width)
            done += width
    return words.view(len(codes), -1, coding.bits)


def unpack_codes(words: Tensor, coding: Coding, num_columns: int) -> Tensor:
    planes, codes, done = words.split(list(coding.planes), dim=2), torch.zeros(()).byte(), 0
    for width, plane in zip(coding.planes, planes, strict=True):
        own = plane.contiguous().view(torch.uint8).view(len(words), -1, 1, 4)
        parts = [own >> shift & (1 << width) - 1 for shift in range(0, 8, width)]
        codes, done = codes | torch.cat(parts, dim=2).flatten(1) << done, done + width
    return codes[:, :num_columns]


def _mask(width: int) -> int:
    return 0x01010101 * ((1 << width) - 1)


def quantize(x: Tensor, dtype: torch.dtype, scale_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Values, and a scale for each vector along the last axis, whose product is close to `x`."""
    x, limit = x.float(), LARGEST[dtype]
    scales = (x.abs().amax(dim=-1) / limit).clamp_(min=SMALLEST_SCALE).to(scale_dtype)
    values = (x / scales[..., None].float()).clamp_(-limit, limit)
    return (values if dtype.is_floating_point else values.round_()).to(dtype), scales


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """An `[out, in]` matrix as int8, and a float32 scale for each output."""
    parts = [quantize(rows, torch.int8, torch.float32) for rows in weight.split(_ROWS_AT_ONCE)]
    return torch.cat([values for values, _ in parts]), torch.cat([scales for _, scales in parts])


def quantize_int4(weight: Tensor) -> QuantizedMatrix:
    """An `[out, in]` matrix in four bits. Its scales are exact in bfloat16.

    Zero and each group's largest element are kept exactly, since a model depends on its few large
    weights far more than their share of the error suggests. A group tries the two numbers of
    steps between them that best fit its range, and keeps the one with less error.
    """
    num_rows, width = weight.shape
    groups = F.pad(weight, (0, -width % INT4_GROUP)).reshape(-1, INT4_GROUP)
    x = torch.empty(groups.shape[::-1], device=weight.device).copy_(groups.T)  # sums are faster
    below, above = x.amin(0).clamp_(max=0).neg_(), x.amax(0).clamp_(min=0)
    largest = torch.maximum(below, above).clamp_(min=_SMALLEST_SPAN)
    fewest = (15 * largest / (largest + torch.minimum(below, above))).floor_()

    def levels(scales: Tensor, zeros: Tensor) -> Tensor:
        return (x / scales).round_().clamp_(-zeros, 15 - zeros)

    def attempt(num_steps: Tensor) -> Tensor:
        scales = (largest / num_steps).bfloat16().float()
        zeros = torch.where(below > above, num_steps, 15 - num_steps)
        error = levels(scales, zeros).mul_(scales).sub_(x).square_().sum(0)
        return torch.stack([error, scales, zeros])

    coarse, fine = attempt(fewest), attempt((fewest + 1).clamp_(max=15))
    _, scales, zeros = torch.where(fine[0] < coarse[0], fine, coarse)
    values = levels(scales, zeros).add_(zeros).to(torch.uint8).T.reshape(num_rows, -1)
    scales, zeros = scales.view(num_rows, -1), zeros.to(torch.uint8).view(num_rows, -1)
    return QuantizedMatrix(values[:, :width].contiguous(), scales, INT4_GROUP, zeros)


def dequantize(values: Tensor, scales: Tensor | None) -> Tensor:
    return values.float() if scales is None else values.float() * scales[..., None].float()
