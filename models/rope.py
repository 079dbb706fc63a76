"""The table of angles for rotary position embeddings."""

import math

import torch
from torch import Tensor

from .config import DecoderConfig, Llama3RopeScaling


def rotation_table(config: DecoderConfig, num_positions: int) -> Tensor:
    """`[position, head_size]`: the cosines, then the sines."""
    exponents = torch.arange(0, config.head_size, 2, dtype=torch.float32) / config.head_size
    frequencies = 1.0 / config.rope_theta**exponents
    if config.rope_scaling is not None:
        frequencies = _stretch(frequencies, config.rope_scaling)
    # Angles round to float32, as they did in training. Their cosines are taken in float64, so
    # that the table's bits do not depend on its length or on how torch vectorizes.
    angles = torch.outer(torch.arange(num_positions, dtype=torch.float32), frequencies).double()
    return torch.cat([angles.cos().float(), angles.sin().float()], dim=1)


def _stretch(frequencies: Tensor, scaling: Llama3RopeScaling) -> Tensor:
    """Slow the waves that are long beside the original context, and blend those in between."""
    num_turns = scaling.original_max_positions * frequencies / (2 * math.pi)
    low, high = scaling.low_freq_factor, scaling.high_freq_factor
    kept = ((num_turns - low) / (high - low)).clamp(0, 1)
    return kept * frequencies + (1 - kept) * frequencies / scaling.factor
