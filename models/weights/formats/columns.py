"""What the formats share: the groups that a slice's columns fall in, and fields of bytes."""

import math

import torch
from torch import Tensor

from ....core.utils.errors import SetupError
from ...config.packing import GROUP_UNIT, Packing
from ..reader import WeightSource
from ..slices import Slice, covering


def groups_of(piece: Slice, stored_size: int) -> tuple[int, Tensor]:
    """The size of the slice's groups, and the stored group that each lies in.

    They are smaller than the stored ones if the slice starts inside one. A size of 0 is a row's.
    """
    size, columns = stored_size or piece.shape[1], piece.columns
    is_within_one = len(covering(columns, size)) == 1
    if not is_within_one:
        check_cuts(piece, min(size, GROUP_UNIT), columns.start)
    own_size = len(columns) if is_within_one else math.gcd(size, columns.start)
    return own_size, torch.arange(columns.start, columns.stop, own_size) // size


def check_cuts(piece: Slice, unit: int, *places: int) -> None:
    if any(place % unit for place in places):
        raise SetupError(
            f"A rank takes inputs {piece.columns.start} to {piece.columns.stop} of {piece.module}, "
            f"but quantized ones, and heads of them, come in {unit}s."
        )


def count_groups(piece: Slice, stored_size: int) -> int:
    """In a whole row."""
    return -(-piece.shape[1] // (stored_size or piece.shape[1]))


def halved_powers(exponents: Tensor) -> Tensor:
    """MXFP4's scales, for `DOUBLED_E2M1`. The very smallest, 2^-127, stays as it is."""
    return (exponents.view(torch.uint8).clamp(min=1) - 1).view(torch.float8_e8m0fnu)


def split_nibbles(packed: Tensor, wanted: range) -> Tensor:
    """Each line has the words or bytes that cover the wanted nibbles, the lowest first."""
    pairs = packed.flatten().view(torch.uint8).to(torch.int16)
    nibbles = (pairs << 4 | pairs).bitwise_and_(0x0F0F).view(torch.uint8).view(len(packed), -1)
    start = wanted.start % (2 * packed.itemsize)
    return nibbles[:, start : start + len(wanted)]


def read_order(weights: WeightSource, packing: Packing, name: str, size: int) -> Tensor | None:
    """The column order that makes each group contiguous, or None if it is already."""
    if name not in weights and not packing.is_reordered:
        return None
    groups = weights.read(name, size, dtypes=[torch.int32, torch.int64]).long()
    in_order = torch.arange(size) // (packing.group_size or size)
    if torch.equal(groups, in_order):
        return None
    groups, order = groups.sort(stable=True)
    if not packing.is_reordered or not torch.equal(groups, in_order):
        raise SetupError(f"{name} does not fit the group_size and desc_act in config.json.")
    return order.int()
