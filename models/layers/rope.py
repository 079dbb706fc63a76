"""The tables by position: angles for rotary position embeddings, and the queries' scales."""

import math

import torch
from torch import Tensor

from ...core.utils.errors import SetupError
from ..config.decoder_config import QueryScaling, Rope

_POSITIONS_AT_ONCE = 4096


def rotation_table(rope: Rope | None, head_size: int, num_positions: int) -> Tensor:
    """For each position, the cosines and then the sines: one for each element that turns."""
    if rope is None:
        return torch.empty(num_positions, 0)
    frequencies = _frequencies(rope, head_size, rope.tuned_length(num_positions))
    table = torch.empty(num_positions, 2 * len(frequencies))
    positions = torch.arange(num_positions, dtype=torch.float32).split(_POSITIONS_AT_ONCE)
    for lines, some in zip(table.split(_POSITIONS_AT_ONCE), positions, strict=True):
        # Angles round to float32, as they did in training. Their cosines are taken in float64, so
        # that the table's bits do not depend on its length or on how torch vectorizes.
        angles = torch.outer(some, frequencies).double()
        lines.copy_(torch.cat([angles.cos(), angles.sin()], dim=1) * rope.magnitude)
    return table


def query_scales(scaling: QueryScaling, num_positions: int) -> Tensor:
    num_periods = (torch.arange(num_positions) + scaling.offset) // scaling.period
    return (1 + scaling.strength * num_periods.double().log1p()).float()


def _frequencies(rope: Rope, head_size: int, length: int) -> Tensor:
    size = head_size if rope.kind == "proportional" else int(head_size * rope.fraction)
    if size % 2 or not 2 < size <= head_size:
        raise SetupError(f"The model's rope cannot turn {size} of a head's {head_size} elements.")
    theta = rope.theta
    if rope.kind == "dynamic":
        theta *= (rope.factor * (length / rope.original_positions - 1) + 1) ** (size / (size - 2))
    plain = 1.0 / theta ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
    match rope.kind:
        case "linear":
            return plain / rope.factor
        case "proportional":
            return plain * (torch.arange(size // 2) < rope.fraction * size // 2) / rope.factor
        case "longrope":
            factors = rope.long_factors if length > rope.original_positions else rope.short_factors
            if len(factors) != len(plain):
                raise SetupError(f"The model's longrope needs {len(plain)} factors of each kind.")
            return plain / torch.tensor(factors)
        case "llama3":
            kept = _kept_by_llama3(rope, plain)
        case "yarn":
            kept = _kept_by_yarn(rope, size)
        case _:
            return plain
    return kept * plain + (1 - kept) * plain / rope.factor


def _kept_by_llama3(rope: Rope, frequencies: Tensor) -> Tensor:
    """The share of each frequency that stays unscaled, linear in its number of turns."""
    num_turns = rope.original_positions * frequencies / (2 * math.pi)
    few, many = rope.blended_turns
    return ((num_turns - few) / (many - few)).clamp(0, 1)


def _kept_by_yarn(rope: Rope, size: int) -> Tensor:
    """The same share, but linear in the frequency's index: the logarithm of that number."""
    last, first = (
        size / 2 * math.log(rope.original_positions / (2 * math.pi * num_turns), rope.theta)
        for num_turns in rope.blended_turns
    )
    if rope.rounds_blend:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    return 1 - ((torch.arange(size // 2) - first) / (last - first or 0.001)).clamp(0, 1)
